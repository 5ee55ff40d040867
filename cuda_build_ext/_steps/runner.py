"""Run the commands of one step, and collect what they print."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence

from .step import StepResult


class StepFailedError(Exception):
    """Ends a step. Its `StepResult` says why."""


class CommandRunner:
    """Runs commands in the project's folder. No shell is used, so arguments arrive as they are."""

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
        folder: str | None = None,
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
                cwd=folder or self.root,
                env=variables or self.variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if capture else subprocess.STDOUT,
            )
        except OSError as error:
            raise self.failure(f"{argv[0]}: {error.strerror}") from None
        while True:
            try:
                stdout, stderr = process.communicate(timeout=check_every and check_every[0])
                break
            except subprocess.TimeoutExpired:
                assert check_every is not None
                check_every[1]()
        self.result.output += (stderr if capture else stdout).decode("utf-8", "backslashreplace")
        if process.returncode != 0:
            self.result.status = process.returncode
            raise StepFailedError
        return stdout if capture else b""

    def run_aside(self, argv: Sequence[str]) -> tuple[int, str, str]:
        """Run a command that has no say in the result. Returns its status, stdout and stderr."""
        aside, printed = CommandRunner(self.root, self.variables, self.threads), b""
        with contextlib.suppress(StepFailedError):
            printed = aside.run(argv, capture=True)
        return aside.result.status, printed.decode("latin-1"), aside.result.output

    def in_background(self, work: Callable[[], object]) -> None:
        """Do work that may fail unnoticed, in a copy of this process. The step waits for it."""
        if pid := os.fork():
            self._background.append(pid)
            return
        try:
            work()
        finally:
            os._exit(0)

    def wait_for_background(self) -> None:
        while self._background:
            os.waitpid(self._background.pop(), 0)

    def failure(self, message: str) -> StepFailedError:
        """Record a failure that no command reported. The caller raises what is returned."""
        self.result.status = 1
        self.result.output += f"{message}\n"
        return StepFailedError()


def run_command(argv: Sequence[str], runner: CommandRunner) -> None:
    """The action of a step that is one command."""
    runner.run(argv)
