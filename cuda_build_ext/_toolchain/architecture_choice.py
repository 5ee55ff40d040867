"""Choose the GPU architectures of one source.

Three things decide:

- The *targets* are the GPUs to run on: those in the user's list, or else the visible ones.
- The *pins* are the architectures that the project names for the source.
- `supported-archs` says on which GPUs the source's code can work.

A source gets its pins, and then code for each target that those leave with none, unless the project
rules that target out. `force-archs` takes the place of the user's list, and drops the pins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from .._environment import Environment
from .._errors import BuildError, SettingError
from .._settings import Settings
from .architecture_flags import codes_in, names_architectures
from .architecture_resolver import ArchitectureResolver, NoArchitectureLeftError, Target
from .architectures import (
    FUTURE_GPU,
    Arch,
    Architectures,
    ArchList,
    any_can_run,
    can_run,
    canonical,
    format_list,
    to_gencode,
)
from .flags import parse_nvcc_args, uses_device_lto
from .supported_archs import SupportedArchs

_VISIBLE = "the visible GPUs"


class NamedList(NamedTuple):
    """A list of architectures as it was typed, and where it came from."""

    text: str
    origin: str


@dataclass(frozen=True)
class Lists:
    """The lists that apply to a whole build."""

    user: NamedList | None = None
    project: NamedList | None = None  # it pins the sources that have no pins of their own
    is_forced: bool = False  # the user's list replaces the pins
    is_portable: bool = False  # the build is for other machines, so the visible GPUs don't count

    @classmethod
    def read(
        cls, environment: Environment, settings: Settings, *, is_projects_setting: bool = False
    ) -> Lists:
        """Tell the user's list from the project's.

        `is_projects_setting` says that the setting `archs` was written into the project.
        """
        current = environment.arch_list(settings.archs)
        if settings.force_archs:
            # `run` sets this variable to the forced list, so any other value was set by setup.py.
            listed = environment.get("TORCH_CUDA_ARCH_LIST")
            project = None
            if environment.is_under_run and listed and listed != settings.force_archs:
                project = NamedList(listed, "setup.py's TORCH_CUDA_ARCH_LIST")
            return cls(NamedList(settings.force_archs, "force-archs"), project, is_forced=True)
        users_setting = None if is_projects_setting else settings.archs
        initial = (environment.initial or environment).arch_list(users_setting)
        user = NamedList(*initial) if initial else None
        if current is None or current == initial:
            return cls(user)
        return cls(user, NamedList(current[0], f"the project's {current[1].removeprefix('the ')}"))


@dataclass(frozen=True)
class SourceNeeds:
    """What a project says about the architectures of one source."""

    nvcc_flags: tuple[str, ...] = ()
    declared: NamedList | None = None  # its `archs` or `source-archs`, which win over its flags
    supported: SupportedArchs = field(default_factory=SupportedArchs)

    def pinned_list(self, lists: Lists) -> NamedList | None:
        """Return the list that has the pins. It is None if the flags have them, or none does."""
        if self.declared or names_architectures(self.nvcc_flags):
            return self.declared
        return lists.project

    def pins(self, lists: Lists) -> list[Arch]:
        """List the pins that are spelled out, whether or not nvcc has them."""
        pinned = self.pinned_list(lists)
        if pinned is None:
            return [code.arch for code in codes_in(self.nvcc_flags)]
        try:
            return ArchList.parse(pinned.text).named
        except SettingError as error:
            raise SettingError(f"{pinned.origin}: {error.summary}", fix=error.fix) from None


def why_ruled_out(gpu: Arch, pins: Sequence[Arch], supported: SupportedArchs) -> str:
    """Say why a source may not compile or work for a GPU, or return an empty string."""
    if not supported.admits(gpu):
        return f"it supports only {supported}"
    for pin in pins:
        # An `a` or `f` variant has instructions that other GPUs lack, and a plain one has none.
        if can_run(pin.with_ptx(not pin.suffix), gpu):
            return ""
    if pins:
        return f"the project pins it to {format_list(canonical(pins))}"
    return ""


@dataclass(frozen=True)
class ArchitectureChooser:
    """Chooses each source's architectures, for one toolkit and the lists of one build."""

    resolver: ArchitectureResolver
    lists: Lists = field(default_factory=Lists)

    def from_list(self, text: str, origin: str) -> Architectures:
        """Return the architectures in a list, without those that nvcc has removed."""
        return self.resolver.from_list(text, origin)

    def choose(self, needs: SourceNeeds) -> Architectures:
        """Choose for one source. It gets no architecture if it is to be left out."""
        pins = needs.pins(self.lists)
        own = None if self.lists.is_forced else self._resolve_pins(needs)
        if own is None and not self.lists.is_forced:
            pins = []  # nvcc has none of them
        source = _Source(self.resolver, pins, needs.supported)
        if own is not None:
            targets = self._unchecked_targets
            own = source.restrict(own)
            # The device link of link-time optimisation makes machine code alone.
            has_ptx = not uses_device_lto(parse_nvcc_args(needs.nvcc_flags))
            lacking = [each for each in targets if not source.runs(own, each.gpu, has_ptx=has_ptx)]
            chosen = source.extend(own, lacking, self._wanted_by) if lacking else own
        elif self.wanted is None:
            return source.portable("for any GPU" if self.lists.is_portable else "no GPU is visible")
        else:
            targets = self._checked_targets
            chosen = source.in_place_of_pins(targets, self._wanted_by)
        return source.with_coverage(chosen, targets)

    @cached_property
    def wanted(self) -> NamedList | None:
        """The list of the targets, or None if no GPU in particular is wanted."""
        if self.lists.user:
            return self.lists.user
        if self.lists.is_portable or not self.resolver.gpus():
            return None
        return NamedList("native", _VISIBLE)

    @property
    def _wanted_by(self) -> str:
        if self.lists.user:
            return f"from {self.lists.user.origin}"
        names = ", ".join(dict.fromkeys(gpu.name for gpu in self.resolver.gpus()))
        return f"for {_VISIBLE}: {names}"

    @cached_property
    def _checked_targets(self) -> list[Target]:
        """The targets of a source that is built for them alone. Raises if nvcc lacks one."""
        assert self.wanted
        typed = self.resolver.targets(*self.wanted)
        targets = []
        for arch in self.resolver.from_list(*self.wanted).archs:
            gpus = [gpu for gpu, same in typed if same.with_ptx(False) == arch.with_ptx(False)]
            targets += [Target(gpu, arch) for gpu in gpus] or [Target.of(arch)]
        return targets

    @cached_property
    def _unchecked_targets(self) -> list[Target]:
        """The targets of a source with pins, which builds even if the user's list is of no use."""
        if self.wanted is None:
            return []
        try:
            return self.resolver.targets(*self.wanted)
        except SettingError as error:
            self.resolver.reporter.warn(f"ignoring {error}")
            return replace(self, lists=replace(self.lists, user=None))._unchecked_targets

    def _resolve_pins(self, needs: SourceNeeds) -> Architectures | None:
        """Return the pins that nvcc can build, or None if there are none."""
        pinned = needs.pinned_list(self.lists)
        if pinned is None:
            return self.resolver.from_flags(needs.nvcc_flags)
        try:
            return self.resolver.from_list(*pinned)
        except NoArchitectureLeftError as error:
            problem = BuildError(error.summary)
            self.resolver.reporter.warn_or_raise(problem, strict=self.resolver.strict)
            return None


