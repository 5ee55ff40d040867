"""Parse `supported-archs`, which says on which GPUs a source's code can work."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass

from .._errors import SettingError
from .architectures import MAX_LIST_LENGTH, Arch, ArchList, any_can_run, can_run

_OPERATORS = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
}
_COMPARISON = re.compile(r"(>=|<=|==|!=|>|<)(\w[\w.]*)")
_FIRST_WITH_SUFFIX = {"": Arch(2, 0), "a": Arch(9, 0), "f": Arch(10, 0)}
_EXAMPLES = 'write a range, as in ">=8.9" or ">=8.0,<10.0", or a list, as in "9.0a;10.0f"'
# Every compute capability that a list can spell.
EVERY_GPU = tuple(Arch(major, minor) for major in range(2, 100) for minor in range(10))

Range = tuple[tuple[str, Arch], ...]  # comparisons, all of which must hold


@dataclass(frozen=True)
class SupportedArchs:
    """A constraint such as `>=8.0,<10.0;12.0a`. The default supports every architecture.

    A range supports the GPUs that lie in it. A name supports the GPUs that can run its code.
    """

    text: str = ""
    ranges: tuple[Range, ...] = ((),)
    names: tuple[Arch, ...] = ()

    def __str__(self) -> str:
        return self.text

    @classmethod
    def parse(cls, text: str) -> SupportedArchs:
        """Parse a constraint. Raises `SettingError`."""
        if len(text) > MAX_LIST_LENGTH:
            raise SettingError(f"the constraint may have at most {MAX_LIST_LENGTH} characters")
        ranges = []
        names: list[Arch] = []
        for part in filter(str.strip, text.split(";")):
            if re.search(r"[<>=!~^]", part):
                ranges.append(_parse_range(part.strip()))
            else:
                names += _parse_names(part.strip())
        if not (ranges or names):
            raise SettingError(f"{text!r} names no GPU architecture", fix=_EXAMPLES)
        return cls(text, tuple(ranges), tuple(names))

    def in_range(self, arch: Arch) -> bool:
        """Return whether one of the ranges has this architecture, whatever its suffix."""
        return any(_holds(comparisons, arch) for comparisons in self.ranges)

    def admits(self, gpu: Arch) -> bool:
        """Return whether the code can work on this GPU."""
        return self.in_range(gpu) or any_can_run(self.names, gpu)

    def candidates(self, arch: Arch, gpu: Arch) -> list[Arch]:
        """List what may be built for a GPU in the place of `arch`, the best first."""
        fitting = sorted((name for name in self.names if can_run(name, gpu)), reverse=True)
        candidates = [name for name in fitting if name.suffix]
        if arch.suffix and arch.with_ptx(False) in fitting:
            candidates.insert(0, arch)
        if Arch(*arch.capability) in fitting or (self.in_range(arch) and self.in_range(gpu)):
            candidates.append(arch)
        return candidates + [name.with_ptx(arch.ptx) for name in fitting if not name.suffix]


def _holds(comparisons: Range, arch: Arch) -> bool:
    return all(_OPERATORS[sign](arch.capability, bound.capability) for sign, bound in comparisons)


def _parse_range(text: str) -> Range:
    """Parse comparisons that are separated by commas or blanks."""
    comparisons = []
    for item in re.sub(r"([<>=])\s+", r"\1", text).replace(",", " ").split():
        found = _COMPARISON.fullmatch(item)
        if found is None:
            raise SettingError(f"{item!r} in {text!r} is not a comparison", fix=_EXAMPLES)
        bounds = _parse_names(found[2])
        if len(bounds) > 1 or bounds[0].suffix:
            raise SettingError(f"{item!r} must compare with a plain number", fix=_EXAMPLES)
        comparisons.append((found[1], bounds[0]))
    if not any(_holds(tuple(comparisons), gpu) for gpu in EVERY_GPU):
        raise SettingError(
            f"no architecture is {text!r}",
            fix='a comma means "and"; for "or", write a semicolon, as in "<8.0;>=9.0"',
        )
    return tuple(comparisons)


def _parse_names(text: str) -> list[Arch]:
    """Parse architectures and the names of families."""
    try:
        typed = ArchList.parse(text)
    except SettingError as error:
        raise SettingError(error.summary, fix=_EXAMPLES) from None
    if typed.keywords or any(arch.ptx for arch in typed.archs):
        raise SettingError(
            f"{text!r} says what to build, and not what the code supports", fix=_EXAMPLES
        )
    for arch in typed.archs:
        if arch < _FIRST_WITH_SUFFIX[arch.suffix]:
            raise SettingError(f"the architecture {arch} does not exist", fix=_EXAMPLES)
    return [arch.with_ptx(False) for arch in typed.named]
