"""Lay out the steps that compile one source, and which of them wait for which.

A step's weight is its usual time, where parsing one tree-shaken translation unit takes 1.
"""

from __future__ import annotations

import os
import re
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .._build.compile import WHOLE_PASS_WEIGHT, compile_argv
from .._build.scheduler.step import (
    SHORT_PASS_MEMORY,
    WHOLE_PASS_MEMORY,
    CommandRunner,
    CompileSteps,
    Step,
)
from .._build.strategy import CompileJob
from .._cache.store import digest_of
from .._toolchain.flags import Trait, first_with
from . import cxx, device, host, safety_checks
from .context import HOST_PASS, FastContext, Variant
from .dry_run import DevicePass, NvccSteps, UnexpectedStepsError, parse_dry_run
from .header_owners import cuda_include_directories, find_directories
from .preprocess import preprocess_and_shake
from .verify import compare_cuda, compare_cxx, compile_plain

_MAX_PTXAS_THREADS = 8  # each takes memory

# A step's work. It is pickled, so it must be a module's function or a `partial` of one.
Action = Callable[[FastContext, CommandRunner], CompileSteps | None]


def fast_steps(
    job: CompileJob, *, verify: bool, keep_whole_because: str, variant: Variant | None = None
) -> CompileSteps:
    """Return the steps for a C++ source. For a CUDA source, return one that works out the rest."""
    context = replace(_make_context(job, verify, keep_whole_because), variant=variant)
    if job.command.toolkit is None:
        return cxx_steps(context, verify=verify)
    action = partial(_dry_run, context, job.extension, verify)
    # Its own work is slight, but the whole compile waits for it.
    return CompileSteps((Step(f"{context.source} (dry run)", action, weight=0.01, chain=100),))


def _make_context(job: CompileJob, verify: bool, keep_whole_because: str) -> FastContext:
    """Return what the workers need to know of a job. They can't be given the job itself."""
    command, framework = job.command, job.plan.framework
    launcher = job.launchers.for_steps(command) if job.launchers else None
    torch_include = framework.tree_shaken_headers if framework else ""
    return FastContext(
        source=command.source,
        argv=tuple(compile_argv(command, job.plan.root, job.directory)),
        directory=job.directory,
        headers=find_directories(command.compiler, command.toolkit, framework, torch_include),
        torch_libraries=framework.library_dirs if framework else (),
        installed_includes=(
            torch_include,
            *command.compiler.include_dirs,
            sysconfig.get_path("include"),
            *cuda_include_directories(command.toolkit, framework),
        ),
        step_cache=None if verify else job.step_cache,
        index_cache=job.step_cache[0] if job.step_cache else None,
        # A launcher's key is the preprocessed text, so that must not depend on our own cache.
        records_prefix=not launcher and job.restore_prefix(),
        launcher=launcher,
        has_debug_info=first_with(Trait.DEBUG_INFO, command.options) is not None,
        needs_same_bytes=verify or job.is_reproducible,
        is_verified=verify,
        keep_whole_because=keep_whole_because,
    )


@dataclass
class _Graph:
    """The steps of one source, as they are added. The last one must wait for all the others."""

    context: FastContext
    variables: dict[str, str] = field(default_factory=dict)  # those that nvcc sets for its tools
    steps: list[Step] = field(default_factory=list)

    def add(
        self,
        name: str,
        action: Action,
        *,
        after: Sequence[Step] = (),
        weight: float = 1,
        max_threads: int = 0,
        is_remote: bool = False,
        is_verification: bool = False,
    ) -> Step:
        """Add a step, and return it."""
        if weight >= WHOLE_PASS_WEIGHT:
            memory = WHOLE_PASS_MEMORY
        else:
            memory = int(SHORT_PASS_MEMORY * min(1, 2 * weight))
        run = _run_verification if is_verification else _run_action
        step = Step(
            f"{self.context.source} ({name})" if name else self.context.source,
            partial(run, action, self.context, self.variables),
            after=tuple(after),
            weight=weight,
            memory=memory,
            max_threads=max_threads,
            is_remote=is_remote,
        )
        self.steps.append(step)
        return step

    def add_comparison(self, action: Action) -> None:
        """Add the last step of `verify`."""
        last = self.steps[-1]
        self.add("verify", action, after=[last], weight=WHOLE_PASS_WEIGHT, is_verification=True)

    def finish(self, pass_names: Sequence[str]) -> CompileSteps:
        """Return the steps, with the depfiles of these passes."""
        depfiles = tuple(map(self.context.depfile, pass_names))
        has_listed_inputs = partial(safety_checks.has_listed_inputs, depfiles)
        return CompileSteps(tuple(self.steps), depfiles, has_listed_inputs)


