"""Keep what the builds of an `install` print off the terminal, where it would bury what matters.

Each call of a build backend writes a file in the command's scratch directory. `install` shows the
progress that it finds there, and joins the files into one log at the end. Our own messages, such as
repairs, go past these files: see `_stderr_forwarding.py`.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .._build import diagnostics, failures
from .._build.context import BuildContext
from .._errors import BuildError
from .._log import Reporter, write_message
from .._process import read_text

_SHOWN_LINES = 30  # of a failed build
_PROGRESS_SECONDS = 10
_PROGRESS_BYTES = 64 * 1024  # at the end of a file, which are searched for progress
_PROGRESS = re.compile(r"^\[ *\d+(?:/\d+|%)\] .{1,100}", re.MULTILINE)  # as ninja and make say it
_FAILED_TOOL = re.compile(r"^g?make\S*: \*\*\* |^ninja: build stopped|^CMake Error", re.MULTILINE)
_COMPILER_WARNING = re.compile(r"^\S.*[\d)]: warning(?: #[\w-]+)?:.*", re.MULTILINE)


# In a backend's process.


@contextlib.contextmanager
def capturing(directory: str) -> Iterator[None]:
    """Send all output to a file in this directory. If the block fails, print what says why."""
    path = Path(directory, f"{time.time_ns()}-{os.getpid()}.log")
    try:
        with _redirected(path):
            yield
    except BaseException as error:
        output = read_text(path)
        # A setup.py may go on after its make has failed, and our error is then not the first.
        if not _is_explained(error) or _FAILED_TOOL.search(output):
            write_message("".join(f"{line}\n" for line in excerpt(output)))
        raise


@contextlib.contextmanager
def _redirected(path: Path) -> Iterator[None]:
    """Point standard output and error at a file, for child processes too."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    _flush()
    with open(path, "ab") as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # the disk is full, or setup.py closed it
            stream.flush()


def _is_explained(error: BaseException | None) -> bool:
    """Return whether an error is ours, which has the compiler's first error in it, or wraps one."""
    if isinstance(error, SystemExit):  # as setuptools turns an error into its message
        error = error.__context__
    return isinstance(error, BuildError)


def excerpt(output: str) -> list[str]:
    """Return the lines of a failed build's output that are worth showing."""
    lines = output.splitlines()
    if len(lines) <= _SHOWN_LINES:
        return lines
    # Many builds ask git for a version, and go on without one in an sdist.
    lines = [line for line in lines if not line.startswith("fatal: not a git repository")]
    output = "\n".join(lines)
    for number, line in enumerate(lines):
        if line.startswith("CMake Error"):
            return lines[number : number + _SHOWN_LINES]
        if diagnostics.located_error(line):  # FindCUDA follows a compiler's error with its own
            break
    if diagnostics.has_error(output):
        # Our compiler launcher follows an error with its cause and its fix.
        advice = [line for line in lines if re.match(r" +(cause|fix): ", line)]
        return [*diagnostics.first_error(output), *dict.fromkeys(advice)]
    return lines[-_SHOWN_LINES:]


# In the process of `install`.


@contextlib.contextmanager
def showing_progress(directory: Path, reporter: Reporter) -> Iterator[None]:
    """During this block, repeat the latest step of a build by CMake, Meson or torch's builder."""
    has_ended = threading.Event()

    def show() -> None:
        while not has_ended.wait(_PROGRESS_SECONDS):
            for step in latest_steps(directory):
                reporter.notice(step)  # the reporter drops a line that it has printed before

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def latest_steps(directory: Path) -> list[str]:
    """Return the last line of progress in each of the files."""
    steps = []
    for path in sorted(directory.iterdir()):
        with open(path, "rb") as file:
            file.seek(max(0, path.stat().st_size - _PROGRESS_BYTES))
            steps += _PROGRESS.findall(file.read().decode(errors="replace"))[-1:]
    return steps


def keep(directory: Path, has_failed: bool, context: BuildContext) -> None:
    """Save the builds' output and say where it is, if the command failed or a compiler warned."""
    text = "".join(map(read_text, sorted(directory.iterdir())))
    warnings = len(set(_COMPILER_WARNING.findall(text)))
    if not (text and (has_failed or warnings)):
        return
    path = failures.write_log(text, context.store)
    if path:
        count = (
            f", with {warnings} compiler warning{'s' if warnings > 1 else ''}," if warnings else ""
        )
        context.reporter.notice(f"the build's output{count} is in {path}")