@dataclass(frozen=True)
class _Source:
    """Fits targets to what one source can be built for."""

    resolver: ArchitectureResolver
    pins: Sequence[Arch]
    supported: SupportedArchs

    def restrict(self, own: Architectures) -> Architectures:
        """Return the pins that `supported-archs` allows, with the suffixes that it names."""
        unpinned = replace(self, pins=())
        allowed = canonical(unpinned._fit_all([Target.of(arch) for arch in own.archs]))
        return own if allowed == own.archs else Architectures.of(allowed, own.reason)

    def extend(self, own: Architectures, targets: Sequence[Target], why: str) -> Architectures:
        """Add these targets to the pins, as far as the source can be built for them."""
        added = canonical(self._fit_all(targets))
        if not added:
            return own
        flags = (*own.flags, *to_gencode(added))
        reason = f"{own.reason}, and {format_list(added)} {why}"
        return Architectures(canonical([*own.archs, *added]), flags, reason, added)

    def in_place_of_pins(self, targets: Sequence[Target], why: str) -> Architectures:
        """Build for the targets alone."""
        archs = canonical(self._fit_all(targets))
        if not self.pins:
            return Architectures.of(archs, why)
        replaced = f"the project's {format_list(canonical(self.pins))}"
        if archs or not any(self.supported.admits(target.gpu) for target in targets):
            chosen = Architectures.of(archs, f"{why}, in place of {replaced}")
            machine_code = [pin.with_ptx(False) for pin in self.pins]
            added = [arch for arch in archs if not any_can_run(machine_code, arch)]
            return replace(chosen, added=tuple(added))
        # The project's other code expects to find this source's functions, so it can't be left out.
        oldest = min([pin for pin in self.pins if self.resolver.can_build(pin)] or self.pins)
        lowest = self.resolver.from_list(str(oldest), "the project's architectures")
        return self.restrict(replace(lowest, reason=f"the lowest of {replaced}"))

    def portable(self, why: str) -> Architectures:
        """Build for every GPU that the framework serves and the source supports."""
        default = self.resolver.portable()
        archs = self._fit_all([Target.of(arch) for arch in default.archs])
        # 8.9 runs the default list's 8.6, which a source that starts at 8.9 doesn't get.
        for gpu in self.resolver.unsuffixed_archs():
            is_served = any_can_run([arch.with_ptx(False) for arch in default.archs], gpu)
            if is_served and not any_can_run([arch.with_ptx(False) for arch in archs], gpu):
                archs += self._fit_all([Target.of(gpu)])
        return Architectures.of(archs, f"{why}: {default.reason}")

    def with_coverage(self, chosen: Architectures, targets: Sequence[Target]) -> Architectures:
        """Note which targets have code, and why the others have none."""
        covered, gaps = set(), {}
        for target in targets:
            if self.supported.admits(target.gpu) and self.runs(chosen, target.gpu):
                covered.add(target.gpu)
            else:
                gaps[target.gpu] = self._why_not(target)
        return replace(chosen, covered=tuple(sorted(covered)), gaps=tuple(gaps.items()))

    def _fit_all(self, targets: Sequence[Target]) -> list[Arch]:
        """List the architectures for those of the targets that the source can be built for."""
        archs = []
        for target in targets:
            fitted = self._fit(target)
            if fitted is None:
                continue
            archs.append(fitted)
            has_lost_ptx = target.arch.ptx and fitted.suffix != target.arch.suffix
            if has_lost_ptx and not self.pins and self.supported.in_range(FUTURE_GPU):
                if self.supported.in_range(target.arch):
                    archs.append(target.arch)
        return archs

    def _fit(self, target: Target) -> Arch | None:
        """Return what to build for a target, such as 9.0a for 9.0 if the source names that."""
        if why_ruled_out(target.gpu, self.pins, self.supported):
            return None
        for like_pin in self._like_the_pins(target):
            for arch in self.supported.candidates(like_pin, target.gpu):
                if self.resolver.can_build(arch) and can_run(arch, target.gpu):
                    return arch
        return None

    def _like_the_pins(self, target: Target) -> list[Arch]:
        """List a target's architecture with each suffix that the pins allow, the best first."""
        arch = target.arch
        variants = []
        for suffix in sorted(pin.suffix for pin in self.pins if can_run(pin, target.gpu)):
            if suffix:  # the PTX of an `a` variant would run on no further GPU
                with_suffix = replace(arch, suffix=suffix, ptx=arch.ptx and suffix == "f")
                variants.append(arch if arch.suffix else with_suffix)
        plain_pins = [pin.with_ptx() for pin in self.pins if not pin.suffix]
        if not self.pins or any_can_run(plain_pins, arch):
            variants.append(arch)
        return variants

    def _why_not(self, target: Target) -> str:
        ruled_out = why_ruled_out(target.gpu, self.pins, self.supported)
        if ruled_out:
            return ruled_out
        needed = f" as {self.supported}" if self.supported.text else ""
        return f"nvcc {self.resolver.toolkit.release} can't build it for that{needed}"

    def runs(self, chosen: Architectures, gpu: Arch, *, has_ptx: bool = True) -> bool:
        """Return whether a GPU runs the chosen code. PTX needs a driver as new as nvcc."""
        codes = codes_in(chosen.flags)
        if any_can_run([code.arch for code in codes if code.kind != "compute"], gpu):
            return True
        if not (has_ptx and any_can_run([code.built for code in codes], gpu)):
            return False
        drivers = [each.driver_cuda for each in self.resolver.gpus() if each.arch == gpu]
        return all(driver is None or driver >= self.resolver.toolkit.release for driver in drivers)
