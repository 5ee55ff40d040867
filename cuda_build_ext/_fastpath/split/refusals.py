"""The host code that cudafe++ would change or warn of, so that it must see all of the unit."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..tree_shake import regions
from ..tree_shake.declaration import Declaration
from ..tree_shake.regions import Owner, Region, UnreadableError
from ..tree_shake.syntax import NAME, PARENS, PARENTHESISED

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
_VARIABLE = re.compile(rf"\b({NAME})\s*(?:\[[^]]*\]\s*)*[=,;{{]")
_SYMBOL_CALL = re.compile(rf"\bcuda\w*Symbol\w*\s*{PARENS}")
_RAW_STRING = re.compile(r'R(?=("([^\s()\\]{0,16})\(.*?\)\2"))', re.DOTALL)
_ASSERTION = re.compile(rf"__assert_fail\s*{PARENS}")
_OWN_LINE = re.compile(r"__builtin_LINE|current(?<!\wcurrent)\s*\(\s*\)")
_ANY_LINE = re.compile(r"__builtin_LINE|::\s*current\s*\(\s*\)")
# The parameters of `SourceLocation::current`, whose defaults count only where it is called.
_CURRENT = re.compile(rf"current\s*\((?!\s*\))(?:[^()]|{PARENS})*\)")


def check_text(text: str, *, allows_lambdas: bool) -> None:
    """Raise `UnreadableError` if the text has what only cudafe++ can translate."""
    if allows_lambdas and _EXTENDED_LAMBDA.search(text):
        raise UnreadableError("it has an extended lambda")
    if pragma := _OTHER_PRAGMA.search(text):
        raise UnreadableError(f"it has #pragma {pragma[1]}")
    if "((managed))" in text:
        raise UnreadableError("it has a managed variable")
    if any(re.search(r"\n\s*#", literal) for literal in _raw_strings(text)):
        raise UnreadableError("a raw string holds what looks like a directive")


def check_line_numbers(own: str) -> None:
    """cudafe++ joins the lines of a statement, and so gives `__builtin_LINE()` another value."""
    if _OWN_LINE.search(_ASSERTION.sub("", regions.mask(own))):
        raise UnreadableError("it asks for a line number")


def check_headers(unit: str, code: str, parts: list[Region], *, allows_lambdas: bool) -> None:
    """The same checks for what is left of torch's headers, and for the libraries'."""
    torchs = "".join(unit[r.start : r.end] for r in parts if r.owner is Owner.TORCH)
    check_text(torchs, allows_lambdas=allows_lambdas)
    if allows_lambdas and _EXTENDED_LAMBDA.search(code):
        raise UnreadableError("a library's header has an extended lambda")
    if any(regions.owner_by_contents(region, code) is not region.owner for region in parts):
        raise UnreadableError("a header among a library's is built on torch")


def check_device_variables(
    code: str, cuda: Iterable[Declaration], users_host_code: Iterable[Declaration]
) -> None:
    """Raise if host code may read a device variable, which only cudafe++ warns of."""
    names = {
        name
        for found in cuda
        if not (found.body_start or found.is_class)
        and _DEVICE_VARIABLE.search(code, found.start, found.end)
        for name in _VARIABLE.findall(PARENTHESISED.sub("()", code[found.start : found.end]))
    }
    for found in users_host_code if names else ():
        words = re.findall(r"\w+", _SYMBOL_CALL.sub("", code[found.start : found.end]))
        if shared := names.intersection(words):
            raise UnreadableError(f"host code names the device variable {min(shared)}")


def sees_its_lines(unit: str, code: str, own: str) -> bool:
    """Whether line numbers or blank lines can reach the program, other than through `__LINE__`."""
    return (
        "__builtin_LINE" in own
        or _ANY_LINE.search(_ASSERTION.sub("", _CURRENT.sub("", code))) is not None
        or any("\n" in literal for literal in _raw_strings(unit))
    )


def _raw_strings(unit: str) -> list[str]:
    return [found[1] for found in _RAW_STRING.finditer(unit)]
