"""The temporary folders in which a build makes its files, and publishing out of them."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_owners: dict[str, int] = {}  # the process that made each folder; a forked child inherits this


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """A private folder, which is removed afterwards: by the watchdog, if a build is killed."""
    # Its name passes through nvcc's shell, so it must be plain.
    parent = os.path.realpath(tempfile.gettempdir())
    is_plain = re.fullmatch(r"[\w/.+-]+", parent, re.ASCII)
    parent = parent if is_plain else "/tmp"
    _remove_abandoned(parent)
    folder = tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-", dir=parent)
    _owners[folder] = os.getpid()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        del _owners[folder]


def _prefix() -> str:
    """Names this boot's PID namespace, outside which a process's number means nothing."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"cuda-build-ext-{boot}-{os.stat('/proc/self/ns/pid').st_ino}-"
    except OSError:
        return f"cuda-build-ext-{zlib.crc32(os.fsencode(platform.node()))}-"


def _remove_abandoned(parent: str) -> None:
    """Remove the folders of builds that were killed while no watchdog ran."""
    prefix = _prefix()
    for folder in Path(parent).glob(f"{prefix}[0-9]*-*"):
        with contextlib.suppress(OSError, ValueError):
            owner = folder.name.removeprefix(prefix).partition("-")[0]
            if folder.lstat().st_uid == os.getuid() and not psutil.pid_exists(int(owner)):
                shutil.rmtree(folder, ignore_errors=True)


def live_folders() -> list[str]:
    """The temporary folders that this process has now."""
    return [folder for folder, owner in _owners.copy().items() if owner == os.getpid()]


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