def _run_action(
    action: Action, context: FastContext, variables: dict[str, str], runner: CommandRunner
) -> CompileSteps | None:
    """Run a step, after whose failure the build may try a plain compile."""
    runner.variables.update(variables)
    with safety_checks.classify_failure(context, runner):
        return action(context, runner)


def _run_verification(
    action: Action, context: FastContext, variables: dict[str, str], runner: CommandRunner
) -> None:
    """Run a step of `verify`. Its failure is final, since a plain compile would only hide it."""
    runner.variables.update(variables)
    runner.result.has_torch_headers = safety_checks.was_tree_shaken(context.directory)
    action(context, runner)


def cxx_steps(context: FastContext, *, verify: bool) -> CompileSteps:
    """Return the steps for a C++ source."""
    graph = _Graph(context)
    if context.launcher:
        shaken = graph.add("tree shake", cxx.preprocess_for_launcher, weight=0.4)
        graph.add("", cxx.compile_by_launcher, after=[shaken], is_remote=True)
    else:
        graph.add("", cxx.compile_locally, weight=1.4)
    if verify:
        graph.add_comparison(compare_cxx)
    return graph.finish([HOST_PASS])


def _dry_run(
    context: FastContext, extension: str, verify: bool, runner: CommandRunner
) -> CompileSteps:
    """Ask nvcc for its commands, and return the steps that run them. This runs in a worker."""
    outputs = ["--keep", "--keep-dir", context.directory, "-o", context.object]
    runner.result.may_be_strategys_fault = True
    runner.run([*context.argv, *outputs, "--dryrun", "-Wno-deprecated-gpu-targets"])
    listing = runner.result.output
    runner.result.output, runner.result.commands = "", []  # neither is of interest to the user
    try:
        nvcc = parse_dry_run(listing)
    except UnexpectedStepsError as error:
        raise runner.failure(str(error)) from None
    if not verify:  # `verify` takes plain nvcc's
        Path(nvcc.module_id_file).write_text(_module_id(extension, context.source))
    if context.variant:
        reason = context.variant.reason_to_refuse(nvcc)
        if reason:
            return _steps_without_variant(context, runner, nvcc, reason)
    return cuda_steps(context, nvcc, verify=verify)


def _judge_variant(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps
) -> CompileSteps | None:
    """Return the steps that compile the source again, if the variant's object won't do."""
    assert context.variant is not None
    reason = context.variant.reason_to_discard(context, runner, nvcc)
    return _steps_without_variant(context, runner, nvcc, reason) if reason else None


def _steps_without_variant(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, reason: str
) -> CompileSteps:
    assert context.variant is not None
    context.variant.note_reason(context, runner, reason)
    return cuda_steps(replace(context, variant=None), nvcc, verify=False)


def _module_id(extension: str, source: str) -> str:
    """Return a name that tells apart the file-local symbols of an extension's sources.

    It has the form of nvcc's own. But that comes from cudafe++, which every device pass would have
    to wait for, and it depends on the project's directory.
    """
    name = re.sub(r"\W", "_", os.path.basename(source), flags=re.ASCII)
    digest = digest_of([extension, source])
    return f"_{digest[:8]}_{len(name)}_{name}_{digest[8:16]}"


