"""Turn what compilers and linkers print into `Diagnostic` records, for a program to read."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from .._errors import Diagnostic
from .._process import read_text
from .diagnostics import is_error, plain_lines

MAX_DIAGNOSTICS = 200  # errors come before warnings when there are more

# Takes a file's name and the number of a line. Returns that line, or "" if it can't be read.
LineReader = Callable[[str, int], str]

_SEVERITY = (
    r"(?:fatal |catastrophic |internal compiler |internal )?"
    r"(?P<severity>[Ee]rror|fatal|[Ww]arning|note|remark)(?: #\S+?)? *: *(?P<message>.*)"
)
# GCC, Clang and the assembler write `a.cu:3:7:` or `a.cu:3:`, and nvcc writes `a.cu(3):`.
_PLACE = r"(?P<file>\S.*?)[(:](?P<line>\d+)(?:\)|:(?P<column>\d+))?"
_LOCATED = re.compile(rf"{_PLACE}: {_SEVERITY}")
# ptxas names a line of PTX, which the user has never seen.
_FROM_A_TOOL = re.compile(rf"\S+?:? (?:.*, line \d+; )?{_SEVERITY}")
# How GCC and nvcc say which line of the user's led to an error in a template.
_REQUIRED_FROM = re.compile(rf"{_PLACE}: +(?P<message>required from here)")
_INSTANTIATED = re.compile(
    r" +(?:detected during )?(?P<message>instantiation of .*) at line (?P<line>\d+)"
    r"(?: of (?P<file>.*))?"
)
_CARET = re.compile(r"  ( *)\^")
_SUMMARY = re.compile(r"ld returned|linker command failed|Ptx assembly aborted")
_MAX_WIDTH = 4000  # of a line that is read; a template's name can fill megabytes


def parse(output: str, read_line: LineReader) -> tuple[Diagnostic, ...]:
    """Return each distinct error, warning and note in the output, in order."""
    found = list(dict.fromkeys(_diagnostics(plain_lines(output), read_line)))
    if len(found) > MAX_DIAGNOSTICS:
        found.sort(key=lambda diagnostic: diagnostic.severity != "error")
    return tuple(found[:MAX_DIAGNOSTICS])


def lines_in(root: str) -> LineReader:
    """Return a reader for the files of a compile that ran in this directory."""

    @functools.cache
    def lines_of(file: str) -> list[str]:
        path = os.path.join(root, file)  # after a `#line`, it may be any name at all
        return read_text(Path(path)).split("\n") if os.path.isfile(path) else []

    return lambda file, number: "".join(lines_of(file)[number - 1 : number])


def _diagnostics(lines: Sequence[str], read_line: LineReader) -> Iterator[Diagnostic]:
    file = None  # of the last diagnostic
    for index, whole in enumerate(lines):
        text = whole[:_MAX_WIDTH]
        if found := _LOCATED.match(text) or _REQUIRED_FROM.match(text):
            file, line = found["file"], int(found["line"])
            if found["column"]:
                column: int | None = int(found["column"])
            else:
                column = _column_of_caret(lines[index + 1 : index + 20], read_line(file, line))
            severity = _severity(found.groupdict().get("severity", "note"))
            yield Diagnostic(file, line, column, severity, found["message"])
        elif found := _INSTANTIATED.match(text):
            yield Diagnostic(
                found["file"] or file, int(found["line"]), None, "note", found["message"]
            )
        elif _SUMMARY.search(text):
            continue
        elif found := _FROM_A_TOOL.match(text):
            yield Diagnostic(None, None, None, _severity(found["severity"]), found["message"])
        elif is_error(text):  # a linker's, which has no severity
            yield Diagnostic(None, None, None, "error", text.strip())


def _severity(word: str) -> str:
    return {"fatal": "error", "remark": "note"}.get(word, word.lower())


def _column_of_caret(following: Sequence[str], source_line: str) -> int | None:
    """Return the column in the source at which nvcc's caret points, if that can be told.

    nvcc quotes the line after preprocessing, with other white space and with its macros expanded.
    So the place is found by the text before the caret, or else by the text after it.
    """
    for quoted, below in pairwise(following):
        if not quoted.startswith(" "):
            break
        caret = _CARET.fullmatch(below)
        if caret:
            at = caret.end(1)
            before, after = (_any_spacing(quoted[:at]), _any_spacing(quoted[at:]))
            found = re.match(rf"\s*{before}\s*(?=\S)", source_line)
            found = found or re.search(rf"(?={after}\s*(?://.*)?$)(?=\S)", source_line)
            return found.end() + 1 if found else None
    return None


def _any_spacing(text: str) -> str:
    """Return a pattern for this text with any white space, or none, between its characters."""
    return r"\s*".join(map(re.escape, "".join(text[:_MAX_WIDTH].split())))
