"""Where the dynamic loader would find a library for this Python."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import sysconfig
from collections.abc import Sequence

from .._config.environment import Environment
from .._model.toolchain import Framework
from .elf import DT_RPATH, DT_RUNPATH, Elf
from .process import run_capture

# Python's own RPATH can bring another libstdc++ than the system's, such as conda's, so a child
# Python loads it and prints its path.
_LOADED_RUNTIME = """
import ctypes
ctypes.CDLL("libstdc++.so.6")
mapped = (line.split(None, 5)[5] for line in open("/proc/self/maps") if "libstdc++" in line)
print(next(mapped))
"""


def run_paths(file: Elf, path: str) -> list[str]:
    """The folders that a library at this path names for its dependencies."""
    lists, origin = file.dynamic_strings(DT_RUNPATH, DT_RPATH), os.path.dirname(path)
    folders = (folder for listed in lists for folder in listed.split(":") if folder)
    return [re.sub(r"\$\{?ORIGIN\}?", lambda _: origin, folder) for folder in folders]


class Loader:
    """Follows the dynamic loader's search, without loading the library that is inspected."""

    def __init__(self, environment: Environment, framework: Framework | None) -> None:
        self.environment = environment
        # Importing the framework loads its own libraries and those of NVIDIA's wheels.
        self.framework_dirs: list[str] = []
        if framework is not None:
            site = glob.escape(os.path.dirname(framework.root))
            in_wheels = sorted(glob.glob(f"{site}/nvidia/*/lib"))
            self.framework_dirs = [*framework.library_dirs, *in_wheels]

    def find(self, name: str, folders: Sequence[str]) -> str | None:
        """Return the path of a needed library, looking in the framework and `folders` first."""
        if name == "libstdc++.so.6" and self._cxx_runtime:
            return self._cxx_runtime
        listed = (self.environment.get("LD_LIBRARY_PATH") or "").split(os.pathsep)
        own = os.path.join(sys.base_prefix, "lib")
        found = _first_file(name, (*self.framework_dirs, *folders, *listed, own))
        # The loader also has folders of its own, for what ldconfig was never told of.
        multiarch = sysconfig.get_config_var("MULTIARCH") or ""
        defaults = [f"{top}/{sub}" for top in ("", "/usr") for sub in (f"lib/{multiarch}", "lib64")]
        return found or self._registered.get(name) or _first_file(name, defaults)

    def find_in_framework(self, name: str) -> str | None:
        return _first_file(name, self.framework_dirs)

    @functools.cached_property
    def _cxx_runtime(self) -> str | None:
        result = run_capture([sys.executable, "-I", "-S", "-c", _LOADED_RUNTIME], self.environment)
        return result.last_line if result.ok else None

    @functools.cached_property
    def _registered(self) -> dict[str, str]:
        listing = run_capture(["/sbin/ldconfig", "-p"], self.environment).text
        return dict(reversed(re.findall(r"^\t(\S+) \(.*64.*\) => (.+)$", listing, re.MULTILINE)))


def _first_file(name: str, folders: Sequence[str]) -> str | None:
    paths = (os.path.join(folder, name) for folder in folders if folder)
    return next(filter(os.path.isfile, paths), None)
