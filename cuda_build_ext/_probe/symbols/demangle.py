"""Turn mangled C++ names into the spelling that people know."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable

from ..._config.environment import Environment
from ..process import run_capture

# A machine that only runs extensions has libstdc++ and may have no c++filt. The names can come
# from any file, and some crash the demangler or keep it busy, so it runs in a child process.
_DEMANGLE = """
import ctypes, json, os, sys
demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
demangle.restype = ctypes.c_char_p
names = (demangle(os.fsencode(name), None, None, None) for name in sys.argv[1:])
print(json.dumps([name and name.decode(errors="replace") for name in names]))
"""
_MAX_NAMES, _MAX_LENGTH = 400, 2000  # so that they fit on a command line


def demangled(names: Iterable[str], environment: Environment) -> dict[str, str]:
    """Map each name to its demangled form, or to itself where it has none."""
    result = {name: name for name in names}
    mangled = [
        name for name in result if name[:2] == "_Z" and name.isascii() and len(name) < _MAX_LENGTH
    ][:_MAX_NAMES]
    if mangled:
        argv = [sys.executable, "-I", "-S", "-c", _DEMANGLE, *mangled]
        done = run_capture(argv, environment, timeout=10)
        if done.ok and done.last_line.startswith("["):
            pairs = zip(mangled, json.loads(done.last_line), strict=True)
            result.update({name: readable for name, readable in pairs if readable})
    return result
