"""The `verify` setting: compile the plain way as well, and compare the machine code."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..steps import Shell, StepFailedError
from .actions import SHORTENED
from .assembly import differences
from .dry_run import NvccSteps
from .job import Job

_PLAIN = "plain"


def compile_plain(job: Job, command: Sequence[str], module_id: str, shell: Shell) -> None:
    """Runs first, and lends its module id to the fast steps, so that all names are the same."""
    folder = job.path(_PLAIN)
    os.makedirs(folder, exist_ok=True)
    # -cuda stops before the host compiler.
    phase = ["-cuda" if word == "-c" else word for word in command]
    shell.run([*phase, "--keep", "--keep-dir", folder, "-o", os.path.join(folder, "host.ii")])
    shutil.copyfile(os.path.join(folder, os.path.basename(module_id)), module_id)


def compare_cuda(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    created = next(word for word in nvcc.fatbinary if word.startswith("--create="))
    ours = Path(created.partition("=")[2])
    if ours.read_bytes() != Path(job.folder, _PLAIN, ours.name).read_bytes():
        raise shell.failure(_mismatch(job, "the device code"))
    *compiler, ours_text, _, _ = (word for word in nvcc.host if word != "-c")
    plain_text = os.path.join(job.folder, _PLAIN, os.path.basename(ours_text))
    _compare_host(job, compiler, ours_text, plain_text, shell)


def compare_cxx(job: Job, command: Sequence[str], shell: Shell) -> None:
    *compiler, _, source = command
    whole = job.path("whole.ii")
    shell.run([*compiler, "-E", source, "-o", whole])
    _compare_host(job, compiler, job.path(SHORTENED), whole, shell)


def _compare_host(job: Job, compiler: Sequence[str], ours: str, plain: str, shell: Shell) -> None:
    """Unoptimised: GCC's inlining and registers vary with what else a file declares."""

    def assembly(text: str, level: str) -> str:
        # The last flag stops GCC from inferring noexcept, which it does in order of appearance.
        argv = [*compiler, level, "-g0", "-w", "-fnon-call-exceptions", "-S", text, "-o", "-"]
        return shell.run(argv, capture=True).decode("latin-1")

    try:
        level = "-O0"
        expected = assembly(plain, level)
    except StepFailedError:  # some intrinsics compile only when constants are propagated
        shell.result.status, shell.result.output, level = 0, "", "-Og"
        expected = assembly(plain, level)
    if changed := differences(assembly(ours, level), expected):
        raise shell.failure(_mismatch(job, f"the host code of {', '.join(changed[:3])}"))
    shell.result.remarks.append(f"verified {job.source}: both ways give the same machine code")


def _mismatch(job: Job, what: str) -> str:
    return (
        f"{job.source}: error: {what} differs between the fast path and a plain compile; "
        "set CUDA_BUILD_EXT_FAST=0, and please report this"
    )
