"""Let a source configure the headers that a repair adds, as if it included them itself.

A compiler reads a forced header before the source, and so before a line such as `#define NDEBUG`.
Where a source has such lines, the forced header is a generated one. It repeats the source's
directives up to that place, includes the repair's headers, and restores the macros. The compiler
evaluates the repeated `#if`s, so nothing here has to.
"""

from __future__ import annotations

import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._plan.commands import CompileCommand
from ..._toolchain.flags import Trait, values_with
from .table import Repair

# The macros that configure the libraries whose headers repairs add.
_CONFIGURES = re.compile(
    r"NDEBUG|_\w+_SOURCE|_(?:FILE_OFFSET|TIME)_BITS|STRIP_ERROR_MESSAGES"
    r"|_*(?:STDC|GLIBCXX|LIBCPP|CUB|THRUST|CCCL|LIBCUDACXX|CUDA_NO|NVTX|TORCH|AT|C10|USE)_\w+"
)
# Their headers are never the project's own, even where it has a copy. Repeating their include
# guards would hide the header that a repair adds.
_LIBRARY_HEADER = re.compile(r"(?:ATen|c10|torch|THC?|cub|thrust|cuda|nv)/")
# A header is read once for each branch that includes it. Branches nest, so that needs a limit.
_MOST_READS = 8
# Literals are matched too, as they can hold what looks like the start of a comment.
_COMMENT_OR_LITERAL = re.compile(
    r"""(?P<comment> //[^\n]* | /\*.*?\*/) | (?P<raw> R"(?P<end>[^\s()\\"]{0,16})\(.*?\)(?P=end)")
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n]){1,4}'""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)")
_HEADER_NAME = re.compile(r'"([^"]+)"|<([^>]+)>')
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else", "endif")


class _Line(NamedTuple):
    """A logical line without its comments. `directive` is empty for a line of code."""

    directive: str
    rest: str
    is_include_guard: bool = False

    @property
    def macro(self) -> str:
        """The name that a `#define` or `#undef` is about."""
        return re.split(r"[^\w$]", self.rest, maxsplit=1)[0]


class Placement(NamedTuple):
    """Where a repair's headers go."""

    repair: Repair
    position: int  # how many of the source's lines must come before them
    text: str  # the generated header to force in their place, or "" if the position is 0


def place(command: CompileCommand, repairs: Sequence[Repair]) -> list[Placement]:
    """Place the headers of each repair, and return them in the order in which to read them."""
    lines = list(_Reader(command).lines()) if repairs else []
    placements = []
    for repair in repairs:
        position = _position(lines, repair)
        text = _header_after(lines[:position], repair.includes) if position else ""
        placements.append(Placement(repair, position, text))
    return sorted(placements, key=lambda placement: placement.position)


def _position(lines: Sequence[_Line], repair: Repair) -> int:
    """Count the lines that must come before a repair's headers.

    Those are the macros at the very top, and any later one that configures a library and is
    followed by an `#include`. The headers still come before the first use of what they declare.
    """
    first_use = re.compile(rf"\b(?:{repair.undeclared})\b")
    position = 0
    is_top = True
    has_new_macro = False
    for number, line in enumerate(lines):
        if line.directive in ("define", "undef"):
            if not line.is_include_guard and (is_top or _CONFIGURES.fullmatch(line.macro)):
                has_new_macro = True
        elif line.directive in ("include", ""):
            if has_new_macro and (is_top or line.directive == "include"):
                position, has_new_macro = number, False
            is_top = False
            # A repair that declares no name changes what other headers declare, so it is first.
            if not repair.undeclared or (not line.directive and first_use.search(line.rest)):
                break
    return position


def _header_after(lines: Sequence[_Line], headers: Iterable[str]) -> str:
    """Return a header that includes `headers` after these lines, and then undoes their macros."""
    repeated: list[str] = []
    undone: list[str] = []
    open_conditionals = 0
    for number, line in enumerate(lines):
        if line.directive in ("define", "undef"):
            # The line may be in a branch that isn't taken, so a mark says whether to undo it.
            mark = f"CUDA_BUILD_EXT_SAVED_{number}"
            repeated += [f'#pragma push_macro("{line.macro}")', f"#define {mark}"]
            undo = f'#ifdef {mark}\n#undef {mark}\n#pragma pop_macro("{line.macro}")\n#endif'
            undone.insert(0, undo)
        elif line.directive.startswith("if"):
            open_conditionals += 1
        elif line.directive == "endif":
            open_conditionals -= 1
        if line.directive and line != _Line("include", ""):
            repeated.append(f"#{line.directive} {line.rest}")
    included = [f"#include <{header}>" for header in headers]
    closed = ["#endif"] * open_conditionals
    return "\n".join([*repeated, *closed, *included, *undone, ""])


class _Reader:
    """Reads a source, with the lines of the project's own headers in place of their includes."""

    def __init__(self, command: CompileCommand) -> None:
        self._command = command
        self._seen: set[str] = set()  # the files that have been read on the way to this branch
        self._reads: Counter[str] = Counter()
        # For each macro that may name a header: its value in the flags, and then each later one.
        self._header_macros: dict[str, list[str]] = {}
        for option in command.options:
            name, _, value = option.value.replace('\\"', '"').partition("=")
            if option.name == "-D" and _HEADER_NAME.fullmatch(value):
                self._header_macros[name] = [value]
        self._directories = []  # the project's own, in the order of the compiler's search
        for flag in ("-iquote", "-I", "-isystem", "-idirafter"):
            for option in command.options:
                if option.name == flag and not self._is_installed(option.value):
                    self._directories.append(option.value)

    def lines(self) -> Iterator[_Line]:
        """Yield the lines. An include that would mean something else elsewhere loses its name."""
        command, open_braces = self._command, 0
        forced = values_with(Trait.FORCED_INCLUDE, command.options)
        includes = [_Line("include", f'"{header}"') for header in forced]
        own = [*self._expanded(includes, os.curdir), *self._lines_of(command.source)]
        for line in own:
            if line.directive == "include" and (open_braces or not _HEADER_NAME.match(line.rest)):
                yield _Line("include", "")
                continue
            if not line.directive:
                open_braces += line.rest.count("{") - line.rest.count("}")
            yield line

    def _lines_of(self, path: str) -> Iterator[_Line]:
        """Yield a file's lines, unless it has been read already on the way here."""
        full = os.path.realpath(os.path.join(self._command.directory, path))
        if full not in self._seen and self._reads[full] < _MOST_READS:
            self._seen.add(full)
            self._reads[full] += 1
            lines = _parse(os.fsdecode(Path(full).read_bytes()))
            yield from self._expanded(lines, os.path.dirname(path))

    def _expanded(self, lines: Iterable[_Line], beside: str) -> Iterator[_Line]:
        """Yield these lines of a file in the directory `beside`, with its own headers inlined."""
        seen_before_each_if: list[set[str]] = []
        for line in self._with_macro_includes_spelled_out(lines):
            # The compiler may skip a branch, so what it includes doesn't count as read after it.
            if line.directive.startswith("if"):
                # A guard's branch is always taken, so it shares the set, and undoes nothing.
                seen_before_each_if.append(self._seen if line.is_include_guard else {*self._seen})
            elif line.directive in _CONDITIONALS and seen_before_each_if:
                self._seen.intersection_update(seen_before_each_if[-1])
                if line.directive == "endif":
                    seen_before_each_if.pop()
            header = self._own_header(line.rest, beside) if line.directive == "include" else None
            if header is None:
                yield line
            else:
                yield from self._lines_of(header)

    def _with_macro_includes_spelled_out(self, lines: Iterable[_Line]) -> Iterator[_Line]:
        """Replace `#include MACRO` by a branch for each header that the macro may name.

        Each definition is followed by a mark with its number, so the compiler takes the right one.
        """
        for line in lines:
            mark = f"CUDA_BUILD_EXT_DEFINITION_OF_{line.macro}"
            if line.directive == "include" and line.rest in self._header_macros:
                for number, value in enumerate(list(self._header_macros[line.rest])):
                    if value:
                        yield _Line("if", f"{mark} + 0 == {number}")
                        yield _Line("include", value)
                        yield _Line("endif", "")
                continue
            yield line
            if line.directive == "define":
                value = line.rest.removeprefix(line.macro).strip()
                if _HEADER_NAME.fullmatch(value) or line.macro in self._header_macros:
                    values = self._header_macros.setdefault(line.macro, [""])
                    values.append(value)
                    yield _Line("undef", mark)
                    yield _Line("define", f"{mark} {len(values) - 1}")

    def _own_header(self, spelled: str, beside: str) -> str | None:
        """Find the header that an `#include` names, if it is one of the project's."""
        found = _HEADER_NAME.match(spelled)
        if found is None:
            return None
        name = found[1] or found[2]
        directories = [beside] if found[1] else []
        if not _LIBRARY_HEADER.match(name):
            directories += self._directories
        for directory in directories:
            path = os.path.join(directory, name)
            full = os.path.join(self._command.directory, path)
            if os.path.isfile(full) and os.access(full, os.R_OK):
                return path
        return None

    def _is_installed(self, directory: str) -> bool:
        """Return whether a directory is the system's, the toolkit's or an installed package's."""
        toolkit = self._command.toolkit
        known = [
            "/usr/include",
            sysconfig.get_path("include"),
            *self._command.compiler.include_dirs,
        ]
        if toolkit is not None:
            known += toolkit.include_dirs
        is_in_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(directory).parts)
        return is_in_package or any(map(Path(directory).is_relative_to, known))


def _parse(text: str) -> list[_Line]:
    """Split a file into its code, and the directives that define, include or choose."""
    spliced = re.sub(r"\\[ \t]*\r?\n", "", text.removeprefix("\ufeff"))
    lines = []
    for line in _COMMENT_OR_LITERAL.sub(_on_one_line, spliced).split("\n"):
        found = _DIRECTIVE.match(line)
        if found is None:
            if line.strip():
                lines.append(_Line("", _COMMENT_OR_LITERAL.sub('""', line)))
        elif found[1] in ("define", "undef", "include", *_CONDITIONALS):
            lines.append(_Line(found[1], found[2].rstrip()))
    # `#ifndef NDEBUG`, `#define NDEBUG`, `#endif` starts as a guard does, and guards nothing.
    if len(lines) > 2 and lines[2].directive != "endif" and lines[-1].directive == "endif":
        if lines[:2] == [_Line("ifndef", lines[0].rest), _Line("define", lines[0].rest)]:
            lines[:2] = [line._replace(is_include_guard=True) for line in lines[:2]]
    return lines


def _on_one_line(found: re.Match[str]) -> str:
    """Return a space for a comment, and for a literal its text without line breaks."""
    if found["comment"]:
        return " "
    return found[0].replace("\n", " ")
