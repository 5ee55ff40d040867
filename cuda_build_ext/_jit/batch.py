"""Build many requests in one pool, and hand each outcome to the caller as it comes.

The pool runs in a thread, so that builds go on, and limits hold, while the caller is busy.
The caller's own thread reads the programs, looks in the cache, and draws the progress.
"""

from __future__ import annotations

import atexit
import contextlib
import operator
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

from .._build import progress
from .._build.pool import Building, BuildPool, Slot
from .._build.scheduler.queue import TICK, Budget
from .._build.scheduler.step import WHOLE_PASS_MEMORY
from .._environment import read_environment
from .._errors import BuildError
from .._log import reporter_for, write_message
from .._signals import propagating_handler_errors
from .finding import Search
from .job import Probes
from .request import JitRequest
from .result import BuildResult

Program = TypeVar("Program")
Outcome = BuildResult | BuildError

# With no limit of its own, a program is stopped before the kernel would kill some process for it.
_SHARE_OF_FREE_MEMORY = 0.8
_SPARE_PROGRAMS = 2  # in the pool, beyond one for each job


def build_all(
    programs: Iterable[Program], to_request: Callable[[Program], JitRequest], *, show_progress: bool
) -> Generator[tuple[int, Outcome], None, None]:
    """Yield each program's position and outcome. Only a few programs are read ahead."""
    budget = Budget.measure(read_environment())
    display = _Display(operator.length_hint(programs), is_on=show_progress)
    with (
        contextlib.closing(display),
        contextlib.closing(_Builder(budget, display.write)) as builder,
    ):
        numbered, has_more, pending = enumerate(programs), True, 0
        while has_more or pending:
            has_room = has_more and pending < budget.max_jobs + _SPARE_PROGRAMS
            finished = builder.take(0 if has_room else TICK)
            if finished is not None:
                pending -= 1
                display.count(finished[1])
                yield finished
            elif has_room:
                following = next(numbered, None)
                has_more = following is not None
                if following is not None:
                    pending += 1
                    builder.submit(following[0], partial(to_request, following[1]))
            display.update()
        display.finish()


class _Builder:
    """A pool in a thread of its own, which is started for the first request that must be built."""

    def __init__(self, budget: Budget, write: Callable[[str], None]) -> None:
        self._budget = budget
        self._write = write
        self._submitted: queue.SimpleQueue[tuple[int, Search] | None] = queue.SimpleQueue()
        # An exception by itself has ended the thread.
        self._finished: queue.SimpleQueue[tuple[int, Outcome] | BaseException] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="cuda-build-ext", daemon=True)

    def submit(self, position: int, make_request: Callable[[], JitRequest]) -> None:
        """Answer a request from the cache, or else queue it."""
        outcome: Outcome | None
        with propagating_handler_errors():
            try:
                search = Search(make_request(), read_environment())
                outcome = search.cached_result()
            except Exception as error:
                outcome = _as_outcome(error)
        if outcome is not None:
            self._finished.put((position, outcome))
            return
        self._submitted.put((position, search))
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self.close)  # the caller may keep an unfinished iterator to the end

    def take(self, timeout: float) -> tuple[int, Outcome] | None:
        """Return a position and its outcome, or None if there is none within these seconds."""
        try:
            finished = self._finished.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(finished, BaseException):
            raise finished
        return finished

    def close(self) -> None:
        """Stop every build, and wait until its processes and files are gone."""
        self._is_closed = True
        self._submitted.put(None)  # wakes an idle thread
        # The garbage collector may close a dropped iterator in any thread, or as Python exits.
        may_wait = threading.current_thread() is not self._thread and not sys.is_finalizing()
        if may_wait and self._thread.is_alive():
            self._thread.join()
        atexit.unregister(self.close)

    def _run(self) -> None:
        reporter = reporter_for(verbose=False, quiet=True)
        try:
            with (
                reporter.redirected(self._write),
                contextlib.closing(BuildPool(self._budget, reporter, is_batch=True)) as pool,
            ):
                self._serve(pool)
        except BaseException as error:
            self._finished.put(error)

    def _serve(self, pool: BuildPool) -> None:
        """Take turns at starting a build and at advancing those that run, until this is closed."""
        probes = Probes()
        slots: dict[int, Slot[BuildResult]] = {}
        while not self._is_closed:
            if not slots or not self._submitted.empty():
                submitted = self._submitted.get()
                if submitted is None:
                    break
                position, search = submitted
                slots[position] = self._start(search, pool, probes)
            pool.advance(TICK if self._submitted.empty() else 0)
            for position in [position for position, slot in slots.items() if slot.is_done]:
                slot = slots.pop(position)
                outcome = _as_outcome(slot.error) if slot.error else slot.outcome()
                self._finished.put((position, outcome))

    def _start(self, search: Search, pool: BuildPool, probes: Probes) -> Slot[BuildResult]:
        def build(slot: Slot[Any]) -> Building[BuildResult]:
            with search.reporter.redirected(self._write):
                return (yield from search.build(probes, slot))

        request = search.request
        share = int(self._budget.resources.memory * _SHARE_OF_FREE_MEMORY)
        usual_limit = max(share, WHOLE_PASS_MEMORY)
        return pool.start(request.name, build, request.timeout, request.memory_limit or usual_limit)


def _as_outcome(error: Exception) -> BuildError:
    """Return an error for the caller to keep. Its traceback would keep a whole build in memory."""
    if isinstance(error, BuildError):
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)
    unexpected = BuildError(f"the program can't be built: {error!r}")
    unexpected.__cause__ = error
    return unexpected


class _Display:
    """A batch's progress: a bar on a terminal or in a notebook, and a heartbeat in a log."""

    def __init__(self, total: int, *, is_on: bool) -> None:
        self._total = total  # 0 if it is unknown
        self._done = self._failed = 0
        self._started = self._last_heartbeat = time.monotonic()
        self._reporter = reporter_for(verbose=False, quiet=not is_on)
        screen = self._reporter.screen
        self._line = progress.StatusLine(screen) if screen else None

    def count(self, outcome: Outcome) -> None:
        """Count an outcome, and make room for whatever the caller prints about it."""
        self._done += 1
        self._failed += isinstance(outcome, BuildError)
        self.write("")

    def write(self, text: str) -> None:
        """Print a message in place of the bar, which the next update draws again below it."""
        if self._line:
            self._line.replace_with(text)
        elif text:
            write_message(text)

    def update(self) -> None:
        """Show the present state. Call this several times a second."""
        if self._line and self._total:
            bar = progress.bar(min(self._done / self._total, 1))
            self._line.show(f"[{bar}] {self._text()}")
        elif self._line:
            self._line.show(self._text())
        elif time.monotonic() - self._last_heartbeat >= progress.HEARTBEAT:
            self._last_heartbeat = time.monotonic()
            self._reporter.info(self._text())

    def finish(self) -> None:
        """End the display of a batch that is complete."""
        if self._line:
            self._line.finish(self._text())

    def close(self) -> None:
        """Erase the bar."""
        self.write("")

    def _text(self) -> str:
        done, total, elapsed = self._done, self._total, time.monotonic() - self._started
        left = elapsed / done * (total - done) if 0 < done < total else None
        count = f"{done}/{total}" if total else str(done)
        failed = f", {self._failed} failed" if self._failed else ""
        return f"{count} programs{failed}, {progress.times(elapsed, left)}"
