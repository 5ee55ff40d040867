"""Compile deferred kernels ahead of their use, and count those that are ready."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .._binary.elf import Elf
from .._build.context import BuildContext
from .._build.pool import Building, Slot, run_alone
from .._build.scheduler.step import WHOLE_PASS_MEMORY, Step
from .._errors import BuildError, CompileError
from .._files import temporary_directory
from .._log import Reporter
from .._toolchain.architectures import Arch, format_list
from .bundle import WHOLE, Bundle, Kernel, bundle_in
from .compiler import compile_into
from .kernel_store import KernelDirectory, KernelStore
from .toolkit import find_tools, release_of

# Each run of cicc parses the whole source, so kernels are compiled in batches. Larger ones would
# save little more, and take more memory.
_MAX_BATCH = 32
_BATCHES_PER_JOB = 3  # so that no core waits long for the last one


def built_gpus(bundle: Bundle) -> list[Arch]:
    """List the GPUs for which a library's sources have an image of their own."""
    targets = [target for digest in bundle.digests for target in bundle.source(digest).targets]
    return sorted({Arch(*target.arch.capability) for target in targets})


def all_kernels(bundle: Bundle, gpus: Iterable[Arch]) -> list[Kernel]:
    """List every kernel that a library has for each of these GPUs."""
    kernels = []
    for gpu in gpus:
        for digest in bundle.digests:
            source = bundle.source(digest)
            if source.target_for(gpu):
                kernels += [Kernel(digest, gpu, number) for number in range(len(source.kernels))]
    return kernels


def readiness(file: Elf, library: str, context: BuildContext) -> dict[str, object]:
    """Return what `inspect` reports on a library's deferred kernels."""
    bundle = bundle_in(file, library)
    assert bundle is not None
    store = KernelStore(bundle, context.settings)
    sources = list(map(bundle.source, bundle.digests))
    ready = {}
    for gpu in sorted({*built_gpus(bundle), *(Arch(*gpu.arch.capability) for gpu in context.gpus)}):
        ready[str(gpu)] = sum(_is_ready(store, kernel) for kernel in all_kernels(bundle, [gpu]))
    return {
        "kernels": sum(len(source.kernels) for source in sources),
        "ready": ready,
        "cuda": release_of(sources[0].nvcc_version),
    }


def _is_ready(store: KernelStore, kernel: Kernel) -> bool:
    """Return whether a kernel can be used with no compiler."""
    fatbin = store.find(kernel)
    if fatbin == b"":
        fatbin = store.find(replace(kernel, number=WHOLE))
    return fatbin is not None


def require_code_for(bundle: Bundle, gpu: Arch) -> None:
    """Raise `BuildError` if no kernel of a library can be compiled for a GPU."""
    if not any(bundle.source(digest).target_for(gpu) for digest in bundle.digests):
        raise BuildError(
            f"{bundle.library} was built for {format_list(built_gpus(bundle))}, and not for {gpu}",
            fix=f"install its package again, with TORCH_CUDA_ARCH_LIST={gpu}",
        )


def warm(
    store: KernelStore, wanted: Iterable[Kernel], context: BuildContext, jobs: int | None
) -> tuple[Path, int]:
    """Make these kernels ready. Return the directory that has them, and how many were compiled."""
    bundle = store.bundle
    destination = _destination(store, context)
    kernels = sorted(set(wanted))
    # Where the host uses a device variable, the whole source is needed in any case.
    wholes = {
        replace(kernel, number=WHOLE)
        for kernel in kernels
        if kernel.number == WHOLE or bundle.source(kernel.digest).names_variables
    }
    steps = _put(store, sorted(wholes), destination, context, jobs)
    steps |= _put(store, kernels, destination, context, jobs)
    wholes = {replace(each, number=WHOLE) for each in kernels if destination.read(each) == b""}
    steps |= _put(store, sorted(wholes), destination, context, jobs)
    # A failure is raised only now, so that all other kernels are ready.
    for step in steps:
        if step.result and not step.succeeded:
            output = step.result.output
            raise CompileError(f"{step.label} doesn't compile:\n{output.rstrip()}", output=output)
    return destination.path, sum(steps.values())


