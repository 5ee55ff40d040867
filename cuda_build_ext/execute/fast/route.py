"""Lay out the steps of the fast path for one source. docs/fast-path.md explains them."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from functools import partial
from pathlib import Path

from ...probe.process import ask
from ...values.commands import Compile, Plan
from ...values.environment import Environment
from .. import plain
from ..cache.store import digest_of
from ..steps import Route, Step
from . import actions, support, verify
from .dry_run import NvccSteps, UnexpectedStepsError, parse_dry_run, value_after
from .job import Job


class NotFastError(Exception):
    """This source is to be compiled the plain way. The message says why."""


@functools.cache
def fast_path_version() -> str:
    """Changes with this folder's code, so that a mended fault leaves nothing in the cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of(b"".join(path.read_bytes() for path in sources))[:16]


def fast_route(
    compile: Compile,
    plan: Plan,
    binary: str,
    folder: str,
    environment: Environment,
    step_cache: tuple[str, str] | None,
    *,
    compare: bool,
) -> Route:
    if why := support.objection(compile):
        raise NotFastError(why)
    framework, toolkit = plan.framework, compile.toolkit
    headers = framework.shortenable_headers if framework else ""
    if toolkit is None and not (headers and _mentions_folder(compile, headers, plan.root)):
        raise NotFastError("it doesn't use torch's headers")
    library_includes = [*compile.compiler.include_dirs, sysconfig.get_path("include")]
    if toolkit is not None:
        library_includes += [*toolkit.include_dirs, *toolkit.system_include_dirs]
    job = Job(
        source=compile.source,
        folder=folder,
        object=os.path.join(folder, plain.OBJECT),
        torch_include=headers,
        torch_libraries=framework.library_dirs if framework else (),
        library_includes=(*library_includes, *(framework.cuda_include_dirs if framework else ())),
        step_cache=None if compare else step_cache,
    )
    command = plain.command(compile, plan.root, folder)
    if toolkit is None:
        return _cxx_route(job, command, compare=compare)
    try:
        return _cuda_route(job, command, binary, plan.root, environment, compare=compare)
    except UnexpectedStepsError as why:
        raise NotFastError(why) from None


def _mentions_folder(compile: Compile, folder: str, root: str) -> bool:
    included = (os.path.join(root, flag[2:]) for flag in compile.flags if flag.startswith("-I"))
    return os.path.abspath(folder) in map(os.path.abspath, included)


def _cxx_route(job: Job, command: list[str], *, compare: bool) -> Route:
    steps = [Step(job.source, partial(actions.compile_cxx, job, command))]
    if compare:
        action = partial(verify.compare_cxx, job, command)
        steps.append(Step(f"{job.source} (verify)", action, tuple(steps)))
    return Route(tuple(steps), (job.depfile("host"),), (1,) if compare else ())


def _cuda_route(
    job: Job, command: list[str], binary: str, root: str, environment: Environment, *, compare: bool
) -> Route:
    nvcc = _dry_run(
        [*command, "--keep", "--keep-dir", job.folder, "-o", job.object], root, environment
    )
    module_id = value_after(nvcc.cudafe, "--module_id_file_name")
    first: tuple[Step, ...] = ()
    if compare:
        action = partial(verify.compile_plain, job, command, module_id)
        first = (Step(f"{job.source} (plain, to verify)", action),)
    else:
        Path(module_id).write_text(_module_id(binary, job.source))

    def step(name: str, action: partial[None], *after: Step) -> Step:
        return Step(f"{job.source} ({name})", action, after)

    front_end = step("front end", partial(actions.host_front_end, job, nvcc), *first)
    # The host code includes the launch stubs that one of the device passes writes.
    stub = os.path.join(job.folder, value_after(nvcc.cudafe, "--stub_file_name"))
    ptx_steps, device_steps, stub_step = [], [], None
    for number, each in enumerate(nvcc.device_passes):
        action = partial(actions.make_ptx, job, nvcc, number)
        ptx_steps.append(ptx := step(value_after(each.cicc, "-arch"), action, *first))
        if value_after(each.cicc, "--stub_file_name") == stub:
            stub_step = ptx
        for ptxas in each.ptxas:
            action = partial(actions.make_cubin, job, nvcc, number, ptxas)
            device_steps.append(step(f"ptxas {ptxas[1]}", action, ptx))
    if stub_step is None:
        raise UnexpectedStepsError("no device pass writes the launch stubs")
    host = step("host", partial(actions.compile_host, job, nvcc), front_end, stub_step)
    others = [each for each in ptx_steps if each is not stub_step]
    steps = [*first, front_end, stub_step, host, *others, *device_steps]
    steps.append(step("assemble", partial(actions.assemble, job, nvcc), *steps))
    if compare:
        steps.append(step("verify", partial(verify.compare_cuda, job, nvcc), steps[-1]))
    passes = ["host", *map(str, range(len(nvcc.device_passes)))]
    return Route(tuple(steps), tuple(map(job.depfile, passes)), (1,) if compare else ())


def _dry_run(command: list[str], root: str, environment: Environment) -> NvccSteps:
    answer = ask([*command, "--dryrun", "-Wno-deprecated-gpu-targets"], environment, folder=root)
    if not answer.ok:
        raise UnexpectedStepsError(answer.last_line)
    return parse_dry_run(answer.text)


def _module_id(binary: str, source: str) -> str:
    """It tells apart the file-local names of a binary's sources, in the form that nvcc's has.

    nvcc's own comes from the front end, which every device pass would have to wait for, and
    depends on the project's folder.
    """
    name = re.sub(r"\W", "_", os.path.basename(source), flags=re.ASCII)
    digest = digest_of([binary, source])
    return f"_{digest[:8]}_{len(name)}_{name}_{digest[8:16]}"
