"""The lock under which one process builds a library, while the others wait for it."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

# A POSIX lock doesn't keep a process's own builds apart. This does, by process ID and build.
_holders: dict[tuple[int, str], BuildLock] = {}


class BuildLock:
    """A lock that is polled, so that a build that waits for it can time out and holds up no other.

    It is a POSIX lock, because a forked child doesn't inherit one. With `flock`, such a child would
    keep the lock after the builder died. It only saves work, so where there can be no lock, as on a
    read-only disk, everyone gets it.
    """

    def __init__(self, build_id: str, path: Path | None) -> None:
        self.holder = ""  # the other process that had the lock at the last try
        self._key = (os.getpid(), build_id)
        self._path = path
        self._file: int | None = None

    def acquire(self) -> bool:
        """Take the lock if it is free, and return whether it was."""
        if _holders.setdefault(self._key, self) is not self:
            return False
        if self._path is None:
            return True
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            if not _try_lock(self._file):
                holder = os.pread(self._file, 200, 0).decode(errors="replace").strip()
                self.holder = self.holder or holder or "another process"
                return False
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, f"process {os.getpid()} on {os.uname().nodename}\n".encode(), 0)
        except OSError:
            pass
        return True

    def close(self) -> None:
        """Release the lock, or stop waiting for it."""
        if self._file is not None:
            os.close(self._file)
        if _holders.get(self._key) is self:
            del _holders[self._key]


def _try_lock(file: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
