"""Find the declarations that cudafe++ must rewrite, and the bodies that no host compiler sees."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..folders import Folders
from ..tree_shake import regions
from ..tree_shake.declaration import Declaration
from ..tree_shake.editing import lines_of, replaced
from ..tree_shake.regions import Owner
from ..tree_shake.symbol_table import SymbolTable
from ..tree_shake.syntax import BRACED, NAME, PARENS, without_attributes
from .device_calls import EMPTY_BODY

_HOST, _DEVICE = (rf"__attribute__\(\({space}\)\)" for space in ("host", "device"))
# Code that runs on both sides is left as it is for the host, so it is host code here.
HOST_SPACES = re.compile(rf"{_DEVICE}\s*{_HOST}|{_HOST}(?:\s*{_DEVICE})?")
_DEVICE_SPACE = re.compile(
    r"__attribute__\s*\(\(\s*(?:device|global|shared|constant|managed|tile|cudart_)\w*\s*\)\)"
)
_HEAD_TO_BODY = re.compile(rf"[^;{{}}()]*(?:{PARENS}[^;{{}}()]*)*\{{")
_ENDS_AS_FUNCTION = re.compile(r"\)\s*(?:(?:const|noexcept)\s*)*\{$")
# The host may run such a body or need its type. A `]` starts a lambda, and a `:` initialisers.
_MATTERS_TO_HOST = re.compile(r"\(\(host\)\)|\b(?:constexpr|consteval|auto)\b|\)\s*:|\]\s*[(_]")


def find(table: SymbolTable) -> set[Declaration]:
    """The declarations that are, or hold, something that exists only on the device."""
    found = set()
    declared_only: set[str] = set()
    for declaration in table.declarations:
        code = table.code[declaration.start : declaration.end]
        if _DEVICE_SPACE.search(code) and _DEVICE_SPACE.search(code := HOST_SPACES.sub("", code)):
            found.add(declaration)
            declared_only.update(_prototypes(code))
        elif declaration.body_start and not declared_only.isdisjoint(
            name.lstrip("~") for name in declaration.names
        ):
            found.add(declaration)  # a definition inherits `__device__` from its prototype
    return found


def _prototypes(code: str) -> Iterator[str]:
    for space in _DEVICE_SPACE.finditer(code):
        if not _HEAD_TO_BODY.match(code, space.end()):
            head = without_attributes(code[space.end() : code.find(";", space.end())])
            yield from re.findall(rf"\boperator\b|{NAME}(?=\s*\()", head)


def without_device_bodies(unit: str, folders: Folders) -> str:
    """Empty the user's kernels and device functions, so that editing one changes no host pass."""
    cuts: list[tuple[int, int, str]] = []
    for region in regions.split(unit, folders):
        text = unit[region.start : region.end]
        if region.owner is Owner.USER and "((" in text:
            cuts += (
                (region.start + start, region.start + end, EMPTY_BODY + lines_of(text[start:end]))
                for start, end in _device_bodies(regions.mask(text))
            )
    return replaced(unit, cuts)


def _device_bodies(code: str) -> Iterator[tuple[int, int]]:
    done = 0
    for space in re.finditer(r"__attribute__\(\((?:global|device)\)\)", code):
        if space.start() < done or not (rest := _HEAD_TO_BODY.match(code, space.end())):
            continue
        start = max(code.rfind(mark, done, space.start()) for mark in ";{}") + 1
        head = code[max(start, done) : rest.end()]
        if _ENDS_AS_FUNCTION.search(without_attributes(head)) and not _MATTERS_TO_HOST.search(head):
            if "=" not in re.sub(PARENS, "", rest[0]).replace("operator=", ""):
                if body := BRACED.match(code, rest.end() - 1):
                    done = body.end()
                    yield body.span()
