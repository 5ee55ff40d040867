"""Lay out the steps of the fast path for one source. docs/fast-path.md explains them."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from functools import partial
from pathlib import Path

from .._cache.keys import has_debug_info
from .._cache.store import digest_of
from .._config.environment import Environment
from .._model.plan import BuildPlan, CompileCommand
from .._model.toolchain import Launcher
from .._probe.process import run_capture
from .._steps import compile as plain
from .._steps.step import CompileSteps, Step
from . import actions, eligibility, launcher_actions, verify
from .context import FastContext
from .dry_run import NvccSteps, UnexpectedStepsError, parse_dry_run, value_after


class NotFastError(Exception):
    """This source is to be compiled the plain way. The message says why."""


@functools.cache
def fast_path_version() -> str:
    """Changes with this folder's code, so that a mended fault leaves nothing in the cache."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return digest_of(b"".join(path.read_bytes() for path in sources))[:16]


def fast_route(
    compile: CompileCommand,
    plan: BuildPlan,
    spec: str,
    folder: str,
    environment: Environment,
    step_cache: tuple[str, str] | None,
    launcher: Launcher | None,
    *,
    compare: bool,
) -> CompileSteps:
    if why := eligibility.objection(compile):
        raise NotFastError(why)
    framework, toolkit = plan.framework, compile.toolkit
    headers = framework.shortenable_headers if framework else ""
    if toolkit is None and not (headers and _mentions_folder(compile, headers, plan.root)):
        raise NotFastError("it doesn't use torch's headers")
    library_includes = [*compile.compiler.include_dirs, sysconfig.get_path("include")]
    if toolkit is not None:
        library_includes += [*toolkit.include_dirs, *toolkit.system_include_dirs]
    context = FastContext(
        source=compile.source,
        folder=folder,
        object=os.path.join(folder, plain.OBJECT),
        torch_include=headers,
        torch_libraries=framework.library_dirs if framework else (),
        library_includes=(*library_includes, *(framework.cuda_include_dirs if framework else ())),
        step_cache=None if compare else step_cache,
        launcher=launcher,
        has_debug_info=has_debug_info(compile),
    )
    command = plain.command(compile, plan.root, folder)
    if toolkit is None:
        return _cxx_route(context, command, compare=compare)
    try:
        return _cuda_route(context, command, spec, plan.root, environment, compare=compare)
    except UnexpectedStepsError as why:
        raise NotFastError(why) from None


def _mentions_folder(compile: CompileCommand, folder: str, root: str) -> bool:
    included = (os.path.join(root, flag[2:]) for flag in compile.flags if flag.startswith("-I"))
    return os.path.abspath(folder) in map(os.path.abspath, included)


def _cxx_route(context: FastContext, command: list[str], *, compare: bool) -> CompileSteps:
    if context.launcher:
        first = Step(
            f"{context.source} (shorten)",
            partial(launcher_actions.prepare_cxx, context, command),
            weight=0.4,
        )
        action = partial(launcher_actions.compile_text, context, command[:-2])
        last = Step(context.source, action, (first,), is_remote=True)
        return CompileSteps((first, last), (context.depfile("host"),))
    steps = [Step(context.source, partial(actions.compile_cxx, context, command))]
    if compare:
        action = partial(verify.compare_cxx, context, command)
        steps.append(Step(f"{context.source} (verify)", action, tuple(steps)))
    return CompileSteps(tuple(steps), (context.depfile("host"),), (1,) if compare else ())


