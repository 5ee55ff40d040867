"""nvcc's command line, read as options with their values."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# The options that take a value, by long name. Each is known elsewhere by its short name.
_WITH_VALUE = {
    "--compiler-bindir": "-ccbin",
    "--compiler-options": "-Xcompiler",
    "--compress-mode": "-compress-mode",
    "--default-stream": "-default-stream",
    "--define-macro": "-D",
    "--diag-suppress": "-diag-suppress",
    "--fatbin-options": "-Xfatbin",
    "--fmad": "-fmad",
    "--ftz": "-ftz",
    "--generate-code": "-gencode",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--include-path": "-I",
    "--library": "-l",
    "--library-path": "-L",
    "--linker-options": "-Xlinker",
    "--maxrregcount": "-maxrregcount",
    "--nvlink-options": "-Xnvlink",
    "--optimize": "-O",
    "--options-file": "-optf",
    "--pre-include": "-include",
    "--prec-div": "-prec-div",
    "--prec-sqrt": "-prec-sqrt",
    "--ptxas-options": "-Xptxas",
    "--relocatable-device-code": "-rdc",
    "--static-global-template-stub": "-static-global-template-stub",
    "--std": "-std",
    "--system-include": "-isystem",
    "--threads": "-t",
    "--undefine-macro": "-U",
    "--Werror": "-Werror",
    "--Xcudafe": "-Xcudafe",
}
_SHORT_NAMES = {**_WITH_VALUE, **{short: short for short in _WITH_VALUE.values()}}
_JOINED = re.compile(r"(-[DUIL])(.+)|(-[Ot])(\d+)", re.DOTALL)


@dataclass(frozen=True)
class Option:
    name: str
    value: str
    words: tuple[str, ...]  # as they stood on the command line


def parse_nvcc_args(flags: Iterable[str]) -> list[Option]:
    options = []
    words = iter(flags)
    for word in words:
        name, separator, value = _partition(word)
        if name in _SHORT_NAMES and separator == " ":  # one list item holding two arguments
            options.append(Option(_SHORT_NAMES[name], value.strip(), (name, value.strip())))
        elif name in _SHORT_NAMES and separator:
            options.append(Option(_SHORT_NAMES[name], value, (word,)))
        elif name in _SHORT_NAMES and (following := next(words, None)) is not None:
            options.append(Option(_SHORT_NAMES[name], following, (word, following)))
        elif joined := _JOINED.fullmatch(word):
            options.append(Option(joined[1] or joined[3], joined[2] or joined[4], (word,)))
        else:
            options.append(Option(word, "", (word,)))
    return options


def to_arguments(options: Iterable[Option]) -> tuple[str, ...]:
    return tuple(word for option in options for word in option.words)


def last_value(options: Iterable[Option], name: str) -> str | None:
    values = [option.value for option in options if option.name == name]
    return values[-1] if values else None


def host_flags(options: Iterable[Option]) -> list[str]:
    """What `-Xcompiler` hands to the host compiler."""
    values = [option.value for option in options if option.name == "-Xcompiler"]
    return [word.strip("'\"") for value in values for word in re.findall(r"[^\s,]+", value)]


def nvcc_would_mangle(text: str) -> bool:
    """nvcc splits its arguments at commas and passes them through a shell."""
    return re.search(r"[$`\\,\"'\n]", text) is not None


def _partition(word: str) -> tuple[str, str, str]:
    found = re.match(r"([^= ]*)([= ]?)(.*)", word, re.DOTALL)
    assert found is not None
    return found[1], found[2], found[3]
