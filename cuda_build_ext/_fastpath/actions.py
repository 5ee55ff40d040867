"""The work of each fast step. These functions run in workers."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path

from .._steps.outputs import require_whole
from .._steps.runner import CommandRunner
from . import safety_checks
from .context import FastContext
from .dry_run import Argv, DevicePass, NvccSteps, value_after
from .launcher_actions import run_device_tool
from .step_cache import run_cached

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_DATA_FILE = "device-code.s"
# Below 768 MiB GCC collects no garbage. That saves a sixth of its time, and changes no output.
LITTLE_COLLECTING = ("--param", "ggc-min-heapsize=786432")
_TEMPLATE = "wrapper.template"
_ASSEMBLY = "host.s"


def preprocess(context: FastContext, runner: CommandRunner, argv: Argv, pass_name: str) -> bool:
    """Preprocess with the real headers, and tree-shake the result in place. Says if it shrank."""
    runner.run([*argv, *context.macro_prefix_maps(), "-MD", "-MF", context.depfile(pass_name)])
    path = Path(value_after(argv, "-o"))
    unit = path.read_bytes().decode("latin-1")
    if "namespace c10" not in unit and "namespace pybind11" not in unit:
        return False
    from .tree_shake import UnreadableError, tree_shake  # compiling its patterns takes 0.1 s

    try:
        if context.keep_whole_because:
            raise UnreadableError(context.keep_whole_because)
        shaken = tree_shake(unit, context.headers, for_device=pass_name != "host")
    except UnreadableError as why:
        runner.result.notices.append(
            f"{context.source} is compiled with all of torch's headers: {why}"
        )
        return False
    safety_checks.note_removed(context, pass_name, shaken)
    path.write_bytes(shaken.unit.encode("latin-1"))
    return bool(shaken.removed)


def front_end(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Have cudafe++ turn the source into plain C++ for the host compiler."""
    preprocess(context, runner, nvcc.preprocess, "host")
    runner.run([argument for argument in nvcc.cudafe if argument != "--gen_module_id_file"])
    require_whole(runner, [nvcc.host_source])
    os.unlink(value_after(nvcc.preprocess, "-o"))


def make_ptx(context: FastContext, runner: CommandRunner, device: DevicePass) -> None:
    preprocess(context, runner, device.preprocess, device.name)
    run_cicc(context, runner, device)


def run_cicc(context: FastContext, runner: CommandRunner, device: DevicePass) -> None:
    """Compile one device pass's translation unit to PTX and launch stubs."""
    path = value_after(device.preprocess, "-o")
    context.hide_folders(path)
    module_id = Path(value_after(device.cicc, "--module_id_file_name")).read_bytes()
    outputs = [value_after(device.cicc, flag) for flag in ("-o", "--stub_file_name")]
    run = partial(run_device_tool, context, runner, path)
    run_cached(context, runner, device.cicc, module_id + Path(path).read_bytes(), outputs, run)
    os.unlink(path)


def make_cubin(context: FastContext, runner: CommandRunner, ptx: str, ptxas: Argv) -> None:
    if "-o" in ptxas:
        run = partial(run_device_tool, context, runner, ptx)
        run_cached(context, runner, ptxas, Path(ptx).read_bytes(), [value_after(ptxas, "-o")], run)
    else:  # it only checks PTX that is embedded as it is
        runner.run(ptxas)


def compile_host(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Compile the host half to assembly that has an `.include` where the device code will go."""
    wrapper = Path(nvcc.fatbinary_output("--embedded-fatbin"))
    relocatable = [argument for argument in nvcc.fatbinary if argument == "--device-c"]
    runner.run([nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}", *relocatable])
    template = _split_wrapper(wrapper, runner)[0]
    for path in (wrapper, Path(context.path(_TEMPLATE))):
        path.write_bytes(template)
    compiler = [*nvcc.host_compiler, nvcc.host_source]
    # Kernel bodies are compiled out of this translation unit, so editing one leaves it as it was.
    unit = runner.run([*compiler, "-E", "-w"], capture=True) if context.step_cache else b""
    assembly = context.path(_ASSEMBLY)
    argv = [*compiler, *LITTLE_COLLECTING, "-S", "-o", assembly]
    run_cached(context, runner, argv, unit, [assembly], runner.run)
    safety_checks.require_no_missing_definition(runner)


def assemble(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Join the host half's assembly and the device code into the object."""
    runner.run(nvcc.fatbinary)
    template, data = _split_wrapper(Path(nvcc.fatbinary_output("--embedded-fatbin")), runner)
    if template != Path(context.path(_TEMPLATE)).read_bytes():
        raise runner.failure("fatbinary wrapped the device code in an unexpected way")
    Path(context.path(_DATA_FILE)).write_bytes(data)
    assembly = ["-x", "assembler", context.path(_ASSEMBLY), f"-Wa,-I{context.folder}"]
    runner.run([*nvcc.host_compiler, "-w", "-c", *assembly, "-o", context.object])
    safety_checks.require_complete(context, runner)


def _split_wrapper(path: Path, runner: CommandRunner) -> tuple[bytes, bytes]:
    """fatbinary's C file with its data replaced by an `.include`, and that data as assembly."""
    require_whole(runner, [path])
    wrapper = path.read_bytes()
    found = _DATA_LINES.search(wrapper)
    if found is None:
        raise runner.failure("fatbinary wrote no device code")
    include = f'".include \\"{_DATA_FILE}\\"\\n"\n'.encode()
    template = _DATA_LENGTH.sub(b"", wrapper[: found.start()] + include + wrapper[found.end() :])
    return template, found[0].replace(b'\\n"', b"").replace(b'"', b"")
