"""A step of a build, its result, and the runner with which it runs commands in a worker."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .task import Task

# The bytes that one compiler pass can take: over all of torch's headers, and over tree-shaken ones.
WHOLE_PASS_MEMORY = 3 * 1024**3
SHORT_PASS_MEMORY = 3 * 1024**3 // 2

# How GCC, nvcc, Clang and a shell each report that a process under them got SIGKILL.
_KILLED = re.compile(
    r"Killed signal terminated|died due to signal 9|unable to execute command: Killed|^Killed$",
    re.MULTILINE,
)


@dataclass
class StepResult:
    """The outcome of a step, which its worker sends back to the build."""

    status: int = 0
    output: str = ""
    commands: list[Sequence[str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # printed only in verbose output
    notices: list[str] = field(default_factory=list)  # always printed
    follow_up: CompileSteps | None = None  # further steps, which this one has worked out
    events: list[str] = field(default_factory=list)  # for the build's summary
    seconds: float = 0.0
    # What is known about a failure. `next_attempt` decides by these.
    launcher_failed: bool = False  # the launcher failed, and not the compiler
    may_be_strategys_fault: bool = False  # a plain compile might succeed
    would_repeat: bool = False  # its cause is the source, and not a full disk, say
    is_machines_fault: bool = False  # a command couldn't start, or a file couldn't be used
    has_torch_headers: bool = False  # the source was seen to include them

    @property
    def was_killed(self) -> bool:
        """Whether the step or a process under it got SIGKILL, as when memory runs out."""
        is_reported = self.status != 0 and _KILLED.search(self.output) is not None
        return is_reported or self.status in (-signal.SIGKILL, 128 + signal.SIGKILL)


@dataclass(eq=False)
class Step:
    """One piece of work, which runs in a process of its own."""

    label: str
    # The action is pickled for a worker, which can import only this package and the standard
    # library. It may return further steps.
    action: Callable[[CommandRunner], CompileSteps | None]
    after: tuple[Step, ...] = ()  # the steps that must succeed first
    weight: float = 1.0  # its usual time, where parsing a tree-shaken source takes 1
    memory: int = 256 * 1024**2  # the bytes that each of its threads may take
    max_threads: int = 0  # how many it can use, if its command takes a number of threads
    is_remote: bool = False  # it mostly waits for a cluster, if there is one

    # The scheduler keeps the rest up to date. Times are by time.monotonic().
    task: Task = field(init=False)
    chain: float = 0.0  # the weight of the longest chain of steps that waits for it
    runs_alone: bool = False  # it was killed once, so nothing else may run beside it
    cpus: int = 1
    added: float = 0.0
    started: float = 0.0
    result: StepResult | None = None

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == 0


@dataclass(frozen=True)
class CompileSteps:
    """The steps that make one object. Each is listed after the steps that it waits for."""

    steps: tuple[Step, ...]
    depfiles: tuple[str, ...] = ()  # where the steps list the files that they read
    # Returns whether the depfiles are complete. With it, the cache can start to hash the inputs
    # while the steps still run.
    has_listed_inputs: Callable[[], bool] | None = None


class StepFailedError(Exception):
    """Ends a step. Its `StepResult` says why."""


class CommandRunner:
    """Runs a step's commands in the project's directory, with no shell, and collects the result."""

    def __init__(self, root: str, variables: Mapping[str, str], threads: int) -> None:
        self.root = root
        self.variables = dict(variables)
        self.threads = threads  # how many the scheduler gave this step
        self.result = StepResult()
        self._background: list[int] = []

    def run(
        self,
        argv: Sequence[str],
        *,
        capture: bool = False,
        directory: str | None = None,
        variables: Mapping[str, str] | None = None,
        check_every: tuple[float, Callable[[], None]] | None = None,
    ) -> bytes:
        """Run one command, and raise `StepFailedError` if it fails.

        With `capture`, its standard output is returned, and is no part of the step's output.
        `check_every` is a number of seconds and a function to call that often, which may raise.
        """
        self.result.commands.append(argv)
        try:
            process = subprocess.Popen(
                argv,
                cwd=directory or self.root,
                env=variables or self.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if capture else subprocess.STDOUT,
            )
        except OSError as error:
            self.result.is_machines_fault = True
            raise self.failure(f"{argv[0]}: {error.strerror}") from None
        interval, check = check_every or (None, lambda: None)
        while True:
            try:
                stdout, stderr = process.communicate(timeout=interval)
                break
            except subprocess.TimeoutExpired:
                check()
        printed = stderr if capture else stdout
        self.result.output += printed.decode("utf-8", "backslashreplace")
        if process.returncode != 0:
            self.result.status = process.returncode
            raise StepFailedError
        return stdout if capture else b""

    def run_aside(self, argv: Sequence[str]) -> tuple[int, str, str]:
        """Run a command without changing the step's result. Return its status, stdout, stderr."""
        aside = CommandRunner(self.root, self.variables, self.threads)
        printed = b""
        with contextlib.suppress(StepFailedError):
            printed = aside.run(argv, capture=True)
        return aside.result.status, printed.decode("latin-1"), aside.result.output

    def in_background(self, work: Callable[[], object]) -> int:
        """Call `work` in a forked process, and return its id. Its failure is ignored."""
        pid = os.fork()
        if pid:
            self._background.append(pid)
            return pid
        try:
            work()
        finally:
            os._exit(0)

    def wait_for(self, pid: int) -> None:
        """Wait for one piece of work that `in_background` started."""
        self._background.remove(pid)
        os.waitpid(pid, 0)

    def wait_for_background(self) -> None:
        """Wait for all such work. Every step does so at its end."""
        while self._background:
            self.wait_for(self._background[-1])

    def failure(self, message: str) -> StepFailedError:
        """Record a failure that no command reported, and return an error to raise."""
        self.result.status = 1
        self.result.output += f"{message}\n"
        return StepFailedError()


def run_command(argv: Sequence[str], runner: CommandRunner) -> None:
    """Run one command. This is the action of the simplest kind of step."""
    runner.run(argv)
