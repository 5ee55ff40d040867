"""A step of the graph, and what it has at hand while it runs in its own process."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .response_files import within_limits


@dataclass
class StepResult:
    status: int = 0
    output: str = ""
    commands: list[Sequence[str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # for verbose output
    # A failure that the way of compiling may have caused, and not the source.
    retry_without_fast_path: bool = False
    launcher_failed: bool = False
    started: float = 0.0  # by time.monotonic(), which all processes share
    seconds: float = 0.0

    @property
    def was_killed(self) -> bool:
        """Whether the kernel ended it or a process under it, as it does when memory runs out."""
        signs = (
            "Killed signal terminated",
            "died due to signal 9",
            "unable to execute command: Killed",
        )
        is_reported = (
            any(sign in self.output for sign in signs) or "\nKilled\n" in f"\n{self.output}"
        )
        return self.status in (-signal.SIGKILL, 137) or (self.status != 0 and is_reported)


class StepFailedError(Exception):
    """The step's `Result` says why."""


class CommandRunner:
    """Runs a step's commands, with no real shell: each argument arrives as it is."""

    def __init__(self, root: str, variables: Mapping[str, str]) -> None:
        self.root = root
        self.variables = dict(variables)
        self.result = StepResult()

    def run(
        self,
        argv: Sequence[str],
        *,
        capture: bool = False,
        folder: str | None = None,
        variables: Mapping[str, str] | None = None,
        watch: tuple[float, Callable[[], None]] | None = None,
    ) -> bytes:
        """With `capture`, standard output is returned and kept out of the step's output.

        `watch` is a number of seconds, and a check to make that often. It may raise.
        """
        self.result.commands.append(argv)
        try:
            process = subprocess.Popen(
                within_limits(argv, self.variables["TMPDIR"]),
                cwd=folder or self.root,
                env=variables or self.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if capture else subprocess.STDOUT,
            )
        except OSError as error:
            raise self.failure(f"{argv[0]}: {error.strerror}") from None
        stdout, stderr = _outputs(process, watch)
        self.result.output += (stderr if capture else stdout).decode("utf-8", "backslashreplace")
        if process.returncode != 0:
            self.result.status = process.returncode
            raise StepFailedError
        return stdout if capture else b""

    def failure(self, message: str) -> StepFailedError:
        self.result.status = 1
        self.result.output += message + os.linesep
        return StepFailedError()


def _outputs(
    process: subprocess.Popen[bytes], watch: tuple[float, Callable[[], None]] | None
) -> tuple[bytes, bytes]:
    try:
        while watch:
            try:
                return process.communicate(timeout=watch[0])
            except subprocess.TimeoutExpired:
                watch[1]()
        return process.communicate()
    finally:
        process.kill()


@dataclass(eq=False)
class Step:
    label: str
    # Pickled for the worker, which can import only this package and the standard library.
    action: Callable[[CommandRunner], object]
    after: tuple[Step, ...] = ()
    weight: float = 1.0  # its usual share of the time, where parsing a source is 1
    is_remote: bool = False  # it mostly waits for a cluster, if there is one
    started: float | None = None
    result: StepResult | None = None

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == 0


@dataclass(frozen=True)
class CompileSteps:
    """The steps that make one object. The last of them writes it."""

    steps: tuple[Step, ...]
    depfiles: tuple[str, ...]
    # The threads of each step that reads torch's headers whole, for the memory budget.
    whole_passes: tuple[int, ...] = ()


def run_command(argv: Sequence[str], runner: CommandRunner) -> None:
    runner.run(argv)
