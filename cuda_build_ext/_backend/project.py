"""The project that a backend hook works on: its extensions, metadata and build record."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from setuptools import Extension

from .._config.read import declared_extensions
from .._context import BuildContext
from .._model.arch import Arch, format_list
from .._model.build_record import BuildRecord
from .._model.errors import BuildError
from .._model.toolchain import Toolkit
from . import metadata
from .extensions import make_extension
from .wheel_inputs import WheelInputs


class Purpose(enum.Enum):
    """What a hook is to produce."""

    SDIST = enum.auto()
    METADATA = enum.auto()
    WHEEL = enum.auto()
    EDITABLE = enum.auto()


class Built(NamedTuple):
    """What one extension was built with, and for."""

    toolkit: Toolkit | None
    archs: tuple[Arch, ...]


@dataclass
class Project:
    """A setuptools distribution and our state for it, during one hook."""

    purpose: Purpose
    context: BuildContext
    scratch: str
    no_torch: BuildError | None  # why torch wasn't found, to be raised if it is needed
    distribution: Any = None
    inputs: WheelInputs | None = None  # only for a wheel, from before its build
    has_compiled: bool = False
    record: BuildRecord | None = None

    @property
    def extensions(self) -> list[Extension]:
        return list(self.distribution.ext_modules or ()) if self.distribution else []

    def attach(self, distribution: Any) -> None:
        """Add the declared extensions and their metadata to what setuptools has read."""
        self.distribution = distribution
        self._add_extensions()
        self._add_metadata()
        if self.purpose in (Purpose.WHEEL, Purpose.EDITABLE) and self.no_torch:
            if any(metadata.uses_torch(ext) and not ext.optional for ext in self.extensions):
                raise self.no_torch

    def _add_extensions(self) -> None:
        """Add the extensions of pyproject.toml, and apply the settings `skip` and `cpu-only`."""
        context, settings = self.context, self.context.settings
        declared = declared_extensions(os.getcwd())
        is_sdist = self.purpose is Purpose.SDIST
        torch = context.framework
        has_cpu_torch = torch is not None and torch.cuda is None and not torch.is_rocm
        is_forced = context.environment.get("FORCE_CUDA") not in (None, "0")
        for_cpu = not is_sdist and (settings.cpu_only or (has_cpu_torch and not is_forced))
        extensions = self.extensions
        if clash := {ext.name for ext in extensions} & {table.name for table in declared}:
            raise BuildError(f"{min(clash)} is declared in both setup.py and pyproject.toml")
        for table in declared:
            if for_cpu and table.cpu:
                why = "cpu-only is set" if settings.cpu_only else f"{torch} has no CUDA"
                context.reporter.warn(f"building the CPU-only variant of {table.name}: {why}")
            extensions.append(make_extension(table, context, for_cpu=for_cpu))
        if settings.skip and not is_sdist:
            context.reporter.warn("skip is set: this wheel holds no compiled extension")
            extensions = []
        elif settings.cpu_only and not is_sdist:
            for extension in list(filter(metadata.uses_cuda, extensions)):
                if not extension.optional:
                    raise BuildError(
                        f"cpu-only is set, and {extension.name} has no CPU-only variant",
                        fix="declare it with `cpu = { sources = […] }`, or as optional",
                    )
                context.reporter.warn(f"leaving out the optional {extension.name}: cpu-only is set")
                extensions.remove(extension)
        self.distribution.ext_modules = extensions or None

    def _add_metadata(self) -> None:
        """Require the torch that the extensions are built for, and label the version if asked."""
        distribution, torch = self.distribution, self.context.framework
        if not any(map(metadata.uses_torch, self.extensions)):
            return
        # In a plain list, setuptools marks the requirements as Dynamic, so a wheel may narrow them.
        requirement = "torch"
        if torch is not None and self.purpose is not Purpose.SDIST:
            requirement = metadata.torch_requirement(self.extensions, torch)
            if self.context.settings.local_version:
                version = distribution.metadata.get_version()
                label = metadata.local_label(self.extensions, torch)
                distribution.metadata.version = f"{version}{'.' if '+' in version else '+'}{label}"
        others = [other for other in distribution.install_requires or () if other != "torch"]
        requirements = [*others, requirement]
        distribution.install_requires = distribution.metadata.install_requires = requirements

    def make_record(self, built: Mapping[str, Built]) -> BuildRecord | None:
        """Make the build record. None if nothing that was built uses torch."""
        torch = self.context.framework
        extensions = [ext for ext in self.extensions if ext.name in built]
        if torch is None or not any(map(metadata.uses_torch, extensions)):
            return None
        toolkit = next((one.toolkit for one in built.values() if one.toolkit), None)
        floor = metadata.stable_floor(extensions, torch)
        return BuildRecord(
            torch=torch.version,
            torch_cuda=str(torch.cuda) if toolkit else None,
            toolkit=str(toolkit.release) if toolkit else None,
            cxx11_abi=torch.has_cxx11_abi,
            stable_abi=str(floor) if floor else None,
            targets={name: format_list(extension.archs) for name, extension in built.items()},
            sources=self._sources_digest(),
        )

    def _sources_digest(self) -> str:
        """The hash of what the wheel was built from. Empty if a file changed during the build."""
        return self.inputs.digest if self.inputs and self.inputs.are_unchanged() else ""
