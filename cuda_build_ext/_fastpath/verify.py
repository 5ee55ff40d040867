"""The `verify` setting: compile the plain way as well, and compare the machine code."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from .._steps.step import CommandRunner, StepFailedError
from .actions import SHORTENED
from .assembly import differences
from .context import FastContext
from .dry_run import NvccSteps

_PLAIN = "plain"


def compile_plain(
    context: FastContext, command: Sequence[str], module_id: str, runner: CommandRunner
) -> None:
    """Runs first, and lends its module id to the fast steps, so that all names are the same."""
    folder = context.path(_PLAIN)
    os.makedirs(folder, exist_ok=True)
    # -cuda stops before the host compiler.
    phase = ["-cuda" if word == "-c" else word for word in command]
    runner.run([*phase, "--keep", "--keep-dir", folder, "-o", os.path.join(folder, "host.ii")])
    shutil.copyfile(os.path.join(folder, os.path.basename(module_id)), module_id)


def compare_cuda(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    created = next(word for word in nvcc.fatbinary if word.startswith("--create="))
    ours = Path(created.partition("=")[2])
    if ours.read_bytes() != Path(context.folder, _PLAIN, ours.name).read_bytes():
        raise runner.failure(_mismatch(context, "the device code"))
    *compiler, ours_text, _, _ = (word for word in nvcc.host if word != "-c")
    plain_text = os.path.join(context.folder, _PLAIN, os.path.basename(ours_text))
    _compare_host(context, compiler, ours_text, plain_text, runner)


def compare_cxx(context: FastContext, command: Sequence[str], runner: CommandRunner) -> None:
    *compiler, _, source = command
    whole = context.path("whole.ii")
    runner.run([*compiler, "-E", source, "-o", whole])
    _compare_host(context, compiler, context.path(SHORTENED), whole, runner)


def _compare_host(
    context: FastContext, compiler: Sequence[str], ours: str, plain: str, runner: CommandRunner
) -> None:
    """Unoptimised: GCC's inlining and registers vary with what else a file declares."""

    def assembly(text: str, level: str) -> str:
        # The last flag stops GCC from inferring noexcept, which it does in order of appearance.
        argv = [*compiler, level, "-g0", "-w", "-fnon-call-exceptions", "-S", text, "-o", "-"]
        return runner.run(argv, capture=True).decode("latin-1")

    try:
        level = "-O0"
        expected = assembly(plain, level)
    except StepFailedError:  # some intrinsics compile only when constants are propagated
        runner.result.status, runner.result.output, level = 0, "", "-Og"
        expected = assembly(plain, level)
    if changed := differences(assembly(ours, level), expected):
        raise runner.failure(_mismatch(context, f"the host code of {', '.join(changed[:3])}"))
    runner.result.remarks.append(f"verified {context.source}: both ways give the same machine code")


def _mismatch(context: FastContext, what: str) -> str:
    return (
        f"{context.source}: error: {what} differs between the fast path and a plain compile; "
        "set CUDA_BUILD_EXT_FAST=0, and please report this"
    )
