"""Compile a CUDA source's device code: to PTX with cicc, and to machine code with ptxas."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .._build import launcher
from .._build.scheduler.step import CommandRunner
from .context import FastContext
from .dry_run import Argv, DevicePass, value_after
from .preprocess import preprocess_and_shake
from .step_cache import run_cached

_HEAVY_PTX_BYTES = 500_000


def make_ptx(context: FastContext, runner: CommandRunner, device_pass: DevicePass) -> None:
    """Preprocess, tree-shake and compile the source for one virtual architecture."""
    preprocess_and_shake(context, runner, device_pass.preprocess, device_pass.name)
    run_cicc(context, runner, device_pass)


def run_cicc(context: FastContext, runner: CommandRunner, device_pass: DevicePass) -> None:
    """Compile a device pass's translation unit to PTX and a stub file."""
    cicc, unit = device_pass.cicc, value_after(device_pass.preprocess, "-o")
    context.hide_directories(unit)
    module_id = Path(value_after(cicc, "--module_id_file_name")).read_bytes()
    outputs = [device_pass.ptx_file, value_after(cicc, "--stub_file_name")]
    run = partial(run_nvcc_tool, context, runner, unit)
    run_cached(context, runner, cicc, module_id + Path(unit).read_bytes(), outputs, run)
    if not context.is_verified:  # `verify` may run cicc again
        os.unlink(unit)


def make_cubin(context: FastContext, runner: CommandRunner, ptx_file: str, ptxas: Argv) -> None:
    """Assemble PTX for one real architecture."""
    if "-o" not in ptxas:  # the PTX is embedded as it is, and ptxas only checks it
        runner.run(ptxas)
        return
    ptx = Path(ptx_file).read_bytes()
    # The threads are added last, so that they are no part of the cache's key.
    thread_flags = []
    if runner.threads > 1 and may_use_threads(context, ptxas) and is_heavy(ptx):
        thread_flags.append(f"--split-compile={runner.threads}")

    def run(argv: Sequence[str]) -> None:
        run_nvcc_tool(context, runner, ptx_file, [*argv, *thread_flags])

    run_cached(context, runner, ptxas, ptx, [value_after(ptxas, "-o")], run)
    if context.variant:  # what `-Xptxas -v` prints isn't about the kernels that will run
        runner.result.output = ""


def may_use_threads(context: FastContext, ptxas: Argv) -> bool:
    """Return whether ptxas may get threads. They keep the code, but reorder a cubin's symbols."""
    if "-o" not in ptxas or context.needs_same_bytes or context.uses_sccache:
        return False
    return not any("split-compile" in argument for argument in ptxas)


def is_heavy(ptx: bytes) -> bool:
    """Return whether ptxas takes seconds over this PTX, and has several kernels to share out."""
    return len(ptx) > _HEAVY_PTX_BYTES and ptx.count(b".entry ") > 1


def run_nvcc_tool(
    context: FastContext, runner: CommandRunner, input_file: str, argv: Sequence[str]
) -> None:
    """Run cudafe++, cicc or ptxas: through sccache if the build has it, and otherwise directly."""
    if not (context.launcher and context.uses_sccache):
        runner.run(argv)
        return
    argv = _in_sccache_order(argv, input_file, runner.variables["PATH"])
    if context.has_debug_info and "--orig_src_path_name" in argv:
        # cicc's debug information records the real paths, and the directory in which it ran.
        launcher.run(context.launcher, argv, runner, runner.root)
    else:
        launcher.run(
            context.launcher, _with_relative_paths(context, argv), runner, context.directory
        )


def _in_sccache_order(argv: Sequence[str], input_file: str, search_path: str) -> list[str]:
    """Return the command as `/path/to/TOOL OPTIONS INPUT -o OUTPUT`.

    sccache finds the input by its distance from the end, wherever nvcc put it.
    """
    tool = shutil.which(argv[0], path=search_path) or argv[0]
    output_at = argv.index("-o") if "-o" in argv else len(argv)
    others = [*argv[1:output_at], *argv[output_at + 2 :]]
    options = [argument for argument in others if argument != input_file]
    return [os.path.realpath(tool), *options, input_file, *argv[output_at : output_at + 2]]


def _with_relative_paths(context: FastContext, argv: Sequence[str]) -> list[str]:
    """Return the command without this build's directories, which would be in sccache's key."""
    arguments = []
    for previous, argument in zip(["", *argv], argv, strict=False):
        if previous == "--orig_src_path_name":
            arguments.append(context.source)
        else:
            arguments.append(argument.removeprefix(context.directory + "/"))
    return arguments
