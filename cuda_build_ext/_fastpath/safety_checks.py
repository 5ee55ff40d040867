"""Catch what shortening got wrong, and tell that from an error in the user's source."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .._model.cxx_names import TORCH_NAMESPACES
from .._steps.diagnostics import located_error
from .._steps.runner import CommandRunner, StepFailedError
from .context import FastContext

if TYPE_CHECKING:
    from .tree_shake import TreeShakeResult

_QUOTED = re.compile("\"([^\"]*)\"|'([^']*)'|\u2018([^\u2019]*)\u2019")
# Errors that a removed declaration can cause without being named.
_INDIRECT = re.compile(r"incomplete|operator|conver|static.assert|ambiguous|never |unused|-Werror")
_MISSING_DEFINITION = re.compile(
    r"used but never defined|declared .static. but never defined|delete-incomplete"
)
_MANGLED = re.compile(r"_Z(?:T[VISTH]|GV)?(N[KRO]*)?(?=\d)")
_TORCH_NAMESPACES = (*TORCH_NAMESPACES, "ska", "ska_ordered")


def note_removed(context: FastContext, pass_name: str, shortened: TreeShakeResult) -> None:
    removed = [*shortened.removed_names, *(f"::{name}" for name in shortened.global_names)]
    names = {"removed": removed, "missing": list(shortened.missing_names)}
    staged = Path(context.path(f"{pass_name}.names.part"))
    staged.write_text(json.dumps(names))
    staged.rename(context.path(f"{pass_name}.names"))


def _noted(context: FastContext, which: str) -> set[str]:
    notes = Path(context.folder).glob("*.names")
    return {name for note in notes for name in json.loads(note.read_text())[which]}


@contextmanager
def classify_failure(context: FastContext, runner: CommandRunner) -> Iterator[None]:
    """Mark a failure as doubtful, unless plain nvcc would plainly give it too."""
    try:
        yield
    except StepFailedError:
        output = context.with_real_paths(runner.result.output)
        runner.result.retry_without_fast_path = not _is_users_error(context, output)
        raise
    finally:
        runner.result.output = context.with_real_paths(runner.result.output)


def _is_users_error(context: FastContext, output: str) -> bool:
    if "set CUDA_BUILD_EXT_FAST=0" in output:
        return True
    first = located_error(output)
    if first is None or first["file"].startswith(context.folder) or ".stub.c" in first["file"]:
        return False
    missing = _noted(context, "missing")
    if not missing or "No such file" in first["says"] or first["says"].startswith("#error"):
        return True
    installed = tuple(
        os.path.abspath(each) + os.sep
        for each in (context.torch_include, *context.library_includes)
    )
    if os.path.abspath(first["file"]).startswith(installed) or _INDIRECT.search(first["says"]):
        return False
    quoted = " ".join(part for found in _QUOTED.findall(first["says"]) for part in found)
    return missing.isdisjoint(re.findall(r"\w+\b(?!::)", quoted))


def require_no_missing_definition(runner: CommandRunner) -> None:
    if _MISSING_DEFINITION.search(runner.result.output):
        raise runner.failure("a definition that this file needs was left out")


def require_complete(context: FastContext, runner: CommandRunner) -> None:
    """A body that was removed in error would leave an undefined symbol, found only at import."""
    removed = _noted(context, "removed")
    if not removed:
        return
    require_no_missing_definition(runner)
    suspects = {
        each for each in _symbols(runner, "-u", context.object) if _may_be_removed(each, removed)
    }
    libraries = [
        path
        for name in ("libc10*.so", "libtorch_python.so", "libtorch_cpu.so", "libtorch_*.so")
        for folder in context.torch_libraries
        for path in glob.glob(os.path.join(glob.escape(folder), name))
    ]
    for library in dict.fromkeys(libraries):
        if suspects:
            suspects.difference_update(_symbols(runner, "-D", "--defined-only", library))
    if suspects:
        raise runner.failure(f"torch's libraries don't define {min(suspects)}")


def _symbols(runner: CommandRunner, *arguments: str) -> list[str]:
    listing = runner.run(["nm", "-p", *arguments], capture=True).decode("latin-1")
    return [line.rpartition(" ")[2].partition("@")[0] for line in listing.splitlines()]


def _may_be_removed(symbol: str, removed: set[str]) -> bool:
    start = _MANGLED.match(symbol)
    if start is None:
        return False
    names: list[str] = []
    rest = symbol[start.end() :]
    while (length := re.match(r"\d+", rest)) and (start[1] or not names):
        names.append(rest[length.end() : length.end() + int(length[0])])
        rest = rest[length.end() + int(length[0]) :]
    if not start[1]:
        return f"::{names[0]}" in removed
    # Anything but a plain `E` here is a constructor, an operator or a template's member.
    return names[0] in _TORCH_NAMESPACES and (names[-1] in removed or not rest.startswith("E"))
