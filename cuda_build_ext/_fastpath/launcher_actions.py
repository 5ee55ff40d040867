"""The host steps of the fast path when a launcher compiles. These run in worker processes."""

from __future__ import annotations

from collections.abc import Sequence

from .._steps import launcher as launch
from .._steps.step import CommandRunner
from . import safety_checks
from .actions import SHORTENED, preprocess
from .context import FastContext
from .dry_run import NvccSteps, value_after


def prepare_cxx(context: FastContext, command: Sequence[str], runner: CommandRunner) -> None:
    *compiler, _, source = command
    with safety_checks.classify_failure(context, runner):
        preprocess(
            context, (*compiler, "-E", source, "-o", context.path(SHORTENED)), "host", runner
        )


def prepare_front_end(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        preprocess(context, nvcc.preprocess, "host", runner)
        context.make_portable(value_after(nvcc.preprocess, "-o"))


def front_end(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    """It writes the module id, as under nvcc: sccache sends no such file to a build server."""
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        context.launch_tool(runner, nvcc.cudafe, value_after(nvcc.preprocess, "-o"))


def host_compiler(nvcc: NvccSteps) -> list[str]:
    return [word for word in nvcc.host[:-3] if word != "-c"]


def prepare_host(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        runner.run(nvcc.fatbinary)
        command = [*host_compiler(nvcc), *context.macro_prefix_maps(), "-E", nvcc.host[-3]]
        runner.run([*command, "-o", context.path(SHORTENED)])


def compile_text(context: FastContext, compiler: Sequence[str], runner: CommandRunner) -> None:
    assert context.launcher is not None
    with safety_checks.classify_failure(context, runner):
        context.make_portable(context.path(SHORTENED))
        launch.compile_text(
            context.launcher, compiler, context.path(SHORTENED), context.object, runner
        )
        safety_checks.require_complete(context, runner)
