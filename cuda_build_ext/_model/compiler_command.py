"""The parts of a command such as `CC="nice -n 5 gcc -m64"`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_DRIVER = re.compile(r"(?:.*-)?(?:g?cc|[gc]\+\+|clang(?:\+\+)?)(?:-[\d.]+)?")


class CompilerCommand(NamedTuple):
    """A compiler, the words before it that start it, and its own flags."""

    wrapper: tuple[str, ...]
    compiler: str
    flags: tuple[str, ...]


def split_command(words: Sequence[str]) -> CompilerCommand:
    """Split a command that isn't empty.

    The compiler is the first word with a compiler's name. If there is none before the flags of an
    unknown program, it is the last word before the first flag.
    """
    named = (at for at, word in enumerate(words) if _is_driver(word, words[at - 1] if at else ""))
    first_flag = next(
        (at for at, word in enumerate(words) if word.startswith(("-", "@"))), len(words)
    )
    at = next(named, max(first_flag - 1, 0))
    return CompilerCommand(tuple(words[:at]), words[at], tuple(words[at + 1 :]))


def _is_driver(word: str, previous: str) -> bool:
    is_value = "=" in word or word.startswith("-") or previous in ("-x", "-B", "-I", "-L")
    return not is_value and _DRIVER.fullmatch(os.path.basename(word)) is not None
