"""Show how far a build is: a live bar on a terminal, and a heartbeat in logs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .._console.reporter import Reporter
from .._steps.step import Step

HEARTBEAT = 30  # seconds of silence; CI services end jobs that print nothing
Tick = Callable[[], None]


@dataclass(frozen=True)
class State:
    done: int
    total: int
    fraction: float
    elapsed: float
    left: float | None
    running: tuple[tuple[str, float], ...]  # each label, with its seconds so far


def state_of(steps: Sequence[Step], jobs: int, started: float, now: float) -> State:
    """The time left comes from the pace of the finished steps, weighed by their kind."""
    done = [step for step in steps if step.result]
    spent = {step: now - step.started for step in steps if step.started and not step.result}
    weight_done = sum(step.weight for step in done)
    left = None
    fraction = weight_done / sum(step.weight for step in steps)
    if weight_done >= 1:
        pace = sum(step.result.seconds for step in done if step.result) / weight_done
        needs = {
            step: max(pace * step.weight - spent.get(step, 0), spent.get(step, 0) / 3)
            for step in steps
            if not step.result
        }
        ends: dict[Step, float] = {}
        for step, seconds in needs.items():  # each is listed after those that it waits for
            ends[step] = seconds + max((ends.get(each, 0) for each in step.after), default=0)
        left = max(sum(needs.values()) / jobs, max(ends.values(), default=0))
    running = tuple((step.label, seconds) for step, seconds in spent.items())
    return State(len(done), len(steps), fraction, now - started, left, running)


def clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def summary(state: State) -> str:
    left = "" if state.left is None else f", about {clock(state.left + 1)} left"
    return f"{state.done}/{state.total} steps, {clock(state.elapsed)}{left}"


@contextlib.contextmanager
def showing(
    steps: Sequence[Step], jobs: int, reporter: Reporter, *, is_dumb: bool
) -> Iterator[Tick]:
    """Yields a function to call a few times a second."""
    started = time.monotonic()

    def state() -> State:
        return state_of(steps, jobs, started, time.monotonic())

    def beat() -> None:
        if time.monotonic() - max(started, reporter.last_spoke) >= HEARTBEAT:
            now = state()
            labels = [label for label, _ in now.running]
            more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
            reporter.info(f"{summary(now)}; running {', '.join(labels[:3])}{more}")

    if reporter.terminal is None or is_dumb:
        yield beat
    else:
        from .progress_bar import live_bar

        with live_bar(reporter) as draw:
            yield lambda: draw(state())
