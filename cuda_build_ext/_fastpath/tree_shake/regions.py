"""Preprocessed text, cut into runs by whose file each came from."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass


class UnreadableError(Exception):
    """The text holds something that the scanner can't account for."""


class Owner(enum.Enum):
    TORCH = enum.auto()  # may be shortened
    LIBRARY = enum.auto()  # the compiler's, CUDA's and Python's headers
    USER = enum.auto()


@dataclass(frozen=True)
class Run:
    owner: Owner
    start: int
    end: int


_LINE_MARKER = re.compile(r'\n# \d+ "([^"\\\n]*(?:\\.[^"\\\n]*)*)"(?=[ \n])')
# Each branch starts with a fixed character, which lets the engine skip ahead quickly.
_NOT_CODE = re.compile(
    r"""\n\#[^\n]*
      | "(?<=R")(?:(?<!\wR")|(?<=[uUL8]R"))([^\s()\\]{0,16})\((?s:.*?)(?:\)\1"|\Z)
      | "[^"\\\n]*(?:\\.[^"\\\n]*)*"
      | '(?:(?<![0-9a-fA-F]')|(?<=u8'))[^'\\\n]*(?:\\.[^'\\\n]*)*'
    """,
    re.VERBOSE,
)
_NAMES_TORCH = tuple(f"{name}::" for name in ("c10", "torch", "pybind11", "caffe2"))
_NAMES_AT = re.compile(r"at::(?<!\wat::)|namespace\s+(?:at|c10|torch|pybind11)\b")


def mask(text: str) -> str:
    """The same text at the same offsets, with literals and directives blanked."""
    return _NOT_CODE.sub(lambda found: " " * (found.end() - found.start()), "\n" + text)[1:]


def runs(text: str, code: str, torch_root: str, library_roots: Sequence[str]) -> list[Run]:
    """Split at the line markers where the owner changes. `code` is `mask(text)`."""
    torch_prefix = os.path.join(os.path.abspath(torch_root), "")
    library_prefixes = tuple(os.path.join(os.path.abspath(root), "") for root in library_roots)
    owners: dict[str, Owner] = {}

    def owner_of(spelled: str) -> Owner:
        path = os.path.abspath(_unescape(spelled))
        if path.startswith(torch_prefix):
            return Owner.TORCH
        return Owner.LIBRARY if path.startswith(library_prefixes) else Owner.USER

    found: list[Run] = []
    current, start = Owner.USER, 0
    for marker in _LINE_MARKER.finditer(text):
        owner = owners.get(marker[1]) or owners.setdefault(marker[1], owner_of(marker[1]))
        if owner is not current:
            found.append(_run(current, start, marker.start(), code))
            current, start = owner, marker.start()
    found.append(_run(current, start, len(text), code))
    return found


def _run(owner: Owner, start: int, end: int, code: str) -> Run:
    if owner is Owner.LIBRARY:
        piece = code[start:end]
        # A library that is installed system-wide and built on torch counts as the user's.
        if any(name in piece for name in _NAMES_TORCH) or _NAMES_AT.search(piece):
            owner = Owner.USER
    return Run(owner, start, end)


def _unescape(spelled: str) -> str:
    def one(found: re.Match[str]) -> str:
        return chr(int(found[1], 8)) if found[1].isdigit() else found[1]

    return os.fsdecode(re.sub(r"\\([0-3][0-7]{2}|.)", one, spelled).encode("latin-1"))
