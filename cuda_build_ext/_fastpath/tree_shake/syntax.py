"""Bracket matching on masked C++ text."""

from __future__ import annotations

import re

# Deeper nesting than this makes a file unreadable, and it is then compiled whole.
MAX_DEPTH = 40
MAX_HEAD = 30_000  # likewise; the time to read a declaration's head can grow with its square


def _nested(opening: str, closing: str) -> str:
    plain = f"[^{opening}{closing}]*"
    pattern = rf"\{opening}{plain}\{closing}"
    for _ in range(MAX_DEPTH - 1):
        pattern = rf"\{opening}{plain}(?:{pattern}{plain})*\{closing}"
    return pattern


PARENS = _nested("(", ")")
BRACES = _nested("{", "}")
NAME = r"[A-Za-z_]\w*"
CHAIN = rf"{NAME}(?:\s*::\s*(?:template\s+)?{NAME})*"

PARENTHESISED = re.compile(PARENS)
BRACED = re.compile(BRACES)
_ATTRIBUTE = re.compile(rf"(?:__attribute__|alignas|__declspec)\s*{PARENS}|\[\[[^\]]*\]\]")
_ANGLED = re.compile(r"<[^<>]*>")


def without_attributes(text: str) -> str:
    return _ATTRIBUTE.sub(" ", text)


def flatten(text: str) -> str:
    """Overwrite brackets at the same offsets: `(…)` by `(~~~)`, and `<…>` by `@@@@@`."""
    text = PARENTHESISED.sub(lambda found: "(" + "~" * (len(found[0]) - 2) + ")", text)
    text = text.replace("->", "-%").replace(" >= ", " %% ").replace(" <= ", " %% ")
    changed = "<" in text
    while changed:
        text, count = _ANGLED.subn(lambda found: "@" * len(found[0]), text)
        changed = count > 0
    return text


def components(chain: str) -> list[str]:
    """`a :: template b` gives `["a", "b"]`."""
    return [part.split()[-1] for part in chain.split("::")]
