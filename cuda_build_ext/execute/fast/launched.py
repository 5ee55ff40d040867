"""The host steps of the fast path when a launcher compiles. These run in worker processes."""

from __future__ import annotations

from collections.abc import Sequence

from .. import launch
from ..steps import Shell
from . import checks
from .actions import SHORTENED, preprocess
from .dry_run import NvccSteps, value_after
from .job import Job


def prepare_cxx(job: Job, command: Sequence[str], shell: Shell) -> None:
    *compiler, _, source = command
    with checks.blame(job, shell):
        preprocess(job, (*compiler, "-E", source, "-o", job.path(SHORTENED)), "host", shell)


def prepare_front_end(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        preprocess(job, nvcc.preprocess, "host", shell)
        job.make_portable(value_after(nvcc.preprocess, "-o"))


def front_end(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    """It writes the module id, as under nvcc: sccache sends no such file to a build server."""
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        job.launch_tool(shell, nvcc.cudafe, value_after(nvcc.preprocess, "-o"))


def host_compiler(nvcc: NvccSteps) -> list[str]:
    return [word for word in nvcc.host[:-3] if word != "-c"]


def prepare_host(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        shell.run(nvcc.fatbinary)
        command = [*host_compiler(nvcc), *job.macro_prefix_maps(), "-E", nvcc.host[-3]]
        shell.run([*command, "-o", job.path(SHORTENED)])


def compile_text(job: Job, compiler: Sequence[str], shell: Shell) -> None:
    assert job.launcher is not None
    with checks.blame(job, shell):
        job.make_portable(job.path(SHORTENED))
        launch.compile_text(job.launcher, compiler, job.path(SHORTENED), job.object, shell)
        checks.require_complete(job, shell)
