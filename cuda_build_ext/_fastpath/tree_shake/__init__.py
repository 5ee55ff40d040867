"""Remove from preprocessed text the declarations of torch that it cannot depend on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from . import parser, reachability, regions
from .declaration import Declaration, Kind
from .host_bodies import EMPTY_BODY, HostBodies
from .regions import Owner, UnreadableError
from .symbol_table import SymbolTable

__all__ = ["Shortened", "UnreadableError", "shorten"]

# Line markers and pragmas that set a state stay. Other pragmas belong to what follows them.
_LASTING = re.compile(
    r"# \d|#pragma\s+(?!unroll|omp|nv_exec_check|hd_warning|GCC\s+(?:unroll|ivdep)|clang\s+loop)"
)
_USES_COLUMNS = re.compile(r"\b(?:source_location|__builtin_COLUMN)\b")


@dataclass(frozen=True)
class TreeShakeResult:
    text: str
    removed_names: frozenset[str] = frozenset()
    # Those of them that could be the cause of a compiler's error about that name.
    missing_names: frozenset[str] = frozenset()
    global_names: frozenset[str] = frozenset()  # those removed from the global namespace


def tree_shake(
    text: str, torch_include: str, library_includes: Sequence[str], *, for_device: bool = False
) -> TreeShakeResult:
    """`text` is a preprocessor's output, decoded as Latin-1. Every line keeps its number."""
    code = regions.mask(text)
    runs = regions.runs(text, code, torch_include, library_includes)
    outline = parser.outline(code, runs)
    if not outline.declarations:
        return TreeShakeResult(text)

    def code_of(owner: Owner) -> str:
        return " ".join(code[run.start : run.end] for run in runs if run.owner is owner)

    user_code = code_of(Owner.USER)
    if _USES_COLUMNS.search(user_code):
        raise UnreadableError("it asks for column numbers, which preprocessing changes")
    host_bodies = HostBodies(text, code) if for_device else None
    index = SymbolTable(code, outline)
    removed, emptied = reachability.unneeded(
        code, index, user_code, code_of(Owner.LIBRARY), host_bodies
    )
    kept = set(outline.declarations).difference(removed)
    # A name is missing if none of its declarations is left, or an overload or a class's body isn't.
    partial = (
        each
        for each in removed
        if each.kind is Kind.FUNCTION or (each.kind is Kind.TYPE and each.is_definition)
    )
    missing = (_names(removed) - _names(kept)) | _names(partial)
    cuts = [(each.start, each.end, "") for each in removed]
    cuts += [(each.body_start, each.end, EMPTY_BODY) for each in emptied]
    in_no_namespace = _names(each for each in removed if each.scope == ("",))
    return TreeShakeResult(_without(text, cuts), _names(removed), missing, in_no_namespace)


def _names(declarations: Iterable[Declaration]) -> frozenset[str]:
    return frozenset(name for each in declarations for name in each.names)


def _without(text: str, cuts: Iterable[tuple[int, int, str]]) -> str:
    parts = []
    position = 0
    for start, end, replacement in sorted(cuts):
        parts.append(text[position:start] + replacement)
        piece = text[start:end]
        if "\n#" in piece:
            lines = piece.split("\n")[1:]
            parts.extend("\n" + line if _LASTING.match(line) else "\n" for line in lines)
        else:
            parts.append("\n" * piece.count("\n"))
        position = end
    parts.append(text[position:])
    return "".join(parts)