def _cuda_route(
    context: FastContext,
    command: list[str],
    spec: str,
    root: str,
    environment: Environment,
    *,
    compare: bool,
) -> CompileSteps:
    nvcc = _dry_run(
        [*command, "--keep", "--keep-dir", context.folder, "-o", context.object], root, environment
    )
    module_id = value_after(nvcc.cudafe, "--module_id_file_name")
    first: tuple[Step, ...] = ()
    if compare:
        action = partial(verify.compile_plain, context, command, module_id)
        first = (Step(f"{context.source} (plain, to verify)", action),)
    else:
        Path(module_id).write_text(_module_id(spec, context.source))

    if context.shares_device_steps:
        action = partial(launcher_actions.prepare_front_end, context, nvcc)
        first = (_step(context, "shorten", action, weight=0.4),)
        action = partial(launcher_actions.front_end, context, nvcc)
        front_end = _step(context, "front end", action, *first, weight=0.6, is_remote=True)
    else:
        front_end = _step(
            context, "front end", partial(actions.host_front_end, context, nvcc), *first
        )
    has_module_id = (front_end,) if context.shares_device_steps else first
    passes = [
        _device_steps(context, nvcc, n, has_module_id) for n in range(len(nvcc.device_passes))
    ]
    # The host code includes the launch stubs that one of the device passes writes.
    stub = os.path.join(context.folder, value_after(nvcc.cudafe, "--stub_file_name"))
    stubs = [value_after(each.cicc, "--stub_file_name") for each in nvcc.device_passes]
    if stub not in stubs:
        raise UnexpectedStepsError("no device pass writes the launch stubs")
    passes.insert(0, passes.pop(stubs.index(stub)))
    steps = [*first, front_end, *passes[0][0]]
    if not context.launcher:
        action = partial(actions.compile_host, context, nvcc)
        steps.append(_step(context, "host", action, front_end, steps[-1], weight=0.6))
    steps += [each for to_ptx, _ in passes[1:] for each in to_ptx]
    steps += [each for _, to_cubins in passes for each in to_cubins]
    if context.launcher:  # it takes no `-S`, so the host half waits for the device code
        action = partial(launcher_actions.prepare_host, context, nvcc)
        steps.append(_step(context, "join", action, *steps, weight=0.1))
        action = partial(
            launcher_actions.compile_text, context, launcher_actions.host_compiler(nvcc)
        )
        steps.append(_step(context, "host", action, steps[-1], weight=0.6, is_remote=True))
    else:
        steps.append(
            _step(
                context, "assemble", partial(actions.assemble, context, nvcc), *steps, weight=0.05
            )
        )
    if compare:
        steps.append(
            _step(context, "verify", partial(verify.compare_cuda, context, nvcc), steps[-1])
        )
    names = ["host", *map(str, range(len(passes)))]
    return CompileSteps(tuple(steps), tuple(map(context.depfile, names)), (1,) if compare else ())


def _device_steps(
    context: FastContext, nvcc: NvccSteps, number: int, after: tuple[Step, ...]
) -> tuple[list[Step], list[Step]]:
    """Those that make one virtual target's PTX, and those that make machine code from it."""
    device, is_remote = nvcc.device_passes[number], context.shares_device_steps
    name = value_after(device.cicc, "-arch")
    if is_remote:
        action = partial(actions.prepare_device_text, context, nvcc, number)
        to_ptx = [_step(context, f"shorten {name}", action, weight=0.4)]
        action = partial(actions.compile_device_text, context, nvcc, number)
        to_ptx.append(_step(context, name, action, *to_ptx, *after, weight=0.6, is_remote=True))
    else:
        to_ptx = [_step(context, name, partial(actions.make_ptx, context, nvcc, number), *after)]
    to_cubins = []
    for ptxas in device.ptxas:
        action = partial(actions.make_cubin, context, nvcc, number, ptxas)
        label = f"ptxas {ptxas[1]}"
        to_cubins.append(_step(context, label, action, to_ptx[-1], weight=0.1, is_remote=is_remote))
    return to_ptx, to_cubins


def _step(
    context: FastContext,
    name: str,
    action: partial[None],
    *after: Step,
    weight: float = 1,
    is_remote: bool = False,
) -> Step:
    return Step(f"{context.source} ({name})", action, after, weight, is_remote)


def _dry_run(command: list[str], root: str, environment: Environment) -> NvccSteps:
    answer = run_capture(
        [*command, "--dryrun", "-Wno-deprecated-gpu-targets"], environment, folder=root
    )
    if not answer.ok:
        raise UnexpectedStepsError(answer.last_line)
    return parse_dry_run(answer.text)


def _module_id(spec: str, source: str) -> str:
    """It tells apart the file-local names of a binary's sources, in the form that nvcc's has.

    nvcc's own comes from the front end, which every device pass would have to wait for, and
    depends on the project's folder.
    """
    name = re.sub(r"\W", "_", os.path.basename(source), flags=re.ASCII)
    digest = digest_of([spec, source])
    return f"_{digest[:8]}_{len(name)}_{name}_{digest[8:16]}"
