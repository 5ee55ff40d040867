"""What an entry point asks the pipeline to build."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

CUDA_SUFFIXES = (".cu", ".cuh", ".cu.cc")  # the last is TensorFlow's
_CUDA_LIBRARY = re.compile(
    r"cu(?:da|blas|sparse|solver|fft|rand|dnn|file|pti|tensor)|nccl|npp|nv(?:rtc|shmem|JitLink|jpeg)"
)


def is_cuda_source(source: str | os.PathLike[str]) -> bool:
    """Return whether nvcc compiles this source."""
    return os.fspath(source).lower().endswith(CUDA_SUFFIXES)


def uses_cuda(sources: Iterable[str | os.PathLike[str]], libraries: Collection[str] = ()) -> bool:
    """Return whether an extension has a CUDA source, or links to the CUDA runtime."""
    return "cudart" in libraries or any(map(is_cuda_source, sources))


def is_cuda_library(name: str) -> bool:
    """Return whether this is one of NVIDIA's libraries, whose headers need a toolkit's."""
    return _CUDA_LIBRARY.match(name) is not None


class OpenmpFlags(NamedTuple):
    """The flags that turn OpenMP on.

    `at::parallel_for` is compiled into the extension, and uses one thread without these flags.
    """

    cxx: tuple[str, ...]
    nvcc: tuple[str, ...]
    link: tuple[str, ...]


def openmp_flags() -> OpenmpFlags:
    """Return this platform's OpenMP flags."""
    if sys.platform == "win32":
        return OpenmpFlags(("/openmp",), ("-Xcompiler=/openmp",), ())
    return OpenmpFlags(("-fopenmp",), ("-Xcompiler=-fopenmp",), ("-fopenmp",))


def rpath_flags(directories: Iterable[str]) -> tuple[str, ...]:
    """Return the link flags that make the loader search these directories."""
    flags = []
    for directory in directories:
        # `-Wl,` would split a directory's name at a comma.
        flags += ["-Xlinker", "-rpath", "-Xlinker", directory]
    return tuple(flags)


@dataclass(frozen=True)
class ExtensionSpec:
    """One shared library or executable to build. A relative path starts at the request's root."""

    name: str
    output: str
    sources: tuple[str, ...]
    include_dirs: tuple[str, ...] = ()
    system_include_dirs: tuple[str, ...] = ()  # passed with -isystem, after all others
    system_includes: bool = False  # pass the framework's and the toolkit's with -isystem too
    macros: tuple[str, ...] = ()  # -D and -U flags, which reach every compiler unchanged
    base_flags: tuple[str, ...] = ()  # before all others, for C and C++ sources
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    # The sources that have flags of their own, in the place of `cxx_flags` or `nvcc_flags`.
    source_flags: tuple[tuple[str, tuple[str, ...]], ...] = ()
    # Each has a glob, its constraint and its sources. The glob is empty for the whole extension.
    supported_archs: tuple[tuple[str, str, tuple[str, ...]], ...] = ()
    archs: str | None = None  # the list of architectures that the project needs
    source_archs: tuple[tuple[str, str], ...] = ()  # sources that have a list of their own
    late_macros: tuple[str, ...] = ()  # after the project's flags
    device_link_flags: tuple[str, ...] | None = None
    base_link_flags: tuple[str, ...] = ("-shared",)
    extra_objects: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()  # further files whose change means a rebuild
    language: str | None = None  # "c++" links with the C++ driver, even if all sources are C
    uses_framework: bool = True
    optional: bool = False
    is_module: bool = False  # Python should be able to import it, even if it has no module code
    # The path from the installed binary to site-packages, such as "$ORIGIN/..". It is None for a
    # binary that stays where it is built.
    site_packages: str | None = None

    @property
    def has_cuda_sources(self) -> bool:
        return uses_cuda(self.sources)

    @property
    def needs_toolkit(self) -> bool:
        return uses_cuda(self.sources, self.libraries)


@dataclass(frozen=True)
class BuildRequest:
    """The extensions to build together."""

    root: str  # absolute; compilers run here
    specs: tuple[ExtensionSpec, ...]
    jobs: int | None = None
    force: bool = False  # compile and link even what the cache has
    is_partial: bool = False  # other extensions of the same command are in other requests
    has_other_kernels: bool = False  # and one of those may have code for a wanted GPU
