"""Parse the lists of files that a compiler or linker says it read."""

from __future__ import annotations

import re

_PATH = re.compile(r"(?:\\[ #\t]|[^ \t\r\n])+")


def parse_depfile(text: str) -> list[str]:
    """The prerequisites of the first rule, in Make's syntax as GCC, Clang and nvcc write it."""
    rule = re.sub(r"\\\r?\n", " ", text).partition("\n")[0]
    parts = re.split(r":(?:\s|$)", rule, maxsplit=1)
    paths = _PATH.findall(parts[1]) if len(parts) == 2 else []
    return [re.sub(r"\\([ #\t])", r"\1", path).replace("$$", "$") for path in paths]


def parse_link_trace(text: str) -> list[str]:
    """Every path that `ld -t` may mean: `file`, `-lx (file)`, `(file)member`, `file(member)`."""
    found = []
    for line in text.splitlines():
        found += [line, *re.split(r" ?[()]", line)]
    return list(dict.fromkeys(filter(None, found)))
