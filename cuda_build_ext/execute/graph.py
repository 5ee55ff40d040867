"""Run steps through ninja.

The ninja file holds only step numbers. Commands and paths travel beside it, so no text of a
user's is ever quoted for ninja or for a shell.
"""

from __future__ import annotations

import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import ninja

from ..values.errors import BuildError
from . import guard, worker
from .steps import Result, Step

_PYTHON = (sys.executable, "-I", "-S")


def run_graph(
    steps: Sequence[Step],
    jobs: int,
    scratch: str,
    context: tuple[str, Mapping[str, str]],
    on_done: Callable[[Step], None],
) -> None:
    """Run until all are done or one fails. `context` is the commands' folder and environment."""
    folder = Path(tempfile.mkdtemp(prefix="graph", dir=scratch))
    (folder / "context").write_bytes(pickle.dumps(context))
    for number, step in enumerate(steps):
        step.result = None
        (folder / f"{number}.step").write_bytes(pickle.dumps(step.action))
    (folder / "build.ninja").write_bytes(os.fsencode(_ninja_file(steps)))

    chatter = []
    with subprocess.Popen(
        [*_PYTHON, guard.__file__, scratch, _ninja_program(), "-j", str(jobs)],
        cwd=folder,
        env={name: value for name, value in context[1].items() if name != "MAKEFLAGS"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # it must outlive a signal to our process group
    ) as process:
        assert process.stdin and process.stdout
        try:
            for raw in process.stdout:
                line = raw.decode(errors="replace").strip()
                if line.startswith(worker.DONE):
                    number = int(line.removeprefix(worker.DONE))
                    steps[number].result = pickle.loads((folder / f"{number}.result").read_bytes())
                    on_done(steps[number])
                else:
                    chatter.append(line)
        except BaseException:
            process.stdin.close()
            process.stdout.read()
            raise
        status = process.wait()
    _account_for_the_rest(steps, folder, status, chatter, on_done)


def _account_for_the_rest(
    steps: Sequence[Step],
    folder: Path,
    status: int,
    chatter: list[str],
    on_done: Callable[[Step], None],
) -> None:
    crashed = any(line.startswith("Traceback") for line in chatter)
    for number, step in enumerate(steps):
        if step.result is None and (folder / f"{number}.started").exists() and not crashed:
            step.result = Result(status=-signal.SIGKILL)
            on_done(step)
    has_failure = any(step.result and step.result.status for step in steps)
    if not has_failure and not all(step.succeeded for step in steps):
        raise BuildError(f"ninja stopped with status {status}", *chatter[-8:])


def _ninja_file(steps: Sequence[Step]) -> str:
    command = shlex.join([*_PYTHON, worker.__file__]).replace("$", "$$")
    numbers = {step: number for number, step in enumerate(steps)}
    lines = ["rule step", f"  command = exec {command} $number", "  description = $number"]
    for step, number in numbers.items():
        inputs = " ".join(f"{numbers[each]}.result" for each in step.after if each in numbers)
        lines += [f"build {number}.result: step {inputs}", f"  number = {number}"]
    return "\n".join(lines) + "\n"


def _ninja_program() -> str:
    # With `pip install --target`, the package doesn't know where its program went.
    beside = Path(ninja.__file__).parents[1] / "bin"
    for folder in (ninja.BIN_DIR, str(beside), None):
        if folder != "" and (program := shutil.which("ninja", path=folder)):
            return program
    raise BuildError("the ninja program is missing", fix="pip install --force-reinstall ninja")
