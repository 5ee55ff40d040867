"""Cut a preprocessed translation unit into regions by owner, and put it together again."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..._binary.cxx_names import TORCH_NAMESPACES
from ..header_owners import HeaderDirectories
from ..line_markers import ENTERS_FILE, MARKER_WITH_PATH
from .syntax import Replacement, UnreadableError, mask, replace_ranges

# `c10::` or `namespace c10`. The name comes first in each pattern, because `re` finds a fixed start
# far sooner than it finds a `\b`.
_USES_OF_TORCH = [
    re.compile(rf"{name}(?<!\w{name})(?:\s*::|(?<=namespace {name})\b)")
    for name in TORCH_NAMESPACES
]
# Line markers, and pragmas that set a state such as `pack`, must outlive the code around them. The
# pragmas that are listed here apply only to what follows them, and go with it.
_LASTING_DIRECTIVE = re.compile(
    r"# \d|#pragma\s+(?!unroll|omp|nv_exec_check|hd_warning|GCC\s+(?:unroll|ivdep)|clang\s+loop)"
)


class Owner(enum.Enum):
    """Whose header a line came from."""

    TORCH = enum.auto()  # its declarations may be removed
    LIBRARY = enum.auto()  # the standard library, libc, CUDA and Python
    USER = enum.auto()  # everything else


@dataclass(frozen=True)
class Region:
    """A run of lines with one owner, which may span many headers."""

    owner: Owner
    start: int
    end: int


@functools.lru_cache(maxsize=1)  # a step asks several times, and never changes the answer
def split(unit: str, directories: HeaderDirectories) -> list[Region]:
    """Return the unit's regions. Each but the first starts at a line marker."""
    regions = []
    include_stack, start = [Owner.USER], 0
    for marker in MARKER_WITH_PATH.finditer(unit):
        path, move = marker.groups()
        if not move:  # it only renumbers the lines, and after a `#line` it may name any file
            continue
        before = include_stack[-1]
        if move == ENTERS_FILE:
            include_stack.append(_owner_of(path, before, directories))
        elif len(include_stack) > 1:
            include_stack.pop()
        if include_stack[-1] is not before:
            regions.append(Region(before, start, marker.start()))
            start = marker.start()
    return [*regions, Region(include_stack[-1], start, len(unit))]


def owner_by_contents(owner: Owner, code: str) -> Owner:
    """Return `USER` for code that lies among a library's but is built on torch, or else `owner`."""
    if owner is Owner.LIBRARY and any(pattern.search(code) for pattern in _USES_OF_TORCH):
        return Owner.USER
    return owner


@functools.cache
def _owner_of(escaped_path: str, includer: Owner, directories: HeaderDirectories) -> Owner:
    """Return the owner of the header that a line marker enters."""
    path = _unescape(escaped_path)
    if directories.is_torch_header(path):
        return Owner.TORCH
    if directories.is_library_header(path, from_library=includer is Owner.LIBRARY):
        return Owner.LIBRARY
    return Owner.USER


def _unescape(escaped_path: str) -> str:
    """Return the path that a line marker spells with backslashes and octal escapes."""
    if escaped_path.isascii() and "\\" not in escaped_path:
        return escaped_path

    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 8)) if escape[1].isdigit() else escape[1]

    return os.fsdecode(re.sub(r"\\([0-3][0-7]{2}|.)", character, escaped_path).encode("latin-1"))


@dataclass(frozen=True)
class Skeleton:
    """The installed headers of a translation unit, which recur from one source to the next.

    It is the unit up to the end of torch's last header, with only a `;` for each region in which
    the user has any code. Two sources with the same includes thus have the same skeleton, and can
    share an index. The offsets of all declarations refer to the skeleton.
    """

    text: str
    regions: list[Region]  # of `text`
    unit: str
    unit_regions: list[Region]  # the same ones in `unit`, and then those after torch's last header

    @classmethod
    def of(cls, unit: str, unit_regions: list[Region]) -> Skeleton:
        """Return a unit's skeleton. It has no regions if none of the unit's is torch's."""
        count = len(unit_regions)
        while count and unit_regions[count - 1].owner is not Owner.TORCH:
            count -= 1
        pieces, regions = [], []
        position = 0
        for region in unit_regions[:count]:
            piece = unit[region.start : region.end]
            if region.owner is Owner.USER:
                piece = _placeholder_for(piece)
            pieces.append(piece)
            regions.append(Region(region.owner, position, position + len(piece)))
            position += len(piece)
        return cls("".join(pieces), regions, unit, unit_regions)

    def offset_of(self, number: int) -> int:
        """Return where the unit's region of this number starts here, or the end for a later one."""
        return self.regions[number].start if number < len(self.regions) else len(self.text)

    def unit_with(self, cuts: Iterable[Replacement]) -> str:
        """Return the whole unit after making these cuts, which are in torch's regions of `text`."""
        pending = sorted(cuts, reverse=True)
        replacements = []
        for region, in_unit in zip(self.regions, self.unit_regions, strict=False):
            if region.owner is Owner.TORCH:
                replacements.append((in_unit.start, in_unit.end, self._cut(region, pending)))
        return replace_ranges(self.unit, replacements)

    def _cut(self, region: Region, pending: list[Replacement]) -> str:
        """Return a region's text with its cuts made. They are popped from the end of `pending`."""
        text = self.text[region.start : region.end]
        replacements = []
        while pending and pending[-1][0] < region.end:
            start, end, remainder = pending.pop()
            # It is quicker to take along the cuts that follow directly and leave nothing.
            while pending and pending[-1][0] == end < region.end and not pending[-1][2]:
                end = pending.pop()[1]
            start, end = start - region.start, end - region.start
            replacements.append((start, end, remainder + _blank_lines(text[start:end])))
        return replace_ranges(text, replacements)


def _placeholder_for(user_text: str) -> str:
    """Return what the skeleton has in place of one of the user's regions."""
    code = mask(f"{user_text}\n;")
    if not code.endswith(";"):  # the region ends inside a raw string, which has swallowed our `;`
        raise UnreadableError("a raw string holds what looks like a line marker")
    return "\n;" if code[:-1].strip() else ""


def _blank_lines(removed: str) -> str:
    """Return as many line breaks as the removed text has, with its lasting directives."""
    if "\n#" not in removed:
        return "\n" * removed.count("\n")
    lines = removed.split("\n")[1:]
    return "".join("\n" + line if _LASTING_DIRECTIVE.match(line) else "\n" for line in lines)
