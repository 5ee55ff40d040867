"""Read what compilers and linkers print: find the errors, and drop repeated warnings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_ERROR = re.compile(
    r"(?:^|[:;] )(?:fatal |catastrophic |internal compiler )?(?:error|Error|fatal)\b *(?:#\S+)?:"
    r"|^\w+ (?:error|fatal) *:|cannot find -l|undefined reference|multiple definition"
    r"|undefined hidden symbol|isn't defined"
)
_LOCATED = re.compile(r"(?P<file>.+?)[(:](?P<line>\d+)(?:\)|:\d+)?: [\w ]*error[^:]*: (?P<says>.*)")
_MISSING_HEADER = re.compile(
    r"^(.+?):\d+(?::\d+)?: fatal error: '?(.+?)(?:: No such file|' file not found)", re.MULTILINE
)
# A line that belongs to the error above it: the quoted source, a caret, or a note.
_CONTINUATION = re.compile(r"\s|.*: note: ")
# A line above an error that tells how the compiler got there.
_ORIGIN = re.compile(r"required from here|^In file included from |^ +from .*:$")
# A compiler's own line after a failed link. ld gives its reason above, without the word "error".
_LINK_FAILED = re.compile(r"error: (?:ld returned|ld terminated|linker command failed)")
_MAX_LINES = 10  # that are shown of one error
_MAX_WIDTH = 400  # of a line that is shown
_MAX_CONTEXT = 50  # lines around an error that are searched for what belongs to it
_MAX_ERRORS = 100


class MissingHeader(NamedTuple):
    """A header that a compiler couldn't find."""

    name: str  # as the `#include` spells it
    includer: str
    is_quoted: bool  # by `#include "…"`, as a project's own headers usually are


def first_error(output: str) -> list[str]:
    """Return the lines of the first error, or the last lines of an output that has no error."""
    lines = plain_lines(output)
    start = next((index for index, line in enumerate(lines) if is_error(line)), None)
    if start is None:
        shown = [line for line in lines if line.strip()][-_MAX_LINES:]
    elif _LINK_FAILED.search(lines[start]):
        reasons = [line for line in lines[:start] if ": warning: " not in line]
        shown = (reasons or lines[:start] or [lines[start]])[:_MAX_LINES]
    else:
        shown = _error_with_origin(lines, start)
    return [_shortened(line) for line in shown]


def _error_with_origin(lines: list[str], start: int) -> list[str]:
    """Return the error at `start`. If it lies in a header, add the user's line that led there."""
    block = [lines[start]]
    for line in lines[start + 1 :]:
        if not _CONTINUATION.match(line) or is_error(line):
            break
        block.append(line)
    origins = [line for line in block if "note: in expansion of macro" in line]
    if origins:
        block = block[: block.index(origins[0])]
    else:
        above = lines[max(0, start - _MAX_CONTEXT) : start]
        origins = [line for line in above if _ORIGIN.search(line)]
    shown = block[:_MAX_LINES]
    if origins:
        shown.append(origins[-1].strip())  # the last one is the outermost
    return shown


def all_errors(output: str) -> list[str]:
    """Return the text of each error, with the lines that belong to it."""
    lines = plain_lines(output)
    starts = [index for index, line in enumerate(lines) if is_error(line)]
    errors = []
    for start in starts[:_MAX_ERRORS]:
        from_here = "\n".join(lines[start : start + _MAX_CONTEXT])
        errors.append("\n".join(first_error(from_here)))
    return errors


def located_error(output: str) -> re.Match[str] | None:
    """Match the first error, if it has a location. The groups are `file`, `line` and `says`."""
    lines = first_error(output)
    return _LOCATED.match(lines[0]) if lines else None


def missing_header(output: str) -> MissingHeader | None:
    """Return the header that the first error says is missing, if it says so."""
    error = "\n".join(first_error(output))
    found = _MISSING_HEADER.search(error)
    if found is None:
        return None
    includer, name = found.groups()
    return MissingHeader(name, includer, is_quoted=f'"{name}"' in error)


def has_error(output: str) -> bool:
    """Return whether any line of the output is an error."""
    return any(map(is_error, plain_lines(output)))


def distinct(outputs: Iterable[str], seen: set[str]) -> str:
    """Join the diagnostics that aren't in `seen`, and add them to it.

    Each of nvcc's passes prints the same warnings, and so does each source that shares a header.
    """
    paragraphs = []
    for output in outputs:
        for paragraph in re.split(r"(?<=\n)\n", output):
            if paragraph.strip() and paragraph not in seen:
                seen.add(paragraph)
                paragraphs.append(paragraph)
    return "\n".join(paragraphs)


def plain_lines(output: str) -> list[str]:
    """Return the output's lines, without colours."""
    return _COLOUR.sub("", output).splitlines()


def is_error(line: str) -> bool:
    """Return whether this line starts an error."""
    is_quoted_source = line.startswith((" ", "\t"))
    before_any_warning = re.split(r": (?:warning|note|remark)\b", line[:_MAX_WIDTH])[0]
    return not is_quoted_source and _ERROR.search(before_any_warning) is not None


def _shortened(line: str) -> str:
    return line.rstrip() if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}..."
