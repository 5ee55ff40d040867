"""The project that a backend hook works on: its extensions and its metadata."""

from __future__ import annotations

import enum
import os
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._binary.build_record import BuildRecord
from .._build.context import BuildContext
from .._errors import BuildError, SettingError
from .._settings.declared import declared_extensions
from .._setuptools import declarations, torch_fallback
from .._setuptools.generate import generate_all
from .._toolchain.toolkit_choice import compiler_wheels
from . import metadata, nvcc, pyproject
from .extensions import make_extension
from .find_torch import MissingTorch
from .installer import Installer, requirements_on_torch
from .source_hash import SourceHash, hash_project


class Purpose(enum.Enum):
    """What a hook is to produce."""

    SDIST = enum.auto()
    REQUIREMENTS = enum.auto()
    METADATA = enum.auto()
    WHEEL = enum.auto()
    EDITABLE = enum.auto()

    @property
    def compiles(self) -> bool:
        return self in (Purpose.WHEEL, Purpose.EDITABLE)


@dataclass
class Project:
    """A setuptools distribution and our state for it, during one hook."""

    purpose: Purpose
    context: BuildContext
    scratch: str  # a directory that lasts as long as the hook
    installer: Installer
    missing_torch: MissingTorch | None
    options: Mapping[str, object]  # our settings among those of `-C`
    distribution: Any = None  # None until setuptools has read the project
    # The version with the label of `local-version`, even where the wheel can't have that.
    labelled_version: str | None = None
    # What the build leaves for the wheel.
    has_compiled: bool = False
    record: BuildRecord | None = None
    sources: SourceHash | None = None
    _own_metadata: Mapping[str, object] = field(default_factory=dict)

    @property
    def extensions(self) -> list[Extension]:
        if self.distribution is None:
            return []
        return list(self.distribution.ext_modules or ())

    @property
    def has_fixed_version(self) -> bool:
        """Whether the installer knows the version, from an sdist (PEP 643) or from its lock."""
        installer, is_sdist = self.installer, os.path.isfile("PKG-INFO")
        if installer.name == "uv":
            makes_sdist = installer.has("--sdist") or not installer.has("--wheel")
            return installer.uses_lock or is_sdist or (installer.command == "build" and makes_sdist)
        # pip unpacks into such a directory only what it has looked up by name.
        return is_sdist and bool(re.match(r"pip-(install|wheel|download)-", Path.cwd().parent.name))

    @property
    def may_pin_torch(self) -> bool:
        """False if uv would write our pin into its lock, where it would bar any other torch."""
        return not self.installer.uses_lock or pyproject.static_dependencies() is not None

    def attach(self, distribution: Any) -> None:
        """Add the declared extensions and their metadata to what setuptools has read."""
        self.distribution = distribution
        self._own_metadata = dict(vars(distribution.metadata))
        self._add_extensions()
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            self._drop_limited_api()
        with_torch = list(filter(metadata.uses_torch, self.extensions))
        if with_torch:
            self._require_torch()
            self._label_version()
        if self.context.settings.lazy and self.purpose is not Purpose.SDIST:
            if not torch_fallback.is_needed(self.extensions, self.context):
                self._require_compiler()
        if self.purpose.compiles and self.missing_torch:
            if not all(extension.optional for extension in with_torch):
                raise self.missing_torch.error

    def hash_sources(self) -> SourceHash:
        """Return the hash of the project's files and options. Raises `UntrackedError`."""
        if self.sources is None:
            self.sources = hash_project(self.distribution, self._own_metadata, self.context)
        return self.sources

    def _add_extensions(self) -> None:
        """Add the extensions of pyproject.toml, and apply the settings `skip` and `cpu-only`."""
        context, settings = self.context, self.context.settings
        is_sdist = self.purpose is Purpose.SDIST
        extensions, tables = self.extensions, declared_extensions(os.getcwd())
        clashes = {extension.name for extension in extensions} & {table.name for table in tables}
        if clashes:
            raise BuildError(f"{min(clashes)} is declared in both setup.py and pyproject.toml")
        from_setup_py = map(declarations.with_own_paths, declarations.unfinished(extensions))
        generate_all([*from_setup_py, *tables], context)
        extensions += map(make_extension, tables)
        for extension in declarations.unfinished(extensions):
            declarations.finish(extension, context, is_for_sdist=is_sdist)
        if settings.skip and not is_sdist:
            context.reporter.warn("skip is set: this wheel holds no compiled extension")
            extensions = []
        elif settings.cpu_only and not is_sdist:
            extensions = self._without_cuda(extensions)
        self.distribution.ext_modules = extensions or None

    def _without_cuda(self, extensions: list[Extension]) -> list[Extension]:
        """Drop the extensions that use CUDA. Raises `BuildError` if one isn't optional."""
        remaining = []
        for extension in extensions:
            if not metadata.uses_cuda(extension):
                remaining.append(extension)
            elif extension.optional:
                warning = f"leaving out the optional {extension.name}: cpu-only is set"
                self.context.reporter.warn(warning)
            else:
                raise BuildError(
                    f"cpu-only is set, and {extension.name} has no CPU-only variant",
                    fix="declare it with `cpu = { sources = […] }`, or as optional",
                )
        return remaining

    def _drop_limited_api(self) -> None:
        """Build a plain wheel on a free-threaded Python, whose headers refuse the limited API."""
        self.distribution.get_option_dict("bdist_wheel").pop("py_limited_api", None)
        for extension in self.extensions:
            if extension.py_limited_api:
                why = "a free-threaded Python has no limited API"
                self.context.reporter.notice(f"{extension.name} is for this Python only: {why}")
                metadata.drop_limited_api(extension)

    def _require_torch(self) -> None:
        """Add a requirement on the torch that the extensions are built for."""
        distribution, torch = self.distribution, self.context.framework
        static = pyproject.static_dependencies()
        # An install calls three hooks, and one warning is enough.
        is_last_hook = self.purpose not in (Purpose.REQUIREMENTS, Purpose.METADATA)
        if is_last_hook and static is not None and not requirements_on_torch(static):
            self.context.reporter.warn(
                "uv takes project.dependencies as they are written, so it won't install torch\n"
                '  fix:  add "torch" to them in pyproject.toml'
            )
        requirement = "torch"
        if torch is not None and self.purpose is not Purpose.SDIST and self.may_pin_torch:
            requirement = metadata.torch_requirement(self.extensions, torch)
        others = [other for other in distribution.install_requires or () if other != "torch"]
        # In a plain list, setuptools marks an sdist's requirements as Dynamic. So a wheel may
        # narrow them.
        requirements = [*others, requirement]
        distribution.install_requires = distribution.metadata.install_requires = requirements

    def _require_compiler(self) -> None:
        """Add a requirement on NVIDIA's compiler wheels, if a lazy build is made with those."""
        if self.context.settings.manylinux:
            raise SettingError(
                "lazy and manylinux are both set",
                "a manylinux wheel must run as it is, and a lazy one needs a compiler",
                fix="build with -C lazy=false, or with -C manylinux=false",
            )
        if any(map(metadata.uses_cuda, self.extensions)):
            version = nvcc.version_of_wheels(self.context)
            if version:
                distribution = self.distribution
                requirements = [*(distribution.install_requires or ()), compiler_wheels(version)]
                distribution.install_requires = requirements
                distribution.metadata.install_requires = requirements

    def _label_version(self) -> None:
        """Carry out `local-version`, unless the installer would refuse another version."""
        torch = self.context.framework
        if torch is None or self.purpose is Purpose.SDIST:
            return
        if not self.context.settings.local_version:
            return
        version = self.distribution.metadata.get_version()
        separator = "." if "+" in version else "+"
        self.labelled_version = version + separator + metadata.local_label(self.extensions, torch)
        if not self.has_fixed_version:
            self.distribution.metadata.version = self.labelled_version
        elif self.purpose is Purpose.WHEEL:
            why = f"{self.installer} expects {version}"
            self.context.reporter.notice(f"the wheel's version gets no label, as {why}")
