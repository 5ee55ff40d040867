"""Read a source or header for the names that it searches for, and for what can't be tracked.

The scan doesn't evaluate `#if`, so it finds more names than the compiler looks for, never fewer.
"""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

_NAME = rb'"[^"\n\0]+"|<[^>\n\0]+>'
_INCLUDE = re.compile(rb"#[ \t]*(?:include(?:_next)?|import|embed)\b[ \t]*(%b|)" % _NAME)
_PROBE = re.compile(rb"(?:has_include|HAS_INCLUDE|has_embed)\w*\s*\(\s*(%b)" % _NAME)
_LINE_SPLICE = re.compile(rb"\\[ \t]*\r?\n")
# Literals are matched too, as they can hold what looks like the start of a comment.
_COMMENT_OR_LITERAL = re.compile(
    rb"""//[^\n]* | /\*.*?(?:\*/|\Z) | R"([^\s()\\"]{0,16})\(.*?(?:\)\1"|\Z)
       | "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n]){1,4}'""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(?:if|elif|define)\b.*", re.MULTILINE)
# `__has_include`, or a library's macro for it, such as FMT_HAS_INCLUDE.
_PROBER = rb"\b\w*(?:has_include|HAS_INCLUDE|has_embed)(?:_next|_NEXT)?_*\b"
# The uses of one whose header name the scan sees, or which look for no header.
_KNOWN_USE = re.compile(
    rb"""%(prober)b \s*\(\s* (?:%(name)b) \s*\) | \bdefined[\s(]* %(prober)b
       | define\s+ %(prober)b \(\s*([\w.]+)\s*\) [\s(]* %(prober)b \s*\(\s* (?:\1|__VA_ARGS__) \s*\)
       | define\s+ %(prober)b (?:\s+ %(prober)b \s*$)?"""
    % {b"prober": _PROBER, b"name": _NAME},
    re.VERBOSE,
)
# The assembler's directives. In C++, `x.include` and `.include = 1` name members.
_ASSEMBLER_INCLUDE = re.compile(
    rb"\.incbin\b|\.include\b(?:(?<![\w)\]]\.include)|(?<=\\[nt]\.include))(?![ \t]*[=(.,;)\[{])",
    re.IGNORECASE,
)
_ANY_DIRECTIVE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*(\w+).*\n", re.MULTILINE)
_RENUMBERS_LINES = re.compile(rb"#[ \t]*(?:line\b|\d)|\r(?!\n)")
_CLOCK = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__\b")


class Scan(NamedTuple):
    """What one file says. Header names keep their quotes or angle brackets."""

    includes: frozenset[str]
    probes: frozenset[str]  # the names in `__has_include`
    has_computed_include: bool  # as in `#include MACRO`
    untracked: tuple[str, ...] = ()  # what it uses that no manifest can follow
    macro_probes: frozenset[str] = frozenset()  # the quoted `probes` that are in a `#define`


@functools.lru_cache(maxsize=50_000)
def scan_file(path: str, digest: str, is_trusted: bool) -> Scan:
    """Scan a file. `digest` makes an edited file miss the memo.

    A trusted header is known to spell its includes plainly, which saves most of the time.
    """
    code = Path(path).read_bytes()
    return _scan_names(code) if is_trusted else scan_code(code)


def scan_code(code: bytes) -> Scan:
    """Scan code that may spell anything in any way."""
    spliced = _LINE_SPLICE.sub(b"", code.removeprefix(b"\xef\xbb\xbf")).replace(b"%:", b"#")
    code = _COMMENT_OR_LITERAL.sub(lambda m: b" " if m[0][:1] == b"/" else m[0], spliced)
    joined = re.sub(rb'(?<!\\)"\s*"', b"", code)  # as C++ joins adjacent string literals
    found = [*_ASSEMBLER_INCLUDE.findall(joined), *_CLOCK.findall(code)]
    lines = [line for line in _DIRECTIVE.findall(code) if b"has_" in line.lower()]
    if any(re.search(_PROBER, _KNOWN_USE.sub(b"", line)) for line in lines):
        found.append(b"__has_include through a macro")
    scan = _scan_names(code)
    # In `#include <a//b.h>` the slashes start no comment.
    includes = scan.includes | _scan_names(spliced).includes
    defined = _scan_names(b"\n".join(line for line in lines if re.match(rb"[\s#]*define", line)))
    return scan._replace(
        includes=includes,
        untracked=tuple(map(os.fsdecode, found)),
        macro_probes=frozenset(name for name in defined.probes if name.startswith('"')),
    )


def include_prefix(code: bytes) -> bytes:
    """The code through its last `#include`, and any `#endif` after that. Empty if it is unusual."""
    spliced = _LINE_SPLICE.sub(lambda found: b" " * len(found[0]), code)
    # Blanks keep the offsets, and a comment's line breaks don't end a directive.
    masked = _COMMENT_OR_LITERAL.sub(lambda found: b" " * len(found[0]), spliced)
    depth, end, is_open = 0, 0, False
    for found in _ANY_DIRECTIVE.finditer(masked):
        depth += found[1].startswith(b"if") - (found[1] == b"endif")
        is_open = is_open or found[1] == b"include"
        if is_open and depth == 0:
            end, is_open = found.end(), False
    is_unusual = is_open or _RENUMBERS_LINES.search(masked, 0, end)
    return b"" if is_unusual else code[:end]


def _scan_names(code: bytes) -> Scan:
    includes = frozenset(map(os.fsdecode, _INCLUDE.findall(code)))
    probes = _PROBE.findall(code) if b"has_" in code or b"HAS_INCLUDE" in code else []
    return Scan(includes - {""}, frozenset(map(os.fsdecode, probes)), "" in includes)
