"""Run steps through ninja.

The ninja file holds only step numbers. Commands and paths travel beside it, so no text of a
user's is ever quoted for ninja or for a shell.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import ninja

from .._model.errors import BuildError
from . import watchdog, worker
from .step import Step, StepResult

_PYTHON = (sys.executable, "-I", "-S")
_TICK = 0.25  # seconds


class Jobs(NamedTuple):
    local: int
    remote: int = 0


def run_graph(
    steps: Sequence[Step],
    jobs: Jobs,
    scratch: str,
    context: tuple[str, Mapping[str, str]],
    on_done: Callable[[Step], bool],
    tick: Callable[[], bool],
) -> None:
    """Run until all are done or one fails. `context` is the commands' folder and environment.

    After a failure the running steps are waited for. They are ended, and left with no result,
    when `on_done` or `tick` returns False.
    """
    folder = Path(tempfile.mkdtemp(prefix="graph", dir=scratch))
    (folder / "context").write_bytes(pickle.dumps(context))
    for number, step in enumerate(steps):
        step.started = step.result = None
        (folder / f"{number}.step").write_bytes(pickle.dumps(step.action))
    (folder / "build.ninja").write_bytes(os.fsencode(_ninja_file(steps, jobs)))

    chatter = []
    was_stopped = False
    with (
        (folder / worker.STARTED).open("w+") as started,
        subprocess.Popen(
            [*_PYTHON, watchdog.__file__, scratch, _ninja_program(), "-j", str(sum(jobs))],
            cwd=folder,
            env={name: value for name, value in context[1].items() if name != "MAKEFLAGS"},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # it must outlive a signal to our process group
        ) as process,
    ):
        assert process.stdin and process.stdout
        try:
            for line in _lines(process.stdout):
                for number in map(int, started.read().split()):
                    steps[number].started = time.monotonic()
                goes_on = True
                if line is None:
                    goes_on = was_stopped or tick()
                elif line.startswith(worker.DONE):
                    number = int(line.removeprefix(worker.DONE))
                    result = pickle.loads((folder / f"{number}.result").read_bytes())
                    if not (was_stopped and result.status):
                        steps[number].result = result
                        goes_on = on_done(steps[number])
                else:
                    chatter.append(line)
                if not (goes_on or was_stopped):
                    was_stopped = True
                    with contextlib.suppress(BrokenPipeError):
                        process.stdin.write(b"!")
        except BaseException:
            process.stdin.close()
            process.stdout.read()
            raise
        status = process.wait()
    if not was_stopped:
        _account_for_the_rest(steps, status, chatter, on_done)


def _lines(pipe: IO[bytes]) -> Iterator[str | None]:
    """Each line as it comes, and None a few times a second and at the end."""
    pending, due = b"", 0.0
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while True:
            if selector.select(_TICK):
                if not (chunk := pipe.read(1 << 16)):
                    break
                *lines, pending = (pending + chunk).split(b"\n")
                yield from (line.decode(errors="replace").strip() for line in lines)
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK
                yield None
    yield None


def _account_for_the_rest(
    steps: Sequence[Step], status: int, chatter: list[str], on_done: Callable[[Step], bool]
) -> None:
    crashed = any(line.startswith("Traceback") for line in chatter)
    for step in steps:
        if step.result is None and step.started and not crashed:
            step.result = StepResult(status=-signal.SIGKILL)
            on_done(step)
    has_failure = any(step.result and step.result.status for step in steps)
    if not has_failure and not all(step.succeeded for step in steps):
        raise BuildError(f"ninja stopped with status {status}", *chatter[-8:])


def _ninja_file(steps: Sequence[Step], jobs: Jobs) -> str:
    command = shlex.join([*_PYTHON, worker.__file__]).replace("$", "$$")
    numbers = {step: number for number, step in enumerate(steps)}
    lines = ["rule step", f"  command = exec {command} $number", "  description = $number"]
    if jobs.remote:
        lines += [f"pool {name}\n  depth = {depth}" for name, depth in jobs._asdict().items()]
    for step, number in numbers.items():
        inputs = " ".join(f"{numbers[each]}.result" for each in step.after if each in numbers)
        lines += [f"build {number}.result: step {inputs}", f"  number = {number}"]
        if jobs.remote:
            lines.append(f"  pool = {'remote' if step.is_remote else 'local'}")
    return "\n".join(lines) + "\n"


def _ninja_program() -> str:
    # With `pip install --target`, the package doesn't know where its program went.
    beside = Path(ninja.__file__).parents[1] / "bin"
    for folder in (ninja.BIN_DIR, str(beside), None):
        if folder != "" and (program := shutil.which("ninja", path=folder)):
            return program
    raise BuildError("the ninja program is missing", fix="pip install --force-reinstall ninja")
