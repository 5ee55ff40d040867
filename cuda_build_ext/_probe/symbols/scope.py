"""Look a binary's symbols up where the dynamic loader would, without loading anything."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._model.errors import BuildError
from ..elf import DT_NEEDED, Elf, read_elf
from ..loader import Loader, run_paths

# The driver's libraries are on the machine that has the GPU, which this one need not be.
_DRIVER_SYMBOLS = {"libcuda.so.1": r"cu[A-Z]", "libnvidia-ml.so.1": r"nvml[A-Z]"}
# torch loads this with RTLD_GLOBAL. Its other libraries serve only those that link to them.
_LOADED_GLOBALLY = "libtorch_global_deps.so"


class Binary(NamedTuple):
    """An ELF file, and the path at which it is or will be installed."""

    path: str
    file: Elf


def read_binary(path: str | None) -> Binary | None:
    """Read a library. None for one that is missing or isn't ELF, such as a linker script."""
    with contextlib.suppress(OSError, BuildError):
        return Binary(path, read_elf(path)) if path else None
    return None


@dataclass(frozen=True)
class Scope:
    """All that can define a binary's symbols when Python imports it after the framework."""

    binary: Binary
    loader: Loader
    bundled: Mapping[str, Binary] = field(default_factory=dict)  # shipped with it, by file name
    link_dirs: Sequence[str] = ()  # for libraries that the loader finds only once installed

    def undefined(self) -> list[str]:
        """The symbols that nothing defines. Empty too if a library is missing, which might."""
        names = [name for name in self.binary.file.required_names() if not _is_in_python(name)]
        for soname, library in self.libraries() if names else ():
            if library is not None:
                names = [name for name in names if not library.file.defines(name)]
            elif soname in _DRIVER_SYMBOLS:
                names = [name for name in names if not re.match(_DRIVER_SYMBOLS[soname], name)]
            else:
                return []
            if not names:
                break
        return names

    def libraries(self) -> Iterator[tuple[str, Binary | None]]:
        """Yield the name and file of each library that it needs, and theirs, breadth first."""
        queue = deque(_needed_by(self.binary, ()))
        if self.loader.find_in_framework(_LOADED_GLOBALLY):
            queue.append((_LOADED_GLOBALLY, ()))
        seen = set()
        while queue:
            name, folders = queue.popleft()
            if name not in seen:
                seen.add(name)
                library = self._find(name, folders)
                yield name, library
                queue += _needed_by(library, folders) if library else ()

    def _find(self, name: str, folders: Sequence[str]) -> Binary | None:
        linked = (os.path.join(folder, name) for folder in self.link_dirs)
        return (
            self.bundled.get(name)
            or read_binary(self.loader.find(name, folders))
            or next(filter(None, map(read_binary, linked)), None)
        )


def _needed_by(binary: Binary, inherited: Sequence[str]) -> list[tuple[str, Sequence[str]]]:
    """Each library that a binary needs, with the folders in which to look for it first."""
    folders = (*run_paths(binary.file, binary.path), *inherited)
    return [(name, folders) for name in binary.file.dynamic_strings(DT_NEEDED)]


def _is_in_python(name: str) -> bool:
    """Whether this process offers the symbol to whatever it loads.

    That covers Python, be it static or in libpython, and what a program has loaded with
    RTLD_GLOBAL before a JIT build.
    """
    try:
        ctypes.pythonapi[name]
    except (AttributeError, ValueError):
        return False
    return True
