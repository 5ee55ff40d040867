"""Show how far a build is: a live bar on a terminal or in a notebook, and a heartbeat in logs."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from .._log import Reporter, escape_unencodable, is_notebook, write_message
from .scheduler.queue import Scheduler
from .scheduler.step import Step

HEARTBEAT = 30  # seconds of silence; CI services end jobs that print nothing
_BAR_WIDTH = 24
_MAX_ROWS = 8
_GREEN = "\x1b[32m"
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"
_NO_WRAP = "\x1b[?7l"
_WRAP = "\x1b[?7h"
_ERASE_LINE_ABOVE = "\x1b[A\x1b[2K"


@dataclass(frozen=True)
class Progress:
    """How far a build is at one moment. Times are in seconds."""

    done: int
    total: int
    fraction: float  # of the steps' weight
    elapsed: float
    left: float | None  # None until enough has finished for an estimate
    running: tuple[tuple[float, str], ...]  # each running step's time so far, and its label

    def __str__(self) -> str:
        return f"{self.done}/{self.total} steps, {times(self.elapsed, self.left)}"


def times(elapsed: float, left: float | None) -> str:
    """Describe the seconds so far, and those that are left if there is an estimate."""
    if left is None:
        return _clock(elapsed)
    return f"{_clock(elapsed)}, about {_clock(left + 1)} left"


def bar(fraction: float) -> str:
    """Return the inside of a bar that is filled this far."""
    return ("=" * round(fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH)


def measure(steps: Sequence[Step], jobs: int, started: float, now: float) -> Progress:
    """Return the progress of a build that runs these steps, `jobs` at a time."""
    done = [step for step in steps if step.result]
    spent = {step: now - step.started for step in steps if step.started and not step.result}
    weight_done = sum(step.weight for step in done)
    left = None
    if weight_done >= 1:
        pace = sum(step.result.seconds for step in done if step.result) / weight_done
        left = _seconds_left([step for step in steps if not step.result], spent, pace, jobs)
    return Progress(
        done=len(done),
        total=len(steps),
        fraction=weight_done / (sum(step.weight for step in steps) or 1),
        elapsed=now - started,
        left=left,
        running=tuple((seconds, step.label) for step, seconds in spent.items()),
    )


def _seconds_left(
    unfinished: Sequence[Step], spent: dict[Step, float], pace: float, jobs: int
) -> float:
    """Estimate the time left: the work shared among the jobs, or the longest chain if longer.

    `pace` is the seconds that the finished steps took for each unit of weight.
    """
    work = 0.0
    ends: dict[Step, float] = {}
    for step in unfinished:  # a step is listed after those that it waits for
        so_far = spent.get(step, 0)
        # A step that is overdue is taken to need a third as long again.
        remaining = max(pace * step.weight - so_far, so_far / 3)
        start = max((ends.get(earlier, 0) for earlier in step.after), default=0)
        ends[step] = start + remaining
        work += remaining
    return max([work / jobs, *ends.values()])


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


@contextlib.contextmanager
def showing(scheduler: Scheduler, reporter: Reporter, name: str) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the progress of the build with this name. Call it often."""
    started = time.monotonic()
    announcement = f"running steps, up to {scheduler.jobs} at a time"
    if scheduler.remote_jobs:
        announcement += f", and {scheduler.remote_jobs} on the cluster"
    reporter.detail(announcement)

    def current() -> Progress:
        jobs = scheduler.jobs + scheduler.remote_jobs
        return measure(scheduler.steps, jobs, started, time.monotonic())

    def heartbeat() -> None:
        if time.monotonic() - max(started, reporter.last_message_time) >= HEARTBEAT:
            progress = current()
            labels = [label for _, label in progress.running]
            more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
            reporter.info(f"{progress}; running {', '.join(labels[:3])}{more}")

    if reporter.terminal is not None:
        rows = _ProgressBar(reporter.terminal)
        with contextlib.closing(rows), reporter.redirected(rows.replace_with):
            yield lambda: rows.draw(current())
    elif reporter.screen is not None:
        line = StatusLine(reporter.screen)

        def draw() -> None:
            progress = current()
            line.show(f"compiling {name} [{bar(progress.fraction)}] {progress}")

        with contextlib.closing(line), reporter.redirected(line.replace_with):
            yield draw
            line.finish(f"compiled {name} in {_clock(time.monotonic() - started)}")
    else:
        yield heartbeat


class StatusLine:
    """One line that is written over and over.

    It needs only a carriage return. So it works in a notebook, and several processes that share a
    terminal don't erase one another's output.
    """

    def __init__(self, screen: IO[str]) -> None:
        self._screen = screen
        self._text = ""

    def show(self, text: str) -> None:
        """Put this text in the place of the last."""
        if not is_notebook(self._screen):
            text = text[: shutil.get_terminal_size().columns - 1]
        if text != self._text:
            write_message(f"\r{text.ljust(len(self._text))}", self._screen)
            self._text = text

    def replace_with(self, text: str) -> None:
        """Erase the line, and write text that stays."""
        erase = f"\r{' ' * len(self._text)}\r" if self._text else ""
        self._text = ""
        if erase or text:
            write_message(erase + text, self._screen)

    def finish(self, summary: str) -> None:
        """Leave a last line in a notebook, where an erased one would stay as an empty box."""
        if is_notebook(self._screen):
            self.replace_with(f"{summary}\n")

    def close(self) -> None:
        """Erase the line."""
        self.replace_with("")


class _ProgressBar:
    """A bar at the bottom of a terminal, with a row below it for each running step."""

    def __init__(self, terminal: IO[str]) -> None:
        self._terminal = terminal
        self._height = 0  # the lines that are on the screen now

    def draw(self, progress: Progress) -> None:
        """Draw the bar over the previous one."""
        lines = [f"[{_styled(bar(progress.fraction), _GREEN)}] {progress}"]
        for seconds, label in progress.running[:_MAX_ROWS]:
            lines.append(_styled(f"{_clock(seconds):>6}  {self._fitted(label)}", _DIM))
        if len(progress.running) > _MAX_ROWS:
            lines.append(_styled(f"        and {len(progress.running) - _MAX_ROWS} more", _DIM))
        # A line that wrapped would throw off the count of lines to erase.
        self.replace_with(_NO_WRAP + "".join(f"{line}\n" for line in lines) + _WRAP)
        self._height = len(lines)

    def replace_with(self, text: str) -> None:
        """Erase the bar, and write text that stays."""
        write_message(f"\r{_ERASE_LINE_ABOVE * self._height}{text}", self._terminal)
        self._height = 0

    def close(self) -> None:
        """Erase the bar."""
        self.replace_with("")

    def _fitted(self, label: str) -> str:
        """Return the printable characters of a label, cut at the start to fit in one row."""
        width = max(10, shutil.get_terminal_size().columns - 10)
        label = "".join(filter(str.isprintable, escape_unencodable(label, self._terminal)))
        return label if len(label) <= width else f"...{label[3 - width :]}"


def _styled(text: str, style: str) -> str:
    return text if os.environ.get("NO_COLOR") else f"{style}{text}{_RESET}"
