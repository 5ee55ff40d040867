"""Make the error for a failed compile, link or write: what failed, its cause, and the fix."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .._binary.hints import DISK_FULL, MIXED_TOOLKIT, Diagnosis, diagnose
from .._cache.store import Store
from .._errors import BuildError, CompileError, MachineError
from .._plan.commands import BuildPlan, CompileCommand
from .._process import read_text
from .._toolchain.flags import Trait, values_with
from . import messages
from .._toolchain.mixed_toolkit import command_for_one_release
from .context import BuildContext
from .diagnostics import MissingHeader, first_error, located_error, missing_header
from .repair_session import RepairSession
from .repairs.table import Repair
from .scheduler.step import StepResult
from .state import ExtensionState, SourceState

_Error = TypeVar("_Error", bound=BuildError)

_LITTLE_SPACE = 1024**2  # bytes
_SUBMODULE_PATH = re.compile(r'^\s*path\s*=\s*"?(.+?)"?\s*$', re.MULTILINE)
# The system's own words, in a line that names no place in a source.
_MACHINE_FAULT = re.compile(
    r"Cannot allocate memory|memory exhausted|out of memory|bad_alloc|Too many open files"
    r"|Input/output error|Resource temporarily unavailable|Stale file handle|cannot execute"
)
_OUT_OF_MEMORY = Diagnosis(
    "there is too little memory", "free some memory, or raise the container's limit"
)


def compile_error(
    source: SourceState,
    failure: StepResult,
    plan: BuildPlan,
    repairs: RepairSession,
    context: BuildContext,
) -> BuildError:
    """Return the error for a source whose last attempt has failed."""
    notes = []
    if source.attempt.at_own_standard and source.last_failure:
        # The error at the raised standard comes first, since torch needs that standard.
        notes += _error_at_own_standard(failure, source.last_failure, plan)
        failure = source.last_failure
    notes += _repairs_note(source.attempt.repairs)
    cause = repairs.advice_for_compile(source, failure.output) or _known_cause(failure)
    if cause is MIXED_TOOLKIT and source.command.toolkit:
        cause = cause._replace(fix=command_for_one_release(source.command.toolkit, plan.framework))
    header = missing_header(failure.output)
    if header:
        cause = _why_missing(header, source.command, plan) or cause or _not_in_sdist(header, plan)
    activity = f"compiling {source.command.source} for {source.extension.name}"
    return _step_error(activity, failure, notes, cause, plan.root, context.store)


def link_error(
    state: ExtensionState, failure: StepResult, repairs: RepairSession, context: BuildContext
) -> BuildError:
    """Return the error for a failed link."""
    cause = repairs.advice_for_link(state, failure.output) or _known_cause(failure)
    notes = _repairs_note(state.repairs)
    return _step_error(f"linking {state.extension.name}", failure, notes, cause, "", context.store)


def _step_error(
    activity: str,
    failure: StepResult,
    notes: Sequence[str],
    cause: Diagnosis | None,
    root: str,
    store: Store | None,
) -> BuildError:
    """Return an error with a step's first diagnostic, the notes, the cause and the log's path."""
    if failure.was_killed:
        summary = f"{activity} was killed even when it ran alone"
        details = []
        cause = _OUT_OF_MEMORY
    else:
        summary = f"{activity} failed"
        details = first_error(failure.output)
        if not details:
            details = [f"it printed nothing, and exited with {failure.status}"]
        if _is_disk_full(failure):
            cause = DISK_FULL
            if "Traceback (most recent call last)" in failure.output:
                details = []  # our own code tripped over a file that was cut short
        details += notes
    if cause:
        details.append(f"cause: {cause.cause}")
    fix, log = cause.fix if cause else "", write_log(_transcript(failure), store)
    if cause in (_OUT_OF_MEMORY, DISK_FULL) or _is_machines_fault(failure):
        error = MachineError(summary, *details, fix=fix)
        error.log = log
        return error
    diagnostics = messages.parse(failure.output, messages.lines_in(root))
    return CompileError(
        summary, *details, fix=fix, output=failure.output, log=log, diagnostics=diagnostics
    )


def _is_machines_fault(failure: StepResult) -> bool:
    """Return whether a step failed for a reason that no edit to the sources would remove."""
    if failure.is_machines_fault:
        return True
    if located_error(failure.output):
        return False
    return _MACHINE_FAULT.search("\n".join(first_error(failure.output))) is not None


def _repairs_note(repairs: Sequence[Repair]) -> list[str]:
    if not repairs:
        return []
    return [f"with these repairs: {', '.join(repair.name for repair in repairs)}"]


def _error_at_own_standard(own: StepResult, raised: StepResult, plan: BuildPlan) -> list[str]:
    """Return a note with the error at the project's own standard, if that tells anything new."""
    own_error, raised_error = located_error(own.output), located_error(raised.output)
    if not (own_error and raised_error and plan.framework) or own_error[0] == raised_error[0]:
        return []
    path = Path(plan.root, own_error["file"])
    if path.is_relative_to(plan.framework.root):  # torch's headers refuse the older standard
        return []
    return [f"at the project's own -std: {own_error[0]}"]


