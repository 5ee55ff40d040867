"""Keep a CUDA source's host code away from cudafe++, which takes longer over it than g++ does.

cudafe++ rewrites kernels, device functions and device variables for the host compiler. It gets
those, and what they name. All other declarations go into its output as they were written.
"""

from __future__ import annotations

import bisect
import re
from dataclasses import dataclass
from itertools import pairwise

from ..folders import Folders
from ..tree_shake import Memo, TreeShakeResult, parser, regions, tree_shake
from ..tree_shake.declaration import Declaration
from ..tree_shake.editing import lines_of, replaced
from ..tree_shake.regions import Owner, Region, UnreadableError
from ..tree_shake.symbol_table import SymbolTable
from . import cuda_declarations, refusals
from .device_calls import EMPTY_BODY, declare_device_only, forbid_device_calls
from .host_text import for_gcc
from .needed import needed_by

# A placeholder is made of declarations, since cudafe++ must leave those in their namespace and
# their `extern "C"`. It moves a pragma out of an empty block.
_PLACEHOLDER = re.compile(
    r"\n(?:extern )?void __host_code_(\d+)\(\);.*?\n(?:extern )?void __host_code_end_\1\(\);",
    re.DOTALL,
)


@dataclass(frozen=True)
class Split:
    """A translation unit in two parts."""

    for_cudafe: str  # with a placeholder for each piece of host code
    host_code: list[str]
    shaken: TreeShakeResult
    sees_its_lines: bool  # whether moving the user's lines could change the program

    def join(self, from_cudafe: str) -> str:
        """Put the host code into cudafe++'s output."""
        text = forbid_device_calls(from_cudafe)
        numbers = [int(number) for number in _PLACEHOLDER.findall(text)]
        if numbers != list(range(len(self.host_code))):
            raise UnreadableError("cudafe++ moved a placeholder")
        return _PLACEHOLDER.sub(lambda found: self.host_code[int(found[1])], text)


def split(unit: str, folders: Folders, *, allows_lambdas: bool, empties: bool, memo: Memo) -> Split:
    """Tree-shake and split a host pass's unit, as `without_device_bodies` has left it.

    Raises `UnreadableError` if it can't be split.
    """
    # The user's own text gives most reasons, and is quick to read.
    own = "".join(
        unit[r.start : r.end] for r in regions.split(unit, folders) if r.owner is Owner.USER
    )
    refusals.check_text(own, allows_lambdas=allows_lambdas)
    refusals.check_line_numbers(own)
    shaken = tree_shake(unit, folders, empties=empties, memo=memo)
    unit = shaken.unit
    code, parts = regions.mask(unit), regions.split(unit, folders)
    refusals.check_headers(unit, code, parts, allows_lambdas=allows_lambdas)
    table = SymbolTable(code, parser.outline(code, parts, (Owner.TORCH, Owner.USER)))
    users = {d for r in parts if r.owner is Owner.USER for d in _within(table.declarations, r)}
    cuda = cuda_declarations.find(table)
    refusals.check_device_variables(code, cuda, users - cuda)
    host = [found for found in table.declarations if found not in cuda]
    for_cudafe, host_code = _with_placeholders(unit, code, host, needed_by(cuda, users, table))
    sees_its_lines = refusals.sees_its_lines(unit, code, own)
    return Split(declare_device_only(for_cudafe), host_code, shaken, sees_its_lines)


def _within(declarations: list[Declaration], region: Region) -> list[Declaration]:
    first, last = (
        bisect.bisect_left(declarations, offset, key=lambda d: d.start)
        for offset in (region.start, region.end)
    )
    return declarations[first:last]


def _with_placeholders(
    unit: str, code: str, host: list[Declaration], needed: dict[Declaration, list[Declaration]]
) -> tuple[str, list[str]]:
    """The unit with placeholders around what cudafe++ needs of the host code; and that code."""
    places = regions.Places(unit)
    edits, host_code = [], []
    for number, run in enumerate(_runs(host)):
        start, end = run[0].start, run[-1].end
        host_code.append(places.marker(start) + for_gcc(unit, code, start, end) + "\n")
        shown = (_as_needed(unit, code, found, needed) for found in run)
        first = f"\nvoid __host_code_{number}();{places.marker(start)}"
        last = f"\nvoid __host_code_end_{number}();{places.marker(end)}"
        edits.append((start, end, "".join([first, *shown, last])))
    return replaced(unit, edits), host_code


def _runs(declarations: list[Declaration]) -> list[list[Declaration]]:
    """Group declarations that follow each other with nothing in between."""
    runs = [[found] for found in declarations[:1]]
    for before, found in pairwise(declarations):
        if before.end != found.start:
            runs.append([])
        runs[-1].append(found)
    return runs


def _as_needed(
    unit: str, code: str, found: Declaration, needed: dict[Declaration, list[Declaration]]
) -> str:
    """What cudafe++ gets of a host declaration: nothing, or its text less the unneeded bodies."""
    if found not in needed:
        return ""
    cuts = [(f.body_start - found.start, f.end - found.start, EMPTY_BODY) for f in needed[found]]
    text = unit[found.start : found.end]
    return replaced(
        text, ((start, end, new + lines_of(text[start:end])) for start, end, new in cuts)
    )
