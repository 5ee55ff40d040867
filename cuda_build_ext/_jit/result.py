"""What `build` returns: a finished library, and the facts about it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from .._errors import Diagnostic
from .._signals import propagating_handler_errors
from .cache import Facts
from .loading import LibraryGoneError, load_once
from .request import Kind

T = TypeVar("T")
File = str | os.PathLike[str] | IO[bytes]


class Kernel(NamedTuple):
    """What one kernel uses on one architecture, as ptxas reports it."""

    name: str
    arch: str
    registers: int
    shared_memory: int
    stack: int
    spill_stores: int
    spill_loads: int


class BuildResult:
    """A library that is built, and not yet loaded.

    It can be pickled for a process that sees the same files. For any other, use `save`.
    """

    def __init__(
        self,
        name: str,
        library: Path,
        kind: Kind,
        facts: Facts,
        *,
        cached: bool,
        seconds: float,
        rebuild: Callable[[], Path] | None = None,
        check: Callable[[Path], None] | None = None,
    ) -> None:
        self.name = name
        self.path = str(library)
        self.cached = cached
        self.seconds = seconds
        self.archs = facts["archs"]
        self.diagnostics = tuple(Diagnostic(*fields) for fields in facts["diagnostics"])
        self._kind = kind
        self._facts = facts
        self._rebuild = rebuild  # makes the library again, if it is pruned before it is used
        self._check = check  # raises unless the library fits this process

    def __repr__(self) -> str:
        return f"<BuildResult of {self.name} at {self.path}>"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_rebuild": None}  # it holds this process's variables

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """Each kernel's resources. Reading their names starts a process, so it is put off."""
        from .._binary.cxx_names import all_demangled
        from .._environment import read_environment

        kernels = [Kernel(*fields) for fields in self._facts["kernels"]]
        names = all_demangled([kernel.name for kernel in kernels], read_environment())
        return tuple(sorted(kernel._replace(name=names[kernel.name]) for kernel in kernels))

    def load(self) -> Any:
        """Load the library. A second call returns the same object.

        Returns:
            The module. With `is_python_module=False`, the path of the library or executable.

        Raises:
            BuildError: It was saved, and doesn't fit this torch, Python, processor or GPU.
            ImportError: A library or a symbol that it needs is missing here.
        """
        with propagating_handler_errors():
            if self._check is not None:
                self._check(Path(self.path))
            return self._use_library(lambda library: load_once(library, self._kind))

    def save(self, file: File) -> str:
        """Write the library and its facts as one file, which `open_result` reads anywhere.

        Args:
            file: A path, or a binary file that is open for writing.

        Returns:
            The result's SHA-256, for `open_result` to check.
        """
        from . import saved

        def write(library: Path) -> str:
            return saved.write(file, self.name, library, self._kind, self._facts)

        return self._use_library(write)

    def _use_library(self, use: Callable[[Path], T]) -> T:
        try:
            return use(Path(self.path))
        except LibraryGoneError:
            if self._rebuild is None:
                raise
        self.path = str(self._rebuild())
        return use(Path(self.path))


def open_result(file: File, *, sha256: str | None = None) -> BuildResult:
    """Read a result that `BuildResult.save` wrote. It needs no compiler and no sources.

    This checks the file's hash and loads nothing. The result's `load` then checks torch, Python and
    the GPUs. Loading runs the file's code, so open only what you would install.

    Args:
        file: A path, or a binary file that is open for reading.
        sha256: What `save` returned. Without it, the check finds damage but not a swapped file.

    Returns:
        The result. Its `path` lasts as long as this process.

    Raises:
        BuildError: The file is damaged, has another hash, or is in a newer format.
    """
    from . import saved

    about, library = saved.unpack(file, sha256)
    check = saved.Requirements(about["name"], **about["requires"]).check
    return BuildResult(
        about["name"], library, about["kind"], about["facts"], cached=True, seconds=0, check=check
    )
