"""Share this machine among many schedulers, as when ninja starts one of ours for each source.

A slot is one byte of a file, and whoever has locked that byte holds the slot. The kernel releases
the locks of a process that dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import struct
import tempfile

import psutil

from .step import Step

_MAX_SLOTS = 4096
_FLOCK = struct.Struct("hhqqi")  # Linux's `struct flock`: type, whence, start, length and process


class SharedSlots:
    """A number of slots, each of which stands for one CPU and a share of the memory."""

    def __init__(self, descriptor: int, first: int, count: int, memory: int | None) -> None:
        self._descriptor = descriptor
        self._slots = range(first, first + min(count, _MAX_SLOTS))
        self._memory = memory  # of one slot, or None if the user has chosen the number
        self._held: dict[Step, list[int]] = {}

    @classmethod
    def open(cls, jobs: int | None, cpus: int, memory: int) -> SharedSlots | None:
        """Join this user's other builds, or return None if there is no file to meet at.

        A number of `jobs` limits one command, so those slots are shared only within its session.
        """
        path = os.path.join(tempfile.gettempdir(), f"cuda_build_ext_slots_{os.geteuid()}")
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            return None
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            return None
        if jobs:
            return cls(descriptor, (os.getsid(0) + 1) * _MAX_SLOTS, jobs, None)
        return cls(descriptor, 0, cpus, max(memory // cpus, 1))

    def acquire(self, step: Step, threads: int) -> int:
        """Take slots for up to this many threads. Return how many may start, which can be none."""
        per_thread = math.ceil(step.memory / self._memory) if self._memory else 1
        per_thread = min(per_thread, len(self._slots))
        ours = {slot for slots in self._held.values() for slot in slots}
        taken: list[int] = []
        for slot in self._slots:
            if len(taken) < threads * per_thread and slot not in ours and self._lock(slot):
                taken.append(slot)
        granted = len(taken) // per_thread
        self._held[step] = taken[: granted * per_thread]
        self._unlock(taken[granted * per_thread :])
        if not granted and not ours and self._are_holders_stopped():
            return 1
        return granted

    def release(self, step: Step) -> None:
        """Give back a step's slots."""
        self._unlock(self._held.pop(step, []))

    def _lock(self, slot: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except OSError as error:  # on a file system that has no locks, every slot is free
            return not isinstance(error, (BlockingIOError, PermissionError))
        return True

    def _unlock(self, slots: list[int]) -> None:
        for slot in slots:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, slot)

    def _are_holders_stopped(self) -> bool:
        """Return whether only suspended builds hold slots, which could keep us waiting for ever."""
        statuses = set()
        for slot in self._slots:
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0)
            kind, _, _, _, holder = _FLOCK.unpack(
                fcntl.fcntl(self._descriptor, fcntl.F_GETLK, query)
            )
            if kind != fcntl.F_UNLCK:
                try:
                    statuses.add(psutil.Process(holder).status())
                except (psutil.Error, ValueError):
                    return False
        return statuses == {psutil.STATUS_STOPPED}
