"""A step of a build, and its result."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

# How GCC, nvcc, Clang and a shell each report that a process under them got SIGKILL.
_KILLED = re.compile(
    r"Killed signal terminated|died due to signal 9|unable to execute command: Killed|^Killed$",
    re.MULTILINE,
)


@dataclass
class StepResult:
    """What a worker sends back."""

    status: int = 0
    output: str = ""
    commands: list[Sequence[str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # for verbose output
    notices: list[str] = field(default_factory=list)  # for every user
    follow_up: CompileSteps | None = None  # further steps, which this one has worked out
    retry_without_fast_path: bool = False  # the fast path may be at fault, and not the source
    launcher_failed: bool = False
    seconds: float = 0.0

    @property
    def was_killed(self) -> bool:
        """Whether the kernel ended it or a process under it, as it does when memory runs out."""
        is_reported = self.status != 0 and _KILLED.search(self.output) is not None
        return is_reported or self.status in (-signal.SIGKILL, 128 + signal.SIGKILL)


@dataclass(eq=False)
class Step:
    """One piece of work, which runs in a process of its own."""

    label: str
    # Called with a CommandRunner. It is pickled for a worker, which can import only this package
    # and the standard library.
    action: Callable[[Any], CompileSteps | None]
    after: tuple[Step, ...] = ()
    weight: float = 1.0  # its usual time, where parsing a tree-shaken source takes 1
    memory: int = 256 * 1024**2  # the bytes that each of its threads may take
    max_threads: int = 0  # how many it can use, if its command takes a number of threads
    is_remote: bool = False  # it mostly waits for a cluster, if there is one

    # The scheduler keeps the rest up to date. Times are by time.monotonic().
    chain: float = 0.0  # the weight of the longest chain of steps that waits for it
    runs_alone: bool = False
    cpus: int = 1
    added: float = 0.0
    started: float = 0.0
    result: StepResult | None = None

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == 0


@dataclass(frozen=True)
class CompileSteps:
    """The steps that make one object, each after those that it waits for."""

    steps: tuple[Step, ...]
    depfiles: tuple[str, ...] = ()
