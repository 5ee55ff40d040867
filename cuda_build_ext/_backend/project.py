"""Our part of a setuptools distribution: its extensions, metadata and commands."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._cache.store import digest_of
from .._config.read import declared_extensions
from .._context import BuildContext
from .._model.arch import format_list
from .._model.build_record import BuildRecord
from .._model.errors import BuildError
from .._model.plan import ExtensionPlan
from .._setuptools.sdist_files import all_flags, project_files
from . import metadata
from .extensions import make_extension


class Purpose(enum.Enum):
    SDIST = enum.auto()
    METADATA = enum.auto()
    WHEEL = enum.auto()
    EDITABLE = enum.auto()


@dataclass
class Project:
    purpose: Purpose
    context: BuildContext
    scratch: str
    no_torch: BuildError | None  # why there is none
    distribution: Any = None
    has_compiled: bool = False

    @property
    def extensions(self) -> list[Extension]:
        return list(self.distribution.ext_modules or ()) if self.distribution else []

    def attach(self, distribution: Any) -> None:
        """Add the declared extensions and their metadata to what setuptools has read."""
        self.distribution = distribution
        self._add_extensions()
        self._add_metadata()
        if self.purpose in (Purpose.WHEEL, Purpose.EDITABLE) and self.no_torch:
            if any(metadata.uses_torch(each) and not each.optional for each in self.extensions):
                raise self.no_torch

    def _add_extensions(self) -> None:
        context, settings = self.context, self.context.settings
        declared = declared_extensions(os.getcwd())
        is_sdist = self.purpose is Purpose.SDIST
        torch = context.framework
        has_cpu_torch = torch is not None and torch.cuda is None and not torch.is_rocm
        is_forced = context.environment.get("FORCE_CUDA") not in (None, "0")
        for_cpu = not is_sdist and (settings.cpu_only or (has_cpu_torch and not is_forced))
        extensions = self.extensions
        if clash := {each.name for each in extensions} & {each.name for each in declared}:
            raise BuildError(f"{min(clash)} is declared in both setup.py and pyproject.toml")
        for each in declared:
            if for_cpu and each.cpu:
                why = "cpu-only is set" if settings.cpu_only else f"{torch} has no CUDA"
                context.reporter.warn(f"building the CPU-only variant of {each.name}: {why}")
            extensions.append(make_extension(each, context, for_cpu=for_cpu))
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
        others = [each for each in distribution.install_requires or () if each != "torch"]
        requirements = [*others, requirement]
        distribution.install_requires = distribution.metadata.install_requires = requirements

    def record(self, built: Mapping[str, ExtensionPlan]) -> BuildRecord | None:
        torch = self.context.framework
        extensions = [each for each in self.extensions if each.name in built]
        if torch is None or not any(map(metadata.uses_torch, extensions)):
            return None
        toolkit = next((each.toolkit for each in built.values() if each.toolkit), None)
        floor = metadata.stable_floor(extensions, torch)
        return BuildRecord(
            torch=torch.version,
            torch_cuda=str(torch.cuda) if toolkit else None,
            toolkit=str(toolkit.release) if toolkit else None,
            cxx11_abi=torch.has_cxx11_abi,
            stable_abi=str(floor) if floor else None,
            targets={name: format_list(extension.archs) for name, extension in built.items()},
            sources=self.sources_digest(),
        )

    def sources_digest(self) -> str:
        """The same in a checkout and in its sdist, on any machine."""
        modules = self.distribution.get_command_obj("build_py")
        modules.ensure_finalized()
        paths = {path for each in self.extensions for path in project_files(each)}
        paths.update(modules.get_source_files())
        options = [
            [each.name, all_flags(each), each.libraries, each.extra_link_args, _own_targets(each)]
            for each in self.extensions
        ]
        contents = {os.path.normpath(path): digest_of(Path(path).read_bytes()) for path in paths}
        return digest_of([contents, repr(options).replace(os.getcwd(), "")])


def _own_targets(extension: Extension) -> object:
    return getattr(extension, "archs", None), sorted(getattr(extension, "source_archs", {}).items())
