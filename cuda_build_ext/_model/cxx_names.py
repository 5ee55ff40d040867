"""Read the names of C++ symbols, and tell which belong to torch."""

from __future__ import annotations

import re
from collections.abc import Iterable

TORCH_NAMESPACES = ("at", "c10", "c10d", "torch", "caffe2", "pybind11")
_LENGTH = re.compile(r"L?(\d{1,4})")  # of the identifier that follows; L marks a static one
_ABI_MARKS = re.compile(r"\[abi:cxx11\]|__cxx11::")
_STRING = "std::basic_string<char,std::char_traits<char>,std::allocator<char>>"


def mangled_prefix(namespaces: Iterable[str]) -> str:
    """A regular expression for the start of any symbol in one of these top-level namespaces.

    That covers vtables, type information, guard variables and the statics of functions.
    """
    names = "|".join(f"{len(name)}{name}" for name in namespaces)
    return rf"_Z(?:GV|T[VHWIST])?Z*N[KRO]*(?:{names})"


def is_torchs(symbol: str) -> bool:
    """Whether a symbol is in one of torch's namespaces, or in its C interface."""
    return re.match(f"{mangled_prefix(TORCH_NAMESPACES)}|aoti_torch_", symbol) is not None


def name_parts(symbol: str) -> list[str]:
    """The scopes and the name that a symbol starts with: `_ZN1a1fEi` gives `["a", "f"]`.

    They end at any template arguments, and an unnamed namespace is left out.
    """
    start = re.match(r"_Z(N[KVRO]*)?", symbol)
    if start is None:
        return [symbol]
    parts: list[str] = []
    at = start.end()
    # A name that isn't nested has one part, and a number after it belongs to a parameter.
    while (start[1] or not parts) and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    return [part for part in parts if not part.startswith("_GLOBAL__N")]


def is_namesake(symbol: str, parts: list[str]) -> bool:
    return parts[-1] in symbol and name_parts(symbol) == parts


def is_template(demangled: str) -> bool:
    return "<" in re.sub(r"operator<+=?>?", "", demangled.partition("(")[0])


def are_overloads(first: str, second: str) -> bool:
    """Whether two demangled functions have one name, and differ after it."""
    return (
        first != second
        and len({_ABI_MARKS.sub("", n).partition("(")[0] for n in (first, second)}) == 1
    )


def differ_in_abi(first: str, second: str) -> bool:
    """Whether two demangled names are one declaration, under libstdc++'s two ABIs."""
    plain = {
        _ABI_MARKS.sub("", name).replace(" ", "").replace(_STRING, "std::string")
        for name in (first, second)
    }
    return len(plain) == 1 and ("cxx11" in first) != ("cxx11" in second)
