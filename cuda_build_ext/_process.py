"""Run an executable or read a file to learn about the machine. A failure raises nothing."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ._environment import Environment


@dataclass(frozen=True)
class CapturedOutput:
    """Whether a command succeeded, and what it printed."""

    ok: bool
    text: str  # both streams, or why it couldn't run

    @property
    def last_line(self) -> str:
        lines = self.text.strip().splitlines()
        return lines[-1] if lines else "it printed nothing"


def run_capture(
    argv: Sequence[str], environment: Environment, timeout: float = 60, directory: str | None = None
) -> CapturedOutput:
    """Run a short command in the C locale. A failure to start, or a timeout, is not raised."""
    variables = {**environment.for_compilers(), "LC_ALL": "C"}
    # nvcc fails if TMPDIR is full or missing. `gettempdir` skips such a directory, as a build does.
    with contextlib.suppress(OSError):
        variables["TMPDIR"] = tempfile.gettempdir()
    try:
        done = subprocess.run(
            argv,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            timeout=timeout,
            check=False,
        )
    except OSError as error:
        return CapturedOutput(False, error.strerror or str(error))
    except subprocess.TimeoutExpired:
        return CapturedOutput(False, f"it gave no answer in {timeout:g} s")
    # On Windows, `os.fsdecode` would raise on the messages of a tool in another code page.
    text = done.stdout.decode(sys.getfilesystemencoding(), "surrogateescape")
    return CapturedOutput(done.returncode == 0, text)


def read_text(path: Path) -> str:
    """Return a file's text, or an empty string if it can't be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
