"""Run any number of builds in one thread, on one scheduler.

A build is a coroutine: a generator that adds steps to the scheduler, and yields while it waits. The
pool resumes it with each of its steps that finishes, and with None several times a second. To stop
a build, the pool closes it, and the build's `with` blocks remove what it has made.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .._log import Reporter
from . import progress
from .scheduler.queue import TICK, Budget, Scheduler
from .scheduler.step import Step
from .scheduler.task import Task
from .scheduler.worker import Workers
from .shared_cache import SharedCache

T = TypeVar("T")
Building = Generator[None, Step | None, T]  # a build that returns a `T`


@dataclass(eq=False)
class Slot(Generic[T]):
    """A build's place in a pool. In the end it has the build's result, or else its error."""

    pool: BuildPool
    task: Task
    is_done: bool = False
    result: T | None = None
    error: Exception | None = None

    def outcome(self) -> T:
        """Return the result of a build that is done, or raise its error."""
        if self.error is not None:
            raise self.error
        assert self.result is not None
        return self.result


class BuildPool:
    """The scheduler, the workers and the view of the cache that its builds share."""

    def __init__(self, budget: Budget, reporter: Reporter, *, is_batch: bool = False) -> None:
        self.workers = Workers()
        self.scheduler = Scheduler(self.workers, budget, reporter)
        self.cache = SharedCache(is_batch=is_batch)
        self._ranks = itertools.count()
        self._builds: dict[Task, tuple[Slot[Any], Building[Any]]] = {}
        self._next_tick = 0.0

    def start(
        self,
        name: str,
        build: Callable[[Slot[T]], Building[T]],
        timeout: float | None = None,
        memory_limit: int | None = None,
    ) -> Slot[T]:
        """Start a build, and run it until it first waits."""
        task = Task(name, next(self._ranks), timeout, memory_limit)
        slot: Slot[T] = Slot(self, task)
        self._builds[task] = (slot, build(slot))
        self.scheduler.tasks.append(task)
        self._resume(task, None)
        return slot

    def advance(self, timeout: float = TICK) -> None:
        """Wait up to this many seconds for a step to finish, and let the builds act."""
        step = self.scheduler.next_finished(timeout)
        if step is not None:
            self._resume(step.task, step)
        if time.monotonic() >= self._next_tick:
            self.scheduler.enforce_limits()
            for task in list(self._builds):
                self._resume(task, None)
            self._next_tick = time.monotonic() + TICK

    def close(self) -> None:
        """Stop every build, and leave no process running."""
        with contextlib.ExitStack() as cleanup:  # each part runs, even after a further interrupt
            cleanup.callback(self.cache.prune_now)
            cleanup.callback(self.workers.close)
            for task in list(self._builds):
                cleanup.callback(self._end, task)

    def _resume(self, task: Task, step: Step | None) -> None:
        slot, build = self._builds[task]
        if task.error is not None:
            slot.error = task.error
        else:
            try:
                build.send(step)
                return
            except StopIteration as returned:
                slot.result = returned.value
            except Exception as error:
                slot.error = error
        self._end(task)

    def _end(self, task: Task) -> None:
        slot, build = self._builds.pop(task)
        self.scheduler.tasks.remove(task)
        build.close()
        slot.is_done = True


def run_alone(
    name: str,
    build: Callable[[Slot[Any]], Building[T]],
    budget: Budget,
    reporter: Reporter,
    timeout: float | None = None,
    memory_limit: int | None = None,
) -> T:
    """Run one build in a pool of its own, show its progress, and return its result."""
    with contextlib.closing(BuildPool(budget, reporter)) as pool:
        slot: Slot[T] = pool.start(name, build, timeout, memory_limit)
        while not (slot.is_done or pool.scheduler.steps):  # it waits for another process
            pool.advance()
        if slot.is_done:
            return slot.outcome()
        with progress.showing(pool.scheduler, reporter, name) as show_progress:
            while not slot.is_done:
                show_progress()
                pool.advance()
            return slot.outcome()
