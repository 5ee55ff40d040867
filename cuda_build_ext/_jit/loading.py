"""Load a finished library into this process, once."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from .._errors import BuildError, MachineError
from .request import Kind

# By process ID, because a fork copies a lock as it is, even while another thread holds it.
_locks: dict[int, threading.RLock] = {}
# What loading returned, by the library's digest and its kind.
_loaded: dict[tuple[str, Kind], Any] = {}


class LibraryGoneError(MachineError):
    """A library was pruned from the cache after it was built or found."""

    def __init__(self, library: Path) -> None:
        super().__init__(
            f"{library} is not there: it was pruned, or built on another machine",
            fix="build it again; to move a result, use its save() and open_result()",
        )


def load_once(library: Path, kind: Kind) -> Any:
    """Load a library, unless one with the same contents has been. Return what `load` returns.

    torch and TensorFlow end the process when an operator is registered twice.
    """
    if kind == "executable":
        if not library.exists():
            raise LibraryGoneError(library)
        return str(library.resolve())
    key = (library.parent.name, kind)  # the directory is named after the digest
    with _locks.setdefault(os.getpid(), threading.RLock()):
        if key not in _loaded:
            _loaded[key] = _load_unless_pruned(library, _OPENERS[kind])
        return _loaded[key]


def _load_unless_pruned(library: Path, open_library: Callable[[Path], Any]) -> Any:
    try:
        held = library.open("rb")  # while it is open, no new file can get its inode number
    except FileNotFoundError:
        raise LibraryGoneError(library) from None
    with held:
        try:
            return open_library(library)
        except Exception as error:
            if not _is_still_at(library, held):
                raise LibraryGoneError(library) from None
            _add_advice(error)
            raise


def _is_still_at(library: Path, held: BinaryIO) -> bool:
    """Return whether the path leads to the open file, and not to one put there after a prune."""
    try:
        return os.path.samestat(library.stat(), os.fstat(held.fileno()))
    except OSError:
        return False


def _add_advice(error: Exception) -> None:
    """Add the cause and the fix to the dynamic loader's error, if they are known."""
    from .._binary.hints import explanation

    message = f"{error} {error.__cause__ or ''}"  # torch wraps the loader's error in its own
    advice = explanation(message)
    if "libcuda.so.1" in message:
        advice += "\n  to compile it without loading it, call build or build_inline"
    if isinstance(error, ImportError):
        error.msg = f"{error.msg}{advice}"
    elif isinstance(error, OSError) and error.errno is None:
        error.args = (f"{error}{advice}",)


def imported_torch() -> Any:
    """Import torch, or say how to get it."""
    try:
        import torch
    except ImportError as error:
        raise BuildError(f"torch can't be imported: {error}", fix="pip install torch") from error
    return torch


def _import_module(library: Path) -> ModuleType:
    """Import an extension module, even if another of its name has been imported."""
    imported_torch()  # which loads the libraries that the module needs
    name = library.stem
    # pybind11 remembers a module by its full name, while Python finds the entry point by the last
    # part. So a second module of one name is imported as if from a package of its own.
    loaded_names = {
        module.__name__ for module in _loaded.values() if isinstance(module, ModuleType)
    }
    is_taken = name in sys.modules or name in loaded_names
    full_name = f"_{library.parent.name}.{name}" if is_taken else name
    spec = importlib.util.spec_from_file_location(full_name, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__name__ = name
    return module


def _load_operators(library: Path) -> str:
    imported_torch().ops.load_library(str(library))
    return str(library)


def _load_tensorflow_ops(library: Path) -> Any:
    import tensorflow as tf

    return tf.load_op_library(str(library))


_OPENERS: dict[Kind, Callable[[Path], Any]] = {
    "module": _import_module,
    "operators": _load_operators,
    "tensorflow": _load_tensorflow_ops,
}


def make_importable(module: ModuleType) -> None:
    """Let `import NAME` give this module, unless a module that we didn't load has that name."""
    current = sys.modules.get(module.__name__)
    if module.__name__ not in sys.modules or current in _loaded.values():
        sys.modules[module.__name__] = module
