"""Tell from a header's path who owns it: torch, a known library, or the user.

Tree shaking treats the three differently. It removes declarations only from torch's headers. It
reads the known libraries (the standard library, libc, CUDA and Python) only for the calls that
their templates make. Any other header is the user's, and every word in it may name part of torch.
"""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .._toolchain.compilers import Compiler
from .._toolchain.toolkits import Toolkit
from .._toolchain.torch_install import Framework

_GCC_DIRECTORY = re.compile(r"/c\+\+/|/lib\w*/gcc/")  # nothing else is installed in these
# The headers of libc that a source may include itself, before the standard library builds on them.
_LIBC_HEADERS = """
    alloca assert ctype endian errno fcntl fenv inttypes limits locale math pthread sched semaphore
    setjmp signal stdint stdio stdlib string strings time uchar unistd wchar wctype
    sys/select sys/stat sys/time sys/types
""".split()


@dataclass(frozen=True)
class HeaderDirectories:
    """Where the headers of each owner are."""

    torch: str  # empty if nothing may be tree-shaken
    # Directories that hold only known libraries, and single headers of those libraries.
    libraries: tuple[str, ...] = ()
    # Directories that the known libraries share with other software, such as /usr/include. A header
    # there counts as a library's only when a known library includes it.
    shared: tuple[str, ...] = ()
    # If other packages install into `torch` too, as in conda, torch owns only these subdirectories.
    torch_subdirectories: tuple[str, ...] = ()

    def is_torch_header(self, path: str) -> bool:
        """Return whether declarations may be removed from this header."""
        return _as_prefix(path).startswith(self._torch_prefixes)

    def is_library_header(self, path: str, *, from_library: bool = True) -> bool:
        """Return whether a known library owns a header. `from_library` says if one included it."""
        prefixes = self._library_prefixes
        if from_library:
            prefixes += self._shared_prefixes
        return _as_prefix(path).startswith(prefixes)

    @cached_property
    def _torch_prefixes(self) -> tuple[str, ...]:
        if self.torch and self.torch_subdirectories:
            return _prefixes(os.path.join(self.torch, name) for name in self.torch_subdirectories)
        return _prefixes([self.torch])

    @cached_property
    def _library_prefixes(self) -> tuple[str, ...]:
        return _prefixes(self.libraries)

    @cached_property
    def _shared_prefixes(self) -> tuple[str, ...]:
        return _prefixes(self.shared)


def find_directories(
    compiler: Compiler, toolkit: Toolkit | None, framework: Framework | None, torch: str
) -> HeaderDirectories:
    """Return the directories for this toolchain. `torch` is torch's include directory."""
    python = sysconfig.get_path("include")
    shared = [path for path in compiler.include_dirs if not _GCC_DIRECTORY.search(f"{path}/")]
    libraries = [path for path in compiler.include_dirs if path not in shared]

    open_to_all = set(map(os.path.realpath, ["/usr/include", *shared]))
    for path in cuda_include_directories(toolkit, framework):
        if os.path.realpath(path) in open_to_all:  # as with a distribution's CUDA package
            libraries.append(os.path.join(path, "cuda_runtime.h"))
        else:
            libraries.append(path)
    for path in shared:
        libraries += (os.path.join(path, f"{name}.h") for name in _LIBC_HEADERS)
    libraries.append(os.path.join(python, "Python.h"))

    subdirectories = framework.own_subdirectories if framework else ()
    return HeaderDirectories(torch, tuple(libraries), (*shared, python), subdirectories)


def cuda_include_directories(toolkit: Toolkit | None, framework: Framework | None) -> list[str]:
    """Return the directories of the toolkit's headers, and of the CUDA libraries beside torch."""
    directories: list[str] = []
    if toolkit:
        directories += [*toolkit.include_dirs, *toolkit.system_include_dirs]
    if framework:
        directories += framework.cuda_include_dirs
    return directories


def _as_prefix(path: str) -> str:
    """Return the absolute path with a final slash, so that `/a/b` is no prefix of `/a/bc`."""
    if path.startswith("/") and "/." not in path and "//" not in f"{path}/":
        return f"{path}/"  # as most of a unit's thousands of paths do, it needs no normalising
    return os.path.join(os.path.abspath(path), "")


def _prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    """Return each path both as given and with its links resolved, since GCC may print either."""
    prefixes = []
    for path in paths:
        if path:
            prefixes += [_as_prefix(path), _as_prefix(os.path.realpath(path))]
    return tuple(prefixes)
