"""Keep a CUDA source's host code away from cudafe++, which takes longer over it than g++ does.

cudafe++ rewrites kernels, device functions and device variables for the host compiler. It gets
those, and what they name. All other declarations go into its output as they were written.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise

from ..folders import Folders
from ..tree_shake import parser, regions
from ..tree_shake.declaration import Declaration
from ..tree_shake.editing import lines_of, replaced
from ..tree_shake.regions import Owner, UnreadableError
from ..tree_shake.symbol_table import SymbolTable
from . import cuda_declarations, refusals
from .host_text import for_gcc, forbid_device_calls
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
    sees_its_lines: bool  # whether moving the user's lines could change the program

    def join(self, from_cudafe: str) -> str:
        """Put the host code into cudafe++'s output."""
        text = forbid_device_calls(from_cudafe)
        numbers = [int(number) for number in _PLACEHOLDER.findall(text)]
        if numbers != list(range(len(self.host_code))):
            raise UnreadableError("cudafe++ moved a placeholder")
        return _PLACEHOLDER.sub(lambda found: self.host_code[int(found[1])], text)


def split(unit: str, folders: Folders, *, has_extended_lambdas: bool) -> Split:
    """Split a host pass's unit. Raises `UnreadableError` if cudafe++ must see all of it."""
    code, parts = regions.mask(unit), regions.split(unit, folders)
    refusals.check_unit(unit, code, parts, has_extended_lambdas=has_extended_lambdas)
    table = SymbolTable(code, parser.outline(code, parts, (Owner.TORCH, Owner.USER)))
    cuda = cuda_declarations.find(table)
    host = [found for found in table.declarations if found not in cuda]
    refusals.check_device_variables(code, cuda, host, parts)
    needed = needed_by(cuda, table)
    places = regions.Places(unit)
    edits, host_code = [], []
    for number, run in enumerate(_runs(host)):
        start, end = run[0].start, run[-1].end
        host_code.append(places.marker(start) + for_gcc(unit, code, start, end) + "\n")
        shown = (_as_needed(unit, code, found, needed) for found in run)
        first = f"\nvoid __host_code_{number}();{places.marker(start)}"
        last = f"\nvoid __host_code_end_{number}();{places.marker(end)}"
        edits.append((start, end, "".join([first, *shown, last])))
    return Split(replaced(unit, edits), host_code, refusals.sees_its_lines(unit, code, parts))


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
    cuts = [
        (f.body_start - found.start, f.end - found.start, cuda_declarations.EMPTY_BODY)
        for f in needed[found]
    ]
    text = unit[found.start : found.end]
    return replaced(
        text, ((start, end, new + lines_of(text[start:end])) for start, end, new in cuts)
    )
