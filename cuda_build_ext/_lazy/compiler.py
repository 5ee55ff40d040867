"""Compile deferred kernels from their bundle, with the commands that nvcc gave at the build."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._build.compile import require_whole
from .._build.scheduler.step import CommandRunner, StepFailedError
from . import guard
from .bundle import WHOLE, Bundle, DevicePass, Kernel, Source, Target, read_bundle
from .kernel_store import KernelDirectory
from .ptx import Module
from .toolkit import Tools, release_of, version_in

_FATBIN_FILE = "kernel.fatbin"


def compile_into(
    library: str,
    kernels: Sequence[Kernel],
    tools: Tools,
    destination: KernelDirectory,
    runner: CommandRunner,
) -> None:
    """Compile kernels of one source into a directory. This is a step of `warm`, in a worker."""
    bundle = read_bundle(library)
    if bundle is None or kernels[0].digest not in bundle.digests:
        raise runner.failure(f"{library} has been replaced meanwhile")
    with tempfile.TemporaryDirectory(dir=runner.root) as directory:
        for kernel, fatbin in compile_kernels(bundle, kernels, tools, Path(directory), runner):
            destination.write(kernel, fatbin)


def compile_kernels(
    bundle: Bundle, kernels: Sequence[Kernel], tools: Tools, directory: Path, runner: CommandRunner
) -> Iterator[tuple[Kernel, bytes]]:
    """Yield kernels of one source and GPU, each with its fatbin. Raises `StepFailedError`.

    A kernel that can't be apart from the others of its source has an empty fatbin, and a remark in
    the runner's result says why. The `WHOLE` of a source must be the only one of `kernels`.
    """
    source = bundle.source(kernels[0].digest)
    target = source.target_for(kernels[0].gpu)
    assert target is not None
    device_pass = source.passes[target.device_pass]
    ids = None
    if kernels[0].number != WHOLE:
        ids = [device_pass.ids[kernel.number] for kernel in kernels]
    text = _make_ptx(bundle, source, device_pass, ids, tools, directory, runner)

    if ids is None:
        yield kernels[0], _make_fatbin(target, tools, directory, runner)
        return
    module = Module(text)
    compiled = module.kernels
    for kernel in kernels:
        name = kernel.name_in(bundle)
        # A kernel's id comes from the spelling of its arguments, which its body may have changed.
        if name not in compiled or guard.placeholder_id(compiled[name]) is not None:
            reason = "it can't be picked by itself"
        else:
            reason = module.reason_to_share(name)
        if reason:
            runner.result.remarks.append(f"{name} needs all of {source.path}, as {reason}")
            yield kernel, b""
        else:
            (directory / device_pass.ptx_file).write_text(module.excerpt(name), "latin-1")
            yield kernel, _make_fatbin(target, tools, directory, runner)


def _make_ptx(
    bundle: Bundle,
    source: Source,
    device_pass: DevicePass,
    ids: list[int] | None,
    tools: Tools,
    directory: Path,
    runner: CommandRunner,
) -> str:
    """Run cicc with these kernels picked, and return the PTX."""
    argv = [os.path.join(tools.nvvm, "bin", "cicc"), *device_pass.cicc]
    (directory / argv[argv.index("--module_id_file_name") + 1]).write_text(source.module_id)
    variables = {**runner.variables, "NVVMIR_LIBRARY_DIR": os.path.join(tools.nvvm, "libdevice")}
    for chunks in device_pass.texts:
        unit = guard.with_picked(bundle.text(chunks), ids)
        (directory / device_pass.unit_file).write_bytes(unit.encode("latin-1"))
        runner.result.status, runner.result.output = 0, ""
        try:
            runner.run(argv, directory=str(directory), variables=variables)
            break
        except StepFailedError:
            if chunks is device_pass.texts[-1] or runner.result.was_killed:
                raise
    ptx_file = directory / device_pass.ptx_file
    require_whole(runner, [ptx_file])
    text = ptx_file.read_text("latin-1")
    # NVIDIA's wheels can be mixed, and only cicc's output tells its version.
    if release_of(version_in(text)) != release_of(source.nvcc_version):
        raise runner.failure(f"{argv[0]} is {version_in(text)}, and not {source.nvcc_version}")
    return text


def _make_fatbin(target: Target, tools: Tools, directory: Path, runner: CommandRunner) -> bytes:
    """Turn the PTX in the directory into the target's image, and return it as a fatbin."""
    if target.ptxas:
        runner.run([os.path.join(tools.bin, "ptxas"), *target.ptxas], directory=str(directory))
        require_whole(runner, directory.glob("*.cubin"))
    argv = [os.path.join(tools.bin, "fatbinary"), f"--create={_FATBIN_FILE}", *target.fatbinary]
    runner.run(argv, directory=str(directory))
    require_whole(runner, [directory / _FATBIN_FILE])
    return (directory / _FATBIN_FILE).read_bytes()
