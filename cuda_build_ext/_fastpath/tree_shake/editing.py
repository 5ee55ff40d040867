"""Change a preprocessed translation unit so that every line keeps its number."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Line markers and pragmas that set a state stay. Other pragmas belong to what follows them.
_LASTING = re.compile(
    r"# \d|#pragma\s+(?!unroll|omp|nv_exec_check|hd_warning|GCC\s+(?:unroll|ivdep)|clang\s+loop)"
)


def lines_of(piece: str) -> str:
    """As many line breaks as the piece has, with its lasting directives."""
    if "\n#" not in piece:
        return "\n" * piece.count("\n")
    return "".join("\n" + line if _LASTING.match(line) else "\n" for line in piece.split("\n")[1:])


def replaced(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """The text with each range replaced. The ranges are in order, and don't overlap."""
    parts: list[str] = []
    position = 0
    for start, end, replacement in replacements:
        parts += text[position:start], replacement
        position = end
    return "".join([*parts, text[position:]])
