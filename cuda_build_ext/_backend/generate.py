"""Run the command with which a declared extension generates sources or headers."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from setuptools.discovery import FlatLayoutPackageFinder

from .._config.declared import DeclaredExtension
from .._context import BuildContext
from .._model.errors import BuildError

_SHOWN_LINES = 20


def generate(declared: DeclaredExtension, context: BuildContext) -> None:
    """Run the command, if there is one, in the project's folder and without a shell."""
    if not declared.generate:
        return
    program, *arguments = declared.generate
    # Only this Python is sure to have the build requirements.
    argv = [sys.executable if program in ("python", "python3") else program, *arguments]
    what = f"{declared.name}: generate: {shlex.join(declared.generate)}"
    context.reporter.info(what)
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    except (OSError, ValueError) as error:
        raise BuildError(
            f"{what} can't be started: {error}",
            fix='name a program first, as in ["python", "tools/generate.py"]',
        ) from None
    output = os.fsdecode(done.stdout)
    if done.returncode:
        lines = output.strip().splitlines()[-_SHOWN_LINES:]
        raise BuildError(f"{what} exited with {done.returncode}", *lines)
    context.reporter.tool_output(output)


def hiding_generated_folders() -> AbstractContextManager[object]:
    """Keep package discovery from taking a top folder that a command just made for a package."""
    known = FlatLayoutPackageFinder.DEFAULT_EXCLUDE
    tops = (path for path in Path().iterdir() if path.is_dir() and path.name.isidentifier())
    new = [top.name for top in tops if top.name not in known and not any(top.rglob("*.py"))]
    excluded = (*known, *new, *(f"{name}.*" for name in new))
    return mock.patch.object(FlatLayoutPackageFinder, "DEFAULT_EXCLUDE", excluded)


def files_named(declared: DeclaredExtension) -> list[str]:
    """List the files that the command names, such as its script, which an sdist needs."""
    words = (part for word in declared.generate for part in (word, word.partition("=")[2]))
    return [os.path.normpath(word) for word in words if os.path.isfile(word)]
