"""The temporary folders in which a build makes its files, and publishing out of them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._cache.temporary import make_folder

_owners: dict[str, int] = {}  # the process that made each folder; a forked child inherits this


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """A private folder, which is removed afterwards: by the watchdog, if a build is killed."""
    # Its name passes through nvcc's shell, so it must be plain.
    parent = os.path.realpath(tempfile.gettempdir())
    is_plain = re.fullmatch(r"[\w/.+-]+", parent, re.ASCII)
    folder = make_folder(parent if is_plain else "/tmp")
    _owners[folder] = os.getpid()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        del _owners[folder]


def live_folders() -> list[str]:
    """The temporary folders that this process has now."""
    return [folder for folder, owner in _owners.copy().items() if owner == os.getpid()]


def write_atomically(path: Path, data: bytes) -> None:
    """Write a small file that other processes may be reading. An unchanged one isn't touched."""
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(exist_ok=True)
    staged = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        staged.write_bytes(data)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def publish(source: str, destination: str) -> None:
    """Copy, then rename into place: overwriting a library crashes processes that have it loaded."""
    folder, name = os.path.split(os.path.abspath(destination))
    os.makedirs(folder, exist_ok=True)
    handle, staged = tempfile.mkstemp(prefix=f".{name[:100]}.", suffix=".part", dir=folder)
    os.close(handle)
    try:
        shutil.copyfile(source, staged)
        os.chmod(staged, 0o755)
        os.replace(staged, destination)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(staged)
        raise
