"""What the builds of one pool agree on about the cache: who does header work, and when to prune."""

from __future__ import annotations

import time
from pathlib import Path

from .._cache.store import Store
from .scheduler.task import Task

# Seconds. The task that makes a prefix may hang, and then the others must go on without it.
_LONGEST_HEADER_WORK = 60
_PRUNE_INTERVAL = 30  # seconds; pruning looks at every file in the cache


class SharedCache:
    """Keeps a batch of builds from repeating work. For a build on its own, it changes nothing."""

    def __init__(self, *, is_batch: bool = False) -> None:
        self.is_batch = is_batch
        self._makers: dict[str, Task] = {}  # by the key of the prefix that each is making
        self._released: set[str] = set()  # the keys that nobody waits for again
        self._to_prune: dict[Path, int] = {}  # each cache's size limit, by its directory
        self._last_prune = time.monotonic()

    def claim(self, prefix_key: str, task: Task) -> None:
        """Tell the other builds of a batch that this task is making a prefix."""
        if self.is_batch and prefix_key not in self._released:
            self._makers.setdefault(prefix_key, task)

    def release(self, prefix_key: str) -> None:
        """Tell the other builds that a prefix is stored, or won't be.

        If it isn't, they all go ahead. Waiting for one another in turn would leave the cores idle.
        """
        if self._makers.pop(prefix_key, None):
            self._released.add(prefix_key)

    def is_claimed(self, prefix_key: str) -> bool:
        """Return whether a prefix is worth waiting for."""
        maker = self._makers.get(prefix_key)
        return maker is not None and maker.seconds < _LONGEST_HEADER_WORK

    def prune(self, store: Store, limit: int) -> None:
        """Prune a cache: at once, or in a batch with the next of its regular prunes."""
        self._to_prune[store.top] = limit
        if not self.is_batch or time.monotonic() - self._last_prune > _PRUNE_INTERVAL:
            self.prune_now()

    def prune_now(self) -> None:
        """Carry out the prunes that were put off."""
        while self._to_prune:
            directory, limit = self._to_prune.popitem()
            Store(str(directory)).prune(limit)
        self._last_prune = time.monotonic()
