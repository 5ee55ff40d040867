"""The host code that cudafe++ would change or warn of, so that it must see all of the unit."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..tree_shake import regions
from ..tree_shake.declaration import Declaration
from ..tree_shake.regions import Owner, Region, UnreadableError
from ..tree_shake.syntax import PARENS

# Others, such as `pack`, set a state that cudafe++ keeps track of and writes out anew.
_OTHER_PRAGMA = re.compile(
    r"\n[ \t]*#pragma\s+(?!unroll|omp|message|once|region|endregion|nv_diag|diag_|nv_exec_check"
    r"|hd_warning|clang|GCC\s+(?:diagnostic|unroll|ivdep|system_header))(\w+)"
)
_EXTENDED_LAMBDA = re.compile(
    rf"\](?<!\]\])\s*(?:<[^;{{}}]*>\s*)?(?:{PARENS}\s*)?(?:mutable\s*)?"
    r"__attribute__\(\((?:host|device)\)\)"
)
_DEVICE_VARIABLE = re.compile(r"\(\((?:device|constant|shared)\)\)")
_SYMBOL_CALL = re.compile(rf"\bcuda\w*Symbol\w*\s*{PARENS}")
_RAW_STRING = re.compile(r'R(?=("([^\s()\\]{0,16})\(.*?\)\2"))', re.DOTALL)
_ASSERTION = re.compile(rf"\b__assert_fail\s*{PARENS}")
_OWN_LINE = re.compile(r"__builtin_LINE|\bcurrent\s*\(\s*\)")
_CALLERS_LINE = re.compile(r"=\s*(?:__builtin_LINE|[\w:]*::\s*current\s*\(\s*\))")
_CURRENT = re.compile(rf"current\s*\((?!\s*\))(?:[^()]|{PARENS})*\)")


def check_unit(unit: str, code: str, parts: list[Region], *, has_extended_lambdas: bool) -> None:
    """Raise `UnreadableError` for what only cudafe++ can translate."""
    if has_extended_lambdas and _EXTENDED_LAMBDA.search(code):
        raise UnreadableError("it has an extended lambda")
    if any(re.search(r"\n\s*#", literal) for literal in _raw_strings(unit)):
        raise UnreadableError("a raw string holds what looks like a directive")
    for region in parts:
        if regions.owner_by_contents(region, code) is not region.owner:
            raise UnreadableError("a header among a library's is built on torch")
        if region.owner is not Owner.LIBRARY:
            if pragma := _OTHER_PRAGMA.search(unit, region.start, region.end):
                raise UnreadableError(f"it has #pragma {pragma[1]}")
            if "((managed))" in code[region.start : region.end]:
                raise UnreadableError("it has a managed variable")
    # cudafe++ joins the lines of a statement, and so gives such a call another number.
    if _OWN_LINE.search(_ASSERTION.sub("", _users(code, parts))):
        raise UnreadableError("it asks for a line number")


def check_device_variables(
    code: str, cuda: Iterable[Declaration], host: Iterable[Declaration], parts: list[Region]
) -> None:
    """Raise if host code may read a device variable, which only cudafe++ warns of."""
    names = {
        name
        for found in cuda
        if not (found.subject or found.is_class)
        and _DEVICE_VARIABLE.search(code, found.start, found.end)
        for name in re.findall(r"(\w+)\s*(?:\[[^]]*\]\s*)*[=,;{]", code[found.start : found.end])
        if not name[0].isdigit()
    }
    own = [region for region in parts if region.owner is Owner.USER] if names else []
    for found in host:
        if any(region.start <= found.start < region.end for region in own):
            words = re.findall(r"\w+", _SYMBOL_CALL.sub("", code[found.start : found.end]))
            if shared := names.intersection(words):
                raise UnreadableError(f"host code names the device variable {min(shared)}")


def sees_its_lines(unit: str, code: str, parts: list[Region]) -> bool:
    """Whether line numbers or blank lines can reach the program, other than through `__LINE__`."""
    return (
        "__builtin_LINE" in _users(code, parts)
        or _CALLERS_LINE.search(_CURRENT.sub("", code)) is not None
        or any("\n" in literal for literal in _raw_strings(unit))
    )


def _raw_strings(unit: str) -> list[str]:
    return [found[1] for found in _RAW_STRING.finditer(unit)]


def _users(code: str, parts: list[Region]) -> str:
    return " ".join(code[r.start : r.end] for r in parts if r.owner is Owner.USER)
