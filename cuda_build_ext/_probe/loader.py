"""Where the dynamic loader would find a library for this Python."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence

from .._config.environment import Environment
from .process import run_capture

# Python's own RPATH can bring another libstdc++ than the system's, such as conda's, so a child
# Python loads it and prints its path.
_LOADED_RUNTIME = """
import ctypes
ctypes.CDLL("libstdc++.so.6")
mapped = (line.split(None, 5)[5] for line in open("/proc/self/maps") if "libstdc++" in line)
print(next(mapped))
"""


class Loader:
    """Follows the dynamic loader's search, without loading the library that is inspected."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def find(self, name: str, folders: Sequence[str]) -> str | None:
        """Return the path of a needed library, looking in `folders` first."""
        if name == "libstdc++.so.6" and self._cxx_runtime:
            return self._cxx_runtime
        listed = (self._environment.get("LD_LIBRARY_PATH") or "").split(os.pathsep)
        own = os.path.join(sys.base_prefix, "lib")
        paths = (os.path.join(folder, name) for folder in (*folders, *listed, own) if folder)
        return next(filter(os.path.isfile, paths), None) or self._registered.get(name)

    @functools.cached_property
    def _cxx_runtime(self) -> str | None:
        result = run_capture([sys.executable, "-I", "-S", "-c", _LOADED_RUNTIME], self._environment)
        return result.last_line if result.ok else None

    @functools.cached_property
    def _registered(self) -> dict[str, str]:
        listing = run_capture(["/sbin/ldconfig", "-p"], self._environment).text
        return dict(reversed(re.findall(r"^\t(\S+) \(.*64.*\) => (.+)$", listing, re.MULTILINE)))
