"""Read the macros in the output of `g++ -E -dD`, and write directives that restore them."""

from __future__ import annotations

import re
from collections.abc import Iterable

MARK = "__cuda_build_ext_unknown"
_RAW_STRING = r'"(?<=R")(?:(?<!\wR")|(?<=[uUL8]R"))([^\s()\\]{0,16})\((?s:.*?)\)\1"'
_LITERAL = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"|'\\?"'"""
# Literals are matched too, as a raw string can hold what looks like a directive.
_DIRECTIVE = re.compile(
    r'\n#(?:(?P<verb>define|undef) (?P<name>[^\s(]+)[^\n]*| (?P<line>\d+) (?P<file>"[^\n]*")'
    r"(?: [12])?(?P<flags>[ 34]*)(?=\n))|" + _RAW_STRING.replace(r"\1", r"\6") + f"|{_LITERAL}"
)
_DEFINITION = re.compile(r"\n#(?:define|undef) [^\n]*")
_OF_THE_COMMAND = ('"<built-in>"', '"<command-line>"')
# These depend on the main file or on what came before. `pop_macro` reads a stack that we don't see.
_NOT_RESTORED = frozenset({"__COUNTER__", "__BASE_FILE__", "__TIMESTAMP__", "pop_macro"})


def without_definitions(output: str) -> str:
    """The output as it is without `-dD`."""
    if 'R"' not in _DEFINITION.sub("", output).replace('ERROR"', ""):
        return _DEFINITION.sub("\n", output)
    return _DIRECTIVE.sub(lambda found: "\n" if found["verb"] else found[0], output)


def final_state(output: str) -> tuple[str, set[str]]:
    """Directives for the macros at the output's end, and the names whose state isn't known.

    Each stands at its own place, as GCC doesn't warn of what a system header's macro expands to.
    """
    defined: dict[str, str] = {}
    unknown: set[str] = set()
    file, flags, line, position = "", "", 0, 0
    for found in _DIRECTIVE.finditer(output):
        line += output.count("\n", position, found.end())
        position, name = found.end(), found["name"]
        if found["file"]:
            file, flags, line = found["file"], found["flags"], int(found["line"]) - 1
        elif found["verb"] == "define":
            unknown.discard(name)
            directive = f"\n#undef {name}\n# {line} {file}{flags}{found[0]}"
            defined[name] = "" if file in _OF_THE_COMMAND else directive
            if "pop_macro" in found[0]:
                unknown.add(name)
        elif found["verb"] and name in defined:
            # A `#pragma pop_macro` shows only as an `#undef`, whatever it brings back.
            del defined[name]
            if file not in _OF_THE_COMMAND:
                unknown.add(name)
    return "".join(defined.values()), unknown | _NOT_RESTORED


def mark_of(name: str) -> str:
    return f"{MARK}_{name}"


def marking(names: Iterable[str]) -> str:
    """Directives after which any use of these names shows in the output, or fails an `#if`."""
    lines = (f"\n#undef {name}\n#define {name} {mark_of(name)} @" for name in sorted(names))
    return '\n# 1 "<unknown macros>" 3' + "".join(lines)
