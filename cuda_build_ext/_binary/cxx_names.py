"""Read the names of C++ symbols, and tell which library they belong to."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence

from .._environment import Environment
from .._process import run_capture

TORCH_NAMESPACES = ("at", "c10", "c10d", "torch", "caffe2", "pybind11")
_IN_STANDARD_LIBRARY = re.compile(r"_Z(?:T[VIS])?N?K?(?:S[tasiod]|10__cxxabiv1)|__(?:cxa|gxx)_")
_LENGTH = re.compile(r"L?(\d{1,4})")  # of the identifier that follows; L marks a static one
_ABI_MARKS = re.compile(r"\[abi:cxx11\]|__cxx11::")
_STRING = "std::basic_string<char,std::char_traits<char>,std::allocator<char>>"

# A machine that only runs extensions has libstdc++ and may have no c++filt. The names can come
# from any file, and some crash the demangler or keep it busy, so it runs in a child process.
_DEMANGLE = """
import ctypes, json, os, sys
demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
demangle.restype = ctypes.c_char_p
names = (demangle(os.fsencode(name), None, None, None) for name in sys.argv[1:])
print(json.dumps([name and name.decode(errors="replace") for name in names]))
"""
# These limits make the names fit on a command line.
_MAX_NAMES = 400
_MAX_LENGTH = 2000


def demangled(names: Iterable[str], environment: Environment) -> dict[str, str]:
    """Map each name to its demangled form, or to itself where it has none."""
    result = {name: name for name in names}
    mangled = list(filter(_can_demangle, result))[:_MAX_NAMES]
    if not mangled:
        return result
    command = [sys.executable, "-I", "-S", "-c", _DEMANGLE, *mangled]
    done = run_capture(command, environment, timeout=10)
    if done.ok and done.last_line.startswith("["):
        for name, readable in zip(mangled, json.loads(done.last_line), strict=True):
            result[name] = readable or name
    return result


def all_demangled(names: Sequence[str], environment: Environment) -> dict[str, str]:
    """Demangle any number of names, where `demangled` stops after as many as a command can take."""
    result: dict[str, str] = {}
    for start in range(0, len(names), _MAX_NAMES):
        result |= demangled(names[start : start + _MAX_NAMES], environment)
    return result


def _can_demangle(name: str) -> bool:
    return name.startswith("_Z") and name.isascii() and len(name) < _MAX_LENGTH


def mangled_prefix(namespaces: Iterable[str]) -> str:
    """Return a regular expression for the start of any symbol in these top-level namespaces.

    It also matches their vtables, type information, guard variables and functions' statics.
    """
    names = "|".join(f"{len(name)}{name}" for name in namespaces)
    return rf"_Z(?:GV|T[VHWIST])?Z*N[KRO]*(?:{names})"


def is_in_torch(symbol: str) -> bool:
    """Return whether a symbol is in one of torch's namespaces, or in torch's C interface."""
    return re.match(f"{mangled_prefix(TORCH_NAMESPACES)}|aoti_torch_", symbol) is not None


def is_in_standard_library(symbol: str) -> bool:
    """Return whether a symbol is in `std`, or in the C++ runtime's own interface."""
    return _IN_STANDARD_LIBRARY.match(symbol) is not None


def name_parts(symbol: str) -> list[str]:
    """Return the scopes and the name that a symbol starts with: `_ZN1a1fEi` gives `["a", "f"]`.

    The parts end at any template arguments, and an unnamed namespace is left out.
    """
    start = re.match(r"_Z(N[KVRO]*)?", symbol)
    if start is None:
        return [symbol]
    is_nested = start[1] is not None
    parts = []
    position = start.end()
    while length := _LENGTH.match(symbol, position):
        position = length.end() + int(length[1])
        parts.append(symbol[length.end() : position])
        if not is_nested:  # then a further number belongs to a parameter's type
            break
    return [part for part in parts if not part.startswith("_GLOBAL__N")]


def differ_in_abi(first: str, second: str) -> bool:
    """Return whether two demangled names are one declaration under libstdc++'s two ABIs."""
    if ("cxx11" in first) == ("cxx11" in second):
        return False
    return _without_abi(first) == _without_abi(second)


def _without_abi(name: str) -> str:
    return _ABI_MARKS.sub("", name).replace(" ", "").replace(_STRING, "std::string")
