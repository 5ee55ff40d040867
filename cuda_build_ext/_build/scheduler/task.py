"""A task, which is one build among those that share a scheduler, and the limits on it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..._errors import BuildError, BuildTimeoutError, MemoryLimitError


@dataclass(eq=False)
class Task:
    """What the steps of one build have in common."""

    name: str
    rank: int = 0  # the steps of a task with a lower rank start first
    timeout: float | None = None  # seconds
    memory_limit: int | None = None  # bytes, for all of its processes together
    # Where its commands run, and with which environment variables.
    root: str = os.sep
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    # The scheduler keeps the rest up to date.
    started: float = field(default_factory=time.monotonic)
    seconds: float = 0.0  # its time so far, less the time in which it only waited for other tasks
    is_serial: bool = False  # its steps passed the memory limit together, so they now take turns
    error: BuildError | None = None  # why it must end

    def timeout_error(self, running: list[str]) -> BuildTimeoutError:
        """Return the error for a task that ran out of time during the steps with these labels."""
        details = [f"still running: {', '.join(running)}"] if running else []
        return BuildTimeoutError(
            f"{self.name} was not built within its timeout of {self.timeout:g} s",
            *details,
            fix="simplify the source, or raise the timeout",
        )

    def memory_error(self, label: str) -> MemoryLimitError:
        """Return the error for a task whose step with this label passed the limit by itself."""
        assert self.memory_limit is not None
        return MemoryLimitError(
            f"{self.name} needs more than its memory limit of {self.memory_limit >> 20} MiB",
            f"it passed the limit in: {label}",
            fix="simplify the source, or raise memory_limit",
        )