def _known_cause(failure: StepResult) -> Diagnosis | None:
    """Return the cause of the first error, if its message is a known one."""
    lines = first_error(failure.output)
    if lines and "undefined reference" in lines[0]:  # a linker gives the reason further down
        return diagnose(failure.output)
    return diagnose("\n".join(lines))


def _transcript(result: StepResult) -> str:
    commands = "".join(f"$ {shlex.join(argv)}\n" for argv in result.commands)
    return f"{commands}\n{result.output}"


def write_log(text: str, store: Store | None) -> str:
    """Write a log to a new file, and return its path, or "" if that fails.

    The file lies outside the project, as pip removes its build directory. Pruning the cache
    removes old logs.
    """
    if store and store.prepare_directory(store.directory / "logs"):
        store.has_grown = True
        with contextlib.suppress(OSError):
            return _write_new_log(text, time.strftime("%Y%m%d-%H%M%S-"), store.directory / "logs")
    with contextlib.suppress(OSError):
        return _write_new_log(text, "cuda-build-ext-", None)
    return ""


def _write_new_log(text: str, prefix: str, directory: Path | None) -> str:
    handle, path = tempfile.mkstemp(prefix=prefix, suffix=".log", dir=directory)
    with os.fdopen(handle, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
    return path


# Missing files.


def with_submodule_cause(error: _Error, paths: Iterable[str]) -> _Error:
    """Return the error for missing files, with a cause and fix if they're in an empty submodule."""
    found = _empty_submodule(paths)
    if found is None:
        return error
    return type(error)(error.summary, *error.details, f"cause: {found.cause}", fix=found.fix)


def _why_missing(
    header: MissingHeader, command: CompileCommand, plan: BuildPlan
) -> Diagnosis | None:
    """Look at the disk for the reason why a header is missing."""
    torch = plan.framework
    if torch and torch.name == "torch" and header.name.startswith(("ATen/", "c10/", "torch/")):
        if not os.path.isfile(os.path.join(torch.tree_shaken_headers, "torch/extension.h")):
            return Diagnosis(
                f"the headers of {torch} are not installed in {torch.tree_shaken_headers}",
                "reinstall torch, or finish building it if it is a checkout",
            )
    searched = [os.path.dirname(header.includer), *values_with(Trait.SEARCH_PATH, command.options)]
    return _empty_submodule(os.path.join(plan.root, place, header.name) for place in searched)


def _not_in_sdist(header: MissingHeader, plan: BuildPlan) -> Diagnosis | None:
    """Blame the sdist for one of the project's own headers, if the project is an sdist."""
    if header.is_quoted and os.path.isfile(os.path.join(plan.root, "PKG-INFO")):
        return Diagnosis(
            f"this is an sdist, and its maintainer has probably left {header.name} out of it",
            "install it from the project's git URL",
        )
    return None


def _empty_submodule(paths: Iterable[str]) -> Diagnosis | None:
    """Name the git submodule that one of these paths leads into, if it was never checked out."""
    for given in paths:
        path = Path(os.path.abspath(given))
        for repository in path.parents:
            for name in _SUBMODULE_PATH.findall(read_text(repository / ".gitmodules")):
                if path.is_relative_to(repository / name) and _is_empty(repository / name):
                    cause = f"the git submodule {name} is empty"
                    return Diagnosis(cause, _submodule_fix(repository))
    return None


def _is_empty(directory: Path) -> bool:
    return all(entry.name == ".git" for entry in directory.glob("*"))


def _submodule_fix(repository: Path) -> str:
    update = "submodule update --init --recursive"
    if (repository / ".git").exists():
        return f"git -C {shlex.quote(str(repository))} {update}"
    return f"git clone --recursive the project; or in a clone of it, git {update}"


# A full disk.


def _is_disk_full(result: StepResult) -> bool:
    """Return whether a failed step lacked disk space. Some tools don't say so themselves."""
    if diagnose(result.output) is DISK_FULL:
        return True
    try:
        usage = shutil.disk_usage(tempfile.gettempdir())
    except OSError:
        return False
    return usage.free < min(_LITTLE_SPACE, usage.total)  # some file systems give 0 for both


@contextlib.contextmanager
def explaining_write_errors() -> Iterator[None]:
    """Turn a failed file operation in this block into a `BuildError`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # from no system call, but from the caller's code, such as a logger
            raise
        summary = f"the build can't write its files: {error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineError(summary, f"cause: {DISK_FULL.cause}", fix=DISK_FULL.fix) from error
        raise MachineError(summary) from error
