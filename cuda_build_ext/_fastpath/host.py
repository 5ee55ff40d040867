"""Compile the host half of a CUDA source, and join it with the device code.

nvcc compiles the host half last, because it includes the device code as a C array. But that array
is only inline assembly, so we put an `.include` in its place:

    as fatbinary writes it              as we compile it
    fatbinData:                         fatbinData:
    .quad 0x00100001ba55ed50, …         .include "device-code.s"

g++ can then compile the host half to assembly while ptxas still runs, and an edit inside a kernel
leaves that assembly as it was. The assembler joins the two. A launcher takes no `-S`, so with one
the steps keep nvcc's order.
"""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path

from .._build.compile import require_whole
from .._build.scheduler.step import CommandRunner
from . import cxx, safety_checks, stubs
from .context import HOST_PASS, FastContext
from .device import run_nvcc_tool
from .dry_run import NvccSteps, value_after
from .preprocess import run_preprocessor, shake_file
from .step_cache import run_cached

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_DATA_FILE = "device-code.s"
_WRAPPER_TEMPLATE = "wrapper.template"  # the wrapper with which the host half was compiled
ASSEMBLY = "host.s"


def run_front_end(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Preprocess a CUDA source, and have cudafe++ turn it into C++ for the host compiler."""
    run_preprocessor(context, runner, nvcc.preprocess, HOST_PASS)
    _shake_and_translate(context, runner, nvcc, strip_bodies=context.may_strip_bodies)


def _shake_and_translate(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, *, strip_bodies: bool
) -> None:
    """Tree-shake the preprocessed source, and run cudafe++ on the result."""
    # The whole text stays, since a second try would start from it.
    whole, shaken = value_after(nvcc.preprocess, "-o"), context.path("shaken.ii")
    is_shaken = shake_file(
        context, runner, whole, HOST_PASS, strip_bodies=strip_bodies, into=shaken
    )
    # The module id has been written already, and cudafe++ is to read it.
    argv = [argument for argument in nvcc.cudafe if argument not in ("--gen_module_id_file", whole)]
    runner.run([*argv, shaken if is_shaken else whole])
    require_whole(runner, [nvcc.host_source])


def compile_to_assembly(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Compile the host half to assembly that has an `.include` where the device code will go."""
    # Given no device code, fatbinary still writes the wrapper around it.
    wrapper = Path(nvcc.fatbin_wrapper_file)
    fatbinary = [nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}"]
    if nvcc.is_relocatable:
        fatbinary.append("--device-c")
    runner.run(fatbinary)
    template, _ = _split_wrapper(wrapper, runner)
    wrapper.write_bytes(template)
    Path(context.path(_WRAPPER_TEMPLATE)).write_bytes(template)

    stubs.retry_with_all_bodies(context, runner, partial(_try_to_compile, context, runner, nvcc))
    safety_checks.require_no_missing_definition(runner)


def _try_to_compile(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, strip_bodies: bool
) -> None:
    """Make one try at the host half. Each try is cached under the very text that it compiles."""
    if strip_bodies != context.may_strip_bodies:  # this is the second try
        _shake_and_translate(context, runner, nvcc, strip_bodies=strip_bodies)
    stubs.mark_generic_launches(runner, nvcc.host_source)
    compiler = [*nvcc.host_compiler, nvcc.host_source]
    # cudafe++ puts the kernels' bodies inside `#if 0`, so the preprocessed text is a better key.
    unit = runner.run([*compiler, "-E", "-w"], capture=True) if context.step_cache else b""
    assembly = context.path(ASSEMBLY)
    argv = [*compiler, *cxx.LARGE_HEAP_FLAGS, "-S", "-o", assembly]
    run_cached(context, runner, argv, unit, [assembly], runner.run)
    if strip_bodies:
        safety_checks.require_bodies_in_assembly(context, runner, assembly)


def assemble(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Join the host half's assembly and the device code into the object."""
    runner.run(nvcc.fatbinary)
    template, device_code = _split_wrapper(Path(nvcc.fatbin_wrapper_file), runner)
    if template != Path(context.path(_WRAPPER_TEMPLATE)).read_bytes():
        raise runner.failure("fatbinary wrapped the device code in an unexpected way")
    Path(context.path(_DATA_FILE)).write_bytes(device_code)
    if context.variant:
        with open(context.path(ASSEMBLY), "a", encoding="ascii") as file:
            file.write(context.variant.assembly(context, nvcc))
    assembly = ["-x", "assembler", context.path(ASSEMBLY), f"-Wa,-I{context.directory}"]
    runner.run([*nvcc.host_compiler, "-w", "-c", *assembly, "-o", context.object])
    safety_checks.require_definitions(context, runner)
    safety_checks.require_device_instances(context, runner, nvcc)


def _split_wrapper(path: Path, runner: CommandRunner) -> tuple[bytes, bytes]:
    """Return fatbinary's C file with an `.include` for its data, and that data as assembly."""
    require_whole(runner, [path])
    wrapper = path.read_bytes()
    data = _DATA_LINES.search(wrapper)
    if data is None:
        raise runner.failure("fatbinary wrote no device code")
    include = f'".include \\"{_DATA_FILE}\\"\\n"\n'.encode()
    template = _DATA_LENGTH.sub(b"", wrapper[: data.start()] + include + wrapper[data.end() :])
    return template, data[0].replace(b'\\n"', b"").replace(b'"', b"")


# With a launcher.


def run_front_end_by_sccache(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Run cudafe++. Here it writes the module id, as sccache sends no such file to its server."""
    unit = value_after(nvcc.preprocess, "-o")
    context.hide_directories(unit)
    run_nvcc_tool(context, runner, unit, nvcc.cudafe)
    require_whole(runner, [nvcc.host_source, nvcc.module_id_file])


def join_for_launcher(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Make one translation unit of the host half and the finished device code."""
    runner.run(nvcc.fatbinary)
    require_whole(runner, [nvcc.fatbin_wrapper_file])
    stubs.mark_generic_launches(runner, nvcc.host_source)
    preprocess = [*nvcc.host_compiler, *context.macro_prefix_maps(), "-E", nvcc.host_source]
    runner.run([*preprocess, "-o", context.unit])


def compile_by_launcher(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Compile the joined translation unit through the launcher."""
    cxx.launch_compiler(context, runner, nvcc.host_compiler)
    safety_checks.require_device_instances(context, runner, nvcc)