def cuda_steps(context: FastContext, nvcc: NvccSteps, *, verify: bool) -> CompileSteps:
    """Return the steps that run nvcc's commands for a CUDA source."""
    graph = _Graph(replace(context, is_relocatable=nvcc.is_relocatable), nvcc.variables)
    if verify:
        weight = WHOLE_PASS_WEIGHT * (len(nvcc.device_passes) + 1)
        plain = partial(compile_plain, nvcc=nvcc)
        graph.add("plain, to verify", plain, weight=weight, is_verification=True)

    if context.uses_sccache:
        _add_sccache_passes(graph, nvcc)
        _add_launched_host(graph, nvcc)
    elif context.launcher:
        _add_local_passes(graph, nvcc)
        _add_launched_host(graph, nvcc)
    else:
        host_inputs = _add_local_passes(graph, nvcc)
        graph.add("host", partial(host.compile_to_assembly, nvcc=nvcc), after=host_inputs)
        graph.add("assemble", partial(host.assemble, nvcc=nvcc), after=graph.steps, weight=0.05)

    if context.variant:
        graph.add("judge", partial(_judge_variant, nvcc=nvcc), after=graph.steps[-1:], weight=0.02)
    if verify:
        graph.add_comparison(partial(compare_cuda, nvcc=nvcc))
    return graph.finish([HOST_PASS, *(device_pass.name for device_pass in nvcc.device_passes)])


def _add_local_passes(graph: _Graph, nvcc: NvccSteps) -> tuple[Step, Step]:
    """Add nvcc's passes. Return the steps that write the host source and its stub file."""
    earlier = list(graph.steps)
    front_end = graph.add("front end", partial(host.run_front_end, nvcc=nvcc), after=earlier)
    cicc_steps = []
    for device_pass in nvcc.device_passes:
        make_ptx = partial(device.make_ptx, device_pass=device_pass)
        cicc = graph.add(device_pass.name, make_ptx, after=earlier)
        _add_ptxas(graph, device_pass, cicc)
        cicc_steps.append(cicc)
    return front_end, cicc_steps[0]


def _add_sccache_passes(graph: _Graph, nvcc: NvccSteps) -> None:
    """Add nvcc's passes, each as a local step that tree-shakes and a step that sccache runs."""
    shake = partial(preprocess_and_shake, argv=nvcc.preprocess, pass_name=HOST_PASS)
    shaken = graph.add("tree shake", shake, weight=0.4)
    cudafe = partial(host.run_front_end_by_sccache, nvcc=nvcc)
    front_end = graph.add("front end", cudafe, after=[shaken], weight=0.6, is_remote=True)
    for device_pass in nvcc.device_passes:
        name = device_pass.name
        shake = partial(preprocess_and_shake, argv=device_pass.preprocess, pass_name=name)
        shaken = graph.add(f"tree shake {name}", shake, weight=0.4)
        run_cicc = partial(device.run_cicc, device_pass=device_pass)
        # Here cicc has to wait for the front end's module id.
        cicc = graph.add(name, run_cicc, after=[shaken, front_end], weight=0.6, is_remote=True)
        _add_ptxas(graph, device_pass, cicc)


def _add_ptxas(graph: _Graph, device_pass: DevicePass, cicc: Step) -> None:
    """Add a step for each of a pass's real architectures."""
    for ptxas in device_pass.ptxas:
        may_use_threads = device.may_use_threads(graph.context, ptxas)
        graph.add(
            f"ptxas {ptxas[1]}",
            partial(device.make_cubin, ptx_file=device_pass.ptx_file, ptxas=ptxas),
            after=[cicc],
            weight=0.2,
            max_threads=_MAX_PTXAS_THREADS if may_use_threads else 0,
            is_remote=cicc.is_remote,
        )


def _add_launched_host(graph: _Graph, nvcc: NvccSteps) -> None:
    """Add the host compile for a launcher, which must wait for all device code."""
    join = partial(host.join_for_launcher, nvcc=nvcc)
    joined = graph.add("join", join, after=graph.steps, weight=0.1)
    graph.add("host", partial(host.compile_by_launcher, nvcc=nvcc), after=[joined], is_remote=True)
