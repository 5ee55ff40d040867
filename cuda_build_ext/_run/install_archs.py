"""Choose the architectures that `install` builds for, and find the gaps in what it installed."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .._binary import verdict
from .._binary.artifact import Library
from .._binary.fatbin import Image
from .._build.context import BuildContext
from .._environment import RUN_VARIABLE
from .._errors import BuildError
from .._log import Reporter
from .._settings import variable_of
from .._toolchain.architecture_resolver import ArchitectureResolver
from .._toolchain.architectures import Arch, ArchList, canonical, format_list
from .._toolchain.gpus import Gpu

PROJECT = "project"  # the value of `--arch` that leaves each project its own list
_NAMED_GPU = "the architecture"  # the name of a GPU that only a list has told us of


@dataclass(frozen=True)
class Wanted:
    """The architectures to build for. There are none if each project is to choose its own."""

    archs: tuple[Arch, ...] = ()
    reason: str = ""
    # Whether the list was typed for this command. Any other may be a Docker image's long one.
    is_explicit: bool = False


def choose(arch: str | None, options: Mapping[str, str], context: BuildContext) -> Wanted:
    """Take `--arch`, or else the user's list, or else the GPUs, and print the choice.

    `options` are the settings that the command has after `-C`.
    """
    resolver = _resolver(context)
    if arch is not None and arch.strip().lower() == PROJECT:
        wanted = Wanted(reason=f"--arch {PROJECT}")
    elif arch is not None:
        wanted = _explicit(arch, "--arch", resolver)
    elif forced := context.environment.get(variable_of("force-archs")):
        wanted = _explicit(forced, variable_of("force-archs"), resolver)
    elif forced := options.get("force-archs"):
        wanted = _explicit(forced, "-C force-archs", resolver)
    else:
        wanted = _by_default(options.get("archs"), resolver, context) if resolver else Wanted()
    if resolver:
        chosen = format_list(wanted.archs) or "the project's own architectures"
        context.reporter.notice(f"building for {chosen} ({wanted.reason})")
    return wanted


def wanted_in_build(context: BuildContext) -> Wanted:
    """Return the choice of the `install` or `run` that has started this process."""
    forced = context.settings.force_archs
    if not forced:
        return Wanted()
    settings = json.loads(context.environment.get(RUN_VARIABLE) or "{}")
    archs = canonical(ArchList.parse(forced).named)
    return Wanted(archs, is_explicit=not settings.get("are_archs_a_default"))


def _resolver(context: BuildContext) -> ArchitectureResolver | None:
    """Return None if no toolkit fits. A build says so, and wheels can be installed without one."""
    try:
        resolver = replace(context, reporter=Reporter(lambda text: None)).architecture_resolver
    except BuildError:
        return None
    return replace(resolver, gpus=lambda: context.gpus, reporter=context.reporter)


def _explicit(text: str, origin: str, resolver: ArchitectureResolver | None) -> Wanted:
    if resolver:
        archs = resolver.from_list(text, origin).archs
    elif (given := ArchList.parse(text)).keywords:
        raise BuildError(
            f"{origin} {text} needs a CUDA toolkit that fits torch, and there is none",
            fix="cuda-build-ext doctor",
        )
    else:
        archs = canonical(given.named)
    return Wanted(archs, f"from {origin}", is_explicit=True)


def _by_default(
    setting: str | None, resolver: ArchitectureResolver, context: BuildContext
) -> Wanted:
    if listed := context.environment.arch_list(setting):
        text, origin = listed
        reason = f"from {origin}"
    elif context.gpus:
        text, origin = "native", "the visible GPUs"
        reason = ", ".join(dict.fromkeys(gpu.name for gpu in context.gpus))
    else:
        return Wanted(reason="no GPU is visible; to build less, name yours, as in --arch 9.0")
    try:
        archs = resolver.from_list(text, origin).archs
    except BuildError as error:  # only a build that needs the list should fail for it
        return Wanted(reason=error.summary)
    return Wanted(archs, f"{reason}; --arch {PROJECT} keeps the project's own list")


@dataclass(frozen=True)
class Gap:
    """A GPU on which some of a package's kernels can't run."""

    problem: BuildError
    is_error: bool


@dataclass(frozen=True)
class Coverage:
    """Compares the device code of one installed package with what the user wants."""

    libraries: Mapping[str, Library]
    was_built: bool  # by this command
    wanted: Wanted
    context: BuildContext

    def gaps(self) -> list[Gap]:
        """Return a gap for each wanted architecture and each visible GPU that lacks some code."""
        gaps = []
        for gpu in self._gpus():
            lacking = {
                path: sources
                for path, library in self.libraries.items()
                if (sources := self._sources_without_code(library, gpu))
            }
            if lacking:
                gaps.append(Gap(self._problem(gpu, lacking), self._is_error(gpu, lacking)))
        return gaps

    def _gpus(self) -> list[Gpu]:
        """List the visible GPUs, and one for each further architecture that is wanted."""
        gpus = list(dict.fromkeys(self.context.gpus))
        for arch in self.wanted.archs:
            if all(gpu.arch.capability != arch.capability for gpu in gpus):
                gpus.append(Gpu(_NAMED_GPU, Arch(*arch.capability)))
        return gpus

    def _is_required(self, gpu: Gpu) -> bool:
        """Return whether the user surely means to run on a GPU. `--arch` may name another's."""
        return self._is_listed(gpu) if self.wanted.is_explicit else gpu in self.context.gpus

    def _is_listed(self, gpu: Gpu) -> bool:
        return any(arch.capability == gpu.arch.capability for arch in self.wanted.archs)

    def _is_error(self, gpu: Gpu, lacking: Mapping[str, list[Sequence[Image]]]) -> bool:
        sources = [(self.libraries[path], one) for path in lacking for one in lacking[path]]
        if self._is_required(gpu):
            # A package may keep the kernels for some GPUs apart, and call them only there.
            return not (
                self._has_code_for(gpu)
                and all(self._is_by_design(library, images, gpu) for library, images in sources)
                and all(map(self._is_accounted_for, lacking))
            )
        if self.wanted.is_explicit:
            return False
        if not any(map(self._has_code_for, self._gpus())):
            return True
        return self.was_built and not all(
            _is_for_newer_gpus(images, gpu) or self._is_of_use(images) for _, images in sources
        )

    def _is_by_design(self, library: Library, images: Sequence[Image], gpu: Gpu) -> bool:
        """Return whether a source seems to have been kept from a GPU on purpose.

        Our own builder, which leaves a record, follows the list as far as a source allows.
        """
        return _is_for_newer_gpus(images, gpu) or bool(library.record and self._is_of_use(images))

    def _is_of_use(self, images: Sequence[Image]) -> bool:
        torch = self.context.framework
        return any(verdict.launch_error(images, gpu, torch) is None for gpu in self._gpus())

    def _is_accounted_for(self, path: str) -> bool:
        """Return whether a library is of use on some wanted GPU, or is for single chips alone."""
        library = self.libraries[path]
        if all(map(_is_for_single_chips, verdict.sources_with_kernels(library))):
            return True
        return any(self._runs_at_all(library, gpu) for gpu in self._gpus())

    def _has_code_for(self, gpu: Gpu) -> bool:
        return any(self._runs_at_all(library, gpu) for library in self.libraries.values())

    def _runs_at_all(self, library: Library, gpu: Gpu) -> bool:
        lacking = self._sources_without_code(library, gpu)
        return len(lacking) < len(verdict.sources_with_kernels(library))

    def _sources_without_code(self, library: Library, gpu: Gpu) -> list[Sequence[Image]]:
        sources = verdict.sources_with_kernels(library)
        torch = self.context.framework
        return [images for images in sources if verdict.launch_error(images, gpu, torch)]

    def _problem(self, gpu: Gpu, lacking: Mapping[str, list[Sequence[Image]]]) -> BuildError:
        places = []
        for path, sources in lacking.items():
            total = len(verdict.sources_with_kernels(self.libraries[path]))
            part = f"{len(sources)} of the {total} sources of " if len(sources) < total else ""
            places.append(part + os.path.basename(path))
        sources = [images for in_library in lacking.values() for images in in_library]
        why = verdict.launch_error(sources[0], gpu, self.context.framework)
        summary = f"{gpu.name} ({gpu.arch}), in {', '.join(places)}: {why}"
        if all(_is_for_newer_gpus(images, gpu) for images in sources):
            built = format_list(canonical(image.arch for images in sources for image in images))
            return BuildError(summary, f"cause: that code is for {built} alone")
        if self.was_built and self._is_listed(gpu):
            if all(self.libraries[path].record for path in lacking) and all(
                map(self._is_of_use, sources)
            ):
                return BuildError(summary, "cause: the build left it out, and has said why above")
            return BuildError(
                summary,
                "cause: the project's own build didn't follow the list, or ships a finished binary",
                fix=f"add {gpu.arch} where its setup.py, Makefile or CMakeLists.txt names others",
            )
        archs = format_list(canonical([*self.wanted.archs, gpu.arch]))
        return BuildError(summary, fix=f"install it again with --arch {shlex.quote(archs)}")


def _is_for_single_chips(images: Sequence[Image]) -> bool:
    return all(image.arch.suffix for image in images)


def _is_for_newer_gpus(images: Sequence[Image], gpu: Gpu) -> bool:
    """Return whether a source's architectures suggest instructions that this GPU lacks."""
    is_older = all(gpu.arch.capability < image.arch.capability for image in images)
    return is_older or _is_for_single_chips(images)
