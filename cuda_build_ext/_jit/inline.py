"""Make source files of a caller's strings, and give messages the lines of those strings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._errors import SettingError

Functions = Mapping[str, str] | Iterable[str] | str | None

# What builds and their harnesses leave in a build directory.
_NO_HEADER = (
    r"cuda-build-ext|__pycache__|main\.cpp|cuda\.cu|lock|\.ninja_\w+"
    r"|.*\.(?:so|o|d|ninja|part|py|log|json|txt)"
)


class InlineSource(NamedTuple):
    """A source file that is made of strings. Each part is empty, or ends with a line break."""

    headers: str
    code: str  # the caller's own
    bindings: str

    @classmethod
    def of(
        cls, headers: Sequence[str], strings: Sequence[str], bindings: Sequence[str] = ()
    ) -> InlineSource:
        """Join the lines of each part. Raises `SettingError` unless the strings are text."""
        try:
            source = cls(*("\n".join([*lines, ""]) for lines in (headers, strings, bindings)))
            source.code.encode()
        except (TypeError, UnicodeError) as error:
            raise SettingError(f"a source must be a string of valid text: {error}") from None
        return source

    @property
    def text(self) -> str:
        """The whole file."""
        return "".join(self)

    def place_of(self, name: str, line: int) -> tuple[str, int]:
        """Return what to call a line of the file `name`: its part, and its number in that part."""
        before, own = self.headers.count("\n"), self.code.count("\n")
        if line <= before:
            return "<headers>", line
        if line > before + own and self.bindings:
            return "<bindings>", line - before - own
        return name, line - before


def bindings(functions: Functions, *, handle_errors: bool = True) -> list[str]:
    """Return the lines of a pybind11 module that exports these functions."""
    if functions is None:
        return []
    if isinstance(functions, str):
        functions = [functions] if functions else []
    if isinstance(functions, Mapping):
        docstrings = functions
    elif isinstance(functions, Iterable):
        docstrings = {name: name for name in functions}
    else:
        raise SettingError(f"functions must be a name, a list or a dict, not {functions!r}")
    lines = []
    for name, docstring in docstrings.items():
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("::"))):
            raise SettingError(f"functions: {name!r} is not the name of a function")
        bound = f"torch::wrap_pybind_function({name})" if handle_errors else name
        lines.append(f"  m.def({_string_literal(name)}, {bound}, {_string_literal(docstring)});")
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]


def _string_literal(text: str) -> str:
    """Return any text as a C++ string literal."""
    characters = []
    for byte in str(text).encode():
        is_plain = 32 <= byte < 127 and chr(byte) not in '"\\?'  # `??` can start a trigraph
        characters.append(chr(byte) if is_plain else f"\\{byte:03o}")
    return '"' + "".join(characters) + '"'


def may_hold_headers(directory: str, sources: Iterable[InlineSource]) -> bool:
    """Return whether a build directory has anything that these sources could include.

    torch's loader compiles there, so it finds such a file. Searching a directory that has none
    would only give each program other flags, and keep them all from sharing their header work.
    """
    code = "".join(source.code for source in sources)
    try:
        names = os.listdir(directory)
    except OSError:
        return False
    for name in names:
        if not re.fullmatch(_NO_HEADER, name) or f'{name}"' in code or f"{name}>" in code:
            return True
        if f"{name}/" in code:
            return True
    return False


def with_own_lines(output: str, sources: Mapping[str, InlineSource]) -> str:
    """Return a compiler's output, with each line of these sources counted in the caller's string.

    The files can't have a `#line` instead: a debugger would then show the wrong lines of them.
    """
    if not any(name in output for name in sources):
        return output
    names = "|".join(map(re.escape, sources))
    current = ""  # the file of the last message, which the lines below it are about

    def renumbered_place(found: re.Match[str]) -> str:
        name, line = sources[found["file"]].place_of(found["file"], int(found["line"]))
        return f"{name}{found['opening']}{line}"

    def renumbered_reference(found: re.Match[str]) -> str:
        file = found["file"] or current
        if file not in sources:
            return found[0]
        name, line = sources[file].place_of(file, int(found["line"]))
        return f"at line {line}" if name == current else f"at line {line} of {name}"

    lines = []
    for text in output.split("\n"):
        message = re.match(r"(\S.*?)[:(]\d+[:)]", text)
        if message:
            current = message[1]
        quoted = re.match(r" *(\d+)(?= \|)", text)  # GCC quotes the source after its line number
        if quoted is None:
            place = rf"(?<![\w./-])(?P<file>{names})(?P<opening>[:(])(?P<line>\d+)"
            reference = r"at line (?P<line>\d+)(?: of (?P<file>[^\s)]+))?"
            text = re.sub(reference, renumbered_reference, re.sub(place, renumbered_place, text))
        elif current in sources:
            _, line = sources[current].place_of(current, int(quoted[1]))
            text = str(line).rjust(quoted.end()) + text[quoted.end() :]
        lines.append(text)
    return "\n".join(lines)