def _destination(store: KernelStore, context: BuildContext) -> KernelDirectory:
    """Return the directory beside the library, which travels with it, or else the cache's."""
    path = store.beside_library.path
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o755, exist_ok=True)
    if os.access(path, os.W_OK):
        for directory in path.iterdir():  # those of an earlier install can never be used again
            if re.fullmatch("[0-9a-f]{32}", directory.name):
                if directory.name not in store.bundle.digests:
                    shutil.rmtree(directory, ignore_errors=True)
        return store.beside_library
    if store.writable is None:
        raise BuildError(
            f"neither {path.parent} nor the cache can be written",
            fix="set CUDA_BUILD_EXT_CACHE_DIR to a directory that can",
        )
    context.reporter.warn(f"{path.parent} can't be written, so the kernels go into the cache")
    return store.writable


def _put(
    store: KernelStore,
    kernels: Sequence[Kernel],
    destination: KernelDirectory,
    context: BuildContext,
    jobs: int | None,
) -> dict[Step, int]:
    """Copy or else compile kernels into a directory. Return the steps, each with its count."""
    missing = []
    for kernel in kernels:
        if destination.read(kernel) is None:
            fatbin = store.find(kernel)
            if fatbin is None:
                missing.append(kernel)
            else:
                destination.write(kernel, fatbin)
    return _compile(store.bundle, missing, destination, context, jobs) if missing else {}


def _compile(
    bundle: Bundle,
    kernels: Sequence[Kernel],
    destination: KernelDirectory,
    context: BuildContext,
    jobs: int | None,
) -> dict[Step, int]:
    """Compile kernels on all cores. Return the steps, each with its number of kernels."""
    budget, reporter = context.budget(jobs), context.reporter
    source = bundle.source(kernels[0].digest)
    try:
        tools = find_tools(source, [bundle.library], context.settings, context.environment)
    except BuildError as error:
        summary = f"the kernels of {bundle.library} can't be compiled"
        raise BuildError(summary, error.summary, *error.details, fix=error.fix) from None
    if tools.version != source.nvcc_version:
        reporter.notice(f"compiling with CUDA {tools.version} in place of {source.nvcc_version}")

    steps = {}
    for batch in _batches(kernels, budget.max_jobs):
        action = partial(compile_into, bundle.library, batch, tools, destination)
        source = bundle.source(batch[0].digest)
        count = len(source.kernels) if batch[0].number == WHOLE else len(batch)
        label = f"{source.path} ({count} kernels for {batch[0].gpu})"
        steps[Step(label, action, weight=count, memory=WHOLE_PASS_MEMORY)] = len(batch)

    variables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **context.environment.for_compilers()}
    building = partial(_run_steps, list(steps), variables, reporter)
    run_alone(bundle.extension, building, budget, reporter)
    return steps


def _run_steps(
    steps: Sequence[Step], variables: dict[str, str], reporter: Reporter, slot: Slot[bool]
) -> Building[bool]:
    """Run steps in a pool, and return whether all have succeeded."""
    scheduler, task = slot.pool.scheduler, slot.task
    with temporary_directory() as scratch:
        task.root, task.variables = scratch, {**variables, "TMPDIR": scratch}
        try:
            scheduler.add(steps, task)
            while not all(step.result for step in steps):
                finished = yield
                if finished and finished.result:
                    for remark in finished.result.remarks:
                        reporter.detail(remark)
        finally:
            scheduler.remove(task)
    return all(step.succeeded for step in steps)


def _batches(kernels: Sequence[Kernel], jobs: int) -> list[list[Kernel]]:
    """Group kernels by source and GPU, into batches that keep every job busy."""
    size = min(_MAX_BATCH, math.ceil(len(kernels) / (jobs * _BATCHES_PER_JOB)))
    if len(kernels) > jobs:
        size = max(size, min(_MAX_BATCH // 4, math.ceil(len(kernels) / jobs)))
    groups: dict[tuple[str, Arch, bool], list[Kernel]] = {}
    for kernel in kernels:
        groups.setdefault((kernel.digest, kernel.gpu, kernel.number == WHOLE), []).append(kernel)
    batches = []
    for group in groups.values():
        # Neighbours by name cost about the same, so each batch takes some from all over.
        count = math.ceil(len(group) / size)
        batches += [group[start::count] for start in range(count)]
    return batches
