"""Turn lists of architectures, flags and GPUs into architectures that one toolkit can build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import BuildError, SettingError
from .._log import Reporter
from .._version import Version
from .architecture_flags import Code, as_gencode, gencode_option, parse_gencode
from .architectures import (
    FUTURE_GPU,
    LATECOMERS,
    RETIRED_NUMBERS,
    SUFFIX_F_SINCE,
    THOR,
    THOR_BEFORE_CUDA_13,
    Arch,
    Architectures,
    ArchList,
    any_can_run,
    canonical,
    format_list,
)
from .flags import Option, parse_nvcc_args, to_arguments
from .gpus import Gpu
from .toolkits import Toolkit
from .torch_install import Framework

_PROJECT_FLAGS = "the project's flags"


class NoArchitectureLeftError(SettingError):
    """The toolkit has removed every architecture of a list."""


class Target(NamedTuple):
    """A kind of GPU that a binary is to run on, and the architecture to build for it.

    They differ if a list asks for a suffix or for PTX, or if the GPU is newer than the toolkit.
    """

    gpu: Arch
    arch: Arch

    @classmethod
    def of(cls, arch: Arch) -> Target:
        """Return the target that an item of a list stands for."""
        return cls(Arch(*arch.capability), arch)


@dataclass(frozen=True)
class ArchitectureResolver:
    """Expands keywords and families, and checks architectures against the toolkit.

    An `origin` argument tells messages where a list came from.
    """

    toolkit: Toolkit
    framework: Framework | None
    gpus: Callable[[], Sequence[Gpu]]
    reporter: Reporter
    strict: bool = False

    def targets(self, text: str, origin: str) -> list[Target]:
        """Expand a list, without checking that nvcc has the architectures that it spells out."""
        try:
            typed = ArchList.parse(text)
        except SettingError as error:
            raise SettingError(f"{origin}: {error.summary}", fix=error.fix) from None
        archs = list(typed.archs)
        for family in typed.families:
            # A family's later chips may be newer than this nvcc.
            members = [arch for arch in family if self.can_build(arch)] or list(family)
            members[-1] = members[-1].with_ptx(family[-1].ptx)
            archs += members
        for_gpus = []
        for keyword in typed.keywords:
            if keyword == "native":
                for_gpus = self._visible_targets(origin)
            else:
                archs += self._all(majors_only=keyword == "all-major")
        return sorted({*map(Target.of, archs), *for_gpus})

    def from_list(self, text: str, origin: str) -> Architectures:
        """Return the architectures in a list, without those that nvcc has removed."""
        targets = self.targets(text, origin)
        for gpu, arch in targets:
            if gpu.capability != arch.capability and gpu.capability not in THOR:
                self.reporter.warn(
                    f"a visible GPU ({gpu}) is newer than nvcc {self.toolkit.release}; "
                    f"building {arch}, which the driver compiles for it at first use"
                )
        archs = self._without_removed(canonical(target.arch for target in targets), origin)
        return Architectures.of(archs, f"from {origin}")

    def from_flags(self, nvcc_flags: Sequence[str]) -> Architectures | None:
        """Return the project's architecture flags without removed ones, or None if none is left."""
        kept: list[Option] = []
        archs: list[Arch] = []
        removed: list[Arch] = []
        for option in as_gencode(parse_nvcc_args(nvcc_flags)):
            if option.name == "-arch":  # its value is a keyword, such as `native` or `all`
                if option.value == "native" and not self.gpus():
                    self.reporter.warn("ignoring the project's -arch=native: no GPU is visible")
                    continue
                expanded = self.from_list(option.value, _PROJECT_FLAGS)
                kept.append(Option("-gencode", "", expanded.flags))
                archs += expanded.archs
                continue
            virtual, codes = parse_gencode(option.value)
            supported = [code for code in codes if not self._is_removed(code.arch, _PROJECT_FLAGS)]
            archs += [code.built for code in supported]
            removed += [code.built for code in codes if code not in supported]
            is_intact = supported == codes and not any(
                self._is_removed(code.arch, _PROJECT_FLAGS) for code in virtual
            )
            if is_intact:
                kept.append(option)
            elif supported:
                kept.append(gencode_option(supported))
        self._report_removed(removed, _PROJECT_FLAGS)
        for arch in self._replacement_ptx(removed, archs):
            kept.append(gencode_option([Code("compute", arch)]))
            archs.append(arch)
        if not kept:
            return None
        return Architectures(canonical(archs), to_arguments(kept), f"from {_PROJECT_FLAGS}")

    def portable(self) -> Architectures:
        """Return the framework's own architectures, or else each major one that nvcc has."""
        if self.framework is not None:
            archs = [arch for arch in self.framework.archs if self.can_build(arch)]
            if archs:
                reason = f"those of {self.framework} that nvcc has, and PTX"
                return Architectures.of([*archs, archs[-1].with_ptx()], reason)
        return Architectures.of(self._all(majors_only=True), "each major of nvcc")

    def _all(self, *, majors_only: bool) -> list[Arch]:
        """List the architectures that `all` or `all-major` stands for."""
        archs = self.unsuffixed_archs()
        if majors_only:
            archs = [arch for arch in archs if arch.minor == 0 or arch == archs[0]]
        newest_major = max(arch for arch in archs if arch.minor == 0)
        return [*archs, newest_major.with_ptx()]  # as nvcc does

    def _visible_targets(self, origin: str) -> list[Target]:
        """List the targets of the visible GPUs, with PTX for the newest."""
        if not self.gpus():
            raise SettingError(
                f"{origin}: `native` needs a GPU, and none is visible",
                fix='name the architectures, such as "8.0;9.0", or unset it for a portable build',
            )
        *others, newest = sorted({self._target_for(gpu.arch) for gpu in self.gpus()})
        return [*others, Target(newest.gpu, newest.arch.with_ptx())]

    def _target_for(self, gpu: Arch) -> Target:
        known = self.unsuffixed_archs()
        thor = [arch for arch in known if arch.capability in THOR]
        if gpu.capability in THOR and thor:
            return Target(gpu, thor[0])  # under the number that this nvcc knows it by
        older = [arch for arch in known if arch < gpu and not arch.is_tegra]
        if self.can_build(gpu) or not older:
            return Target(gpu, gpu)
        return Target(gpu, older[-1].with_ptx())

    def can_build(self, arch: Arch) -> bool:
        """Return whether nvcc has this architecture."""
        return arch.with_ptx(False) in self.toolkit.archs

    def unsuffixed_archs(self) -> list[Arch]:
        """List nvcc's architectures, oldest first, without their `a` and `f` variants."""
        return sorted(arch for arch in self.toolkit.archs if not arch.suffix)

    def _without_removed(self, wanted: Sequence[Arch], origin: str) -> list[Arch]:
        """Drop the architectures that this nvcc has removed. Raises if none is left."""
        removed = [arch for arch in wanted if self._is_removed(arch, origin)]
        left = [arch for arch in wanted if arch not in removed]
        if not left:
            raise NoArchitectureLeftError(
                f"{origin}: {format_list(removed)} is {self._describe_removal()}, "
                "and no architecture is left",
                fix="export TORCH_CUDA_ARCH_LIST with newer architectures; to build for these "
                "GPUs, install a torch and a toolkit with an older CUDA",
            )
        self._report_removed(removed, origin)
        return [*left, *self._replacement_ptx(removed, left)]

    def _is_removed(self, arch: Arch, origin: str) -> bool:
        """Return whether this nvcc has dropped the architecture. Raises if it never had it."""
        if self.can_build(arch):
            return False
        supported = self.unsuffixed_archs()
        plain = Arch(*arch.capability)
        if plain.number in RETIRED_NUMBERS and plain not in supported and plain < supported[-1]:
            return True
        raise self._unsupported_error(arch, origin)

    def _unsupported_error(self, arch: Arch, origin: str) -> SettingError:
        """Make the error for an architecture that is too new for this nvcc, or doesn't exist."""
        version, supported = self.toolkit.release, self.unsuffixed_archs()
        plain = Arch(*arch.capability)
        name = f"{origin}: {arch.with_ptx(False)}"
        choices = f"nvcc {version} has: {' '.join(map(str, sorted(self.toolkit.archs)))}"
        needed = self._newer_cuda_for(arch)
        if needed is None and plain <= supported[-1]:
            return SettingError(
                f"{name} does not exist", choices, fix="use architectures from that list"
            )
        summary = f"{name} is newer than nvcc {version}: it needs a newer CUDA"
        if needed is not None:
            summary += f" ({needed} or later)"
        older = max(other for other in supported if other <= plain and not other.is_tegra)
        fix = f"install that, or use {older}+PTX, which newer GPUs can run"
        return SettingError(summary, choices, fix=fix)

    def _newer_cuda_for(self, arch: Arch) -> Version | None:
        """Return the first CUDA with this architecture, if the tables know of a newer one."""
        version = self.toolkit.release
        needed = LATECOMERS.get(arch.capability, version)
        chip_exists = needed > version or Arch(*arch.capability) in self.toolkit.archs
        if arch.suffix == "f" and arch.major >= 10 and chip_exists:
            needed = max(needed, SUFFIX_F_SINCE)
        return needed if needed > version else None

    def _report_removed(self, removed: Iterable[Arch], origin: str) -> None:
        """Warn that these architectures are dropped, or raise under `strict`."""
        removed = canonical(arch.with_ptx(False) for arch in removed)
        if not removed:
            return
        summary = f"dropping {format_list(removed)} from {origin}: {self._describe_removal()}"
        is_renamed = any(arch.capability == THOR_BEFORE_CUDA_13 for arch in removed)
        fix = "CUDA 13 calls 10.1 by the number 11.0" if is_renamed else ""
        self.reporter.warn_or_raise(BuildError(summary, fix=fix), strict=self.strict)

    def _describe_removal(self) -> str:
        oldest = self.unsuffixed_archs()[0]
        return f"removed in CUDA {self.toolkit.release}, which starts at {oldest}"

    def _replacement_ptx(self, removed: Iterable[Arch], left: Sequence[Arch]) -> list[Arch]:
        """Return the PTX to add if some later GPU relied on the PTX of a removed architecture.

        It is added to the oldest architecture that is left, since most GPUs can run that.
        """
        lost = [arch for arch in removed if arch.ptx and not arch.suffix]
        if not (lost and left):
            return []
        unsuffixed = [arch for arch in left if not arch.suffix]
        oldest = Arch(*min(unsuffixed or left).capability)
        later = [gpu for gpu in self.unsuffixed_archs() if gpu >= oldest and not gpu.is_tegra]
        if all(any_can_run(left, gpu) for gpu in (*later, FUTURE_GPU)):
            return []
        self.reporter.notice(
            f"moving the PTX of {min(lost).with_ptx(False)} to {oldest}, for later GPUs to run"
        )
        return [oldest.with_ptx()]
