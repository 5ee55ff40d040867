"""Ask a program a question."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from .._config.environment import Environment

_COMPILER_CACHES = ("ccache", "sccache", "distcc", "icecc")


@dataclass(frozen=True)
class CapturedOutput:
    ok: bool
    text: str  # both streams, or why it couldn't run

    @property
    def last_line(self) -> str:
        return (self.text.strip().splitlines() or ["it printed nothing"])[-1]


def run_capture(
    argv: Sequence[str], environment: Environment, timeout: float = 60, folder: str | None = None
) -> CapturedOutput:
    try:
        done = subprocess.run(
            argv,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**environment.for_compilers(), "LC_ALL": "C"},
            timeout=timeout,
            check=False,
        )
    except OSError as error:
        return CapturedOutput(False, error.strerror or str(error))
    except subprocess.TimeoutExpired:
        return CapturedOutput(False, f"it gave no answer in {timeout:g} s")
    return CapturedOutput(done.returncode == 0, done.stdout.decode("utf-8", "surrogateescape"))


def is_compiler_cache(path: str) -> bool:
    return os.path.basename(os.path.realpath(path)) in _COMPILER_CACHES


def search_path(environment: Environment) -> list[str]:
    return [each for each in (environment.get("PATH") or os.defpath).split(os.pathsep) if each]


def find_programs(name: str, environment: Environment) -> list[str]:
    """Every program of this name on PATH, less the links by which a compiler cache poses as it."""
    if os.path.dirname(name):
        candidates = [name]
    else:
        candidates = [os.path.join(folder, name) for folder in search_path(environment)]
    return [
        os.path.abspath(path)
        for path in candidates
        if os.path.isfile(path) and os.access(path, os.X_OK) and not is_compiler_cache(path)
    ]
