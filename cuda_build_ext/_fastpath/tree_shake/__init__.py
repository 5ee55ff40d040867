"""Remove from a preprocessed translation unit the declarations of torch that it can't reach."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..folders import Folders
from . import parser, regions
from .declaration import Declaration
from .editing import lines_of, replaced
from .host_bodies import EMPTY_BODY, HostBodies
from .reachability import Roots, Search
from .regions import Owner, Region, UnreadableError
from .symbol_table import SymbolTable

__all__ = ["TreeShakeResult", "UnreadableError", "tree_shake"]

_PRAGMA_WITH_NAMES = re.compile(r"\n#pragma\s+(?!GCC diagnostic|nv_diag)[^\n]*")
# GCC spells a template's arguments as they were first written, which may be in removed code.
_REFUSED = {
    r"\b(?:source_location|__builtin_COLUMN)\b": "it asks for column numbers, which can change",
    r"\b(?:get_type_index|get_fully_qualified_type_name|TypeIdentifier|Blob|__builtin_FUNCTION"
    r"|TypeMeta\s*::\s*(?:Id|TypeName|addTypeMetaData))\b": (
        "it uses the spelling of a type, which can change"
    ),
}
_WARNING_AS_ERROR = re.compile(r"\n#pragma\s+(?:GCC\s+diagnostic\s+|(?:nv_)?diag_)error")
_MESSAGE = re.compile(r"assert|printf|<<|[Ee]rror|[Ll]og|[Cc]heck|\bthrow\b|\(void\)")


@dataclass(frozen=True)
class TreeShakeResult:
    unit: str
    removed: tuple[Declaration, ...] = ()

    @property
    def removed_names(self) -> set[str]:
        return {name for declaration in self.removed for name in declaration.names}

    @property
    def removed_definitions(self) -> set[str]:
        """Each function that lost a body, as `HOME::NAME` with its innermost class or namespace."""
        return {
            f"{(*found.scope, *found.qualifiers)[-1]}::{found.names[0]}"
            for found in self.removed
            if found.body_start and found.names and not found.parent
        }


def tree_shake(unit: str, folders: Folders, *, for_device: bool = False) -> TreeShakeResult:
    """Tree-shake a preprocessor's output, decoded as Latin-1. Every line keeps its number.

    Raises `UnreadableError` where a difference in the program can't be ruled out.
    """
    code = regions.mask(unit)
    parts = regions.split(unit, folders)
    outline = parser.outline(code, parts)
    if not outline.declarations:
        return TreeShakeResult(unit)
    table = SymbolTable(code, outline)
    # A pragma such as OpenMP's can name things too, but would only confuse the parser.
    named = replaced(code, ((*p.span(), p[0]) for p in _PRAGMA_WITH_NAMES.finditer(unit)))
    roots = _roots(named, parts)
    for offset, user_code in roots.user:
        _refuse_if_it_could_tell(user_code)
        if _WARNING_AS_ERROR.search(unit, offset, offset + len(user_code)):
            raise UnreadableError("a pragma makes errors of warnings, which can change")
    search = Search(named, table, HostBodies(unit, code) if for_device else None)
    search.run(roots)
    removed = tuple(found for found in search.candidates if found not in search.kept)
    cuts = [(found.start, found.end, "") for found in removed]
    cuts += [(function.body_start, function.end, EMPTY_BODY) for function in search.emptied]
    blanked = ((start, end, left + lines_of(unit[start:end])) for start, end, left in sorted(cuts))
    return TreeShakeResult(replaced(unit, blanked), removed)


def _roots(code: str, parts: Iterable[Region]) -> Roots:
    user, libraries = [], []
    for region in parts:
        owner = regions.owner_by_contents(region, code)
        if owner is Owner.USER:
            user.append((region.start, code[region.start : region.end]))
        elif owner is Owner.LIBRARY:
            libraries.append(code[region.start : region.end])
    return Roots(user, " ".join(libraries))


def _refuse_if_it_could_tell(user_code: str) -> None:
    """Raise if the user's code can compute something from what tree shaking changes."""
    for pattern, why in _REFUSED.items():
        if re.search(pattern, user_code):
            raise UnreadableError(why)
    for use in re.finditer(r"__PRETTY_FUNCTION__", user_code):
        statement = re.split(r"[;{}]", user_code[max(0, use.start() - 2000) : use.start()])[-1]
        if not _MESSAGE.search(statement):
            raise UnreadableError("it uses __PRETTY_FUNCTION__ other than in a message")
