"""The work of the fast steps that compile a CUDA source's host half. These run in workers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from .._steps.outputs import require_whole
from .._steps.runner import CommandRunner, StepFailedError
from . import actions, front_end, left_out, safety_checks
from .context import FastContext
from .dry_run import NvccSteps, value_after
from .front_end import SplitSource, without_layout
from .step_cache import run_cached

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_TEMPORARY = re.compile(rb"__T\d+\b")
_STUB_LOCAL = re.compile(rb"\*(__T\d+)[;)]")
_DATA_FILE = "device-code.s"
_TEMPLATE = "wrapper.template"
_ASSEMBLY = "host.s"


def compile_host(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Compile the host half to assembly that has an `.include` where the device code will go."""
    wrapper = Path(nvcc.fatbinary_output("--embedded-fatbin"))
    relocatable = [argument for argument in nvcc.fatbinary if argument == "--device-c"]
    runner.run([nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}", *relocatable])
    template = _split_wrapper(wrapper, runner)[0]
    for path in (wrapper, Path(context.path(_TEMPLATE))):
        path.write_bytes(template)
    printed = runner.result.output
    if source := SplitSource.load(context):
        try:
            return _compile_split(context, runner, nvcc, source, template)
        except StepFailedError:
            front_end.give_up_split(context, runner, printed, "")
            front_end.translate_whole(context, runner, nvcc, empties=context.may_empty_bodies)
    return _compile_whole(context, runner, nvcc)


def _compile_split(
    context: FastContext, runner: CommandRunner, nvcc: NvccSteps, source: SplitSource, more: bytes
) -> None:
    def run(argv: Sequence[str]) -> None:
        translate = partial(front_end.translate, context, runner, nvcc)
        if source.is_put_off:
            translate(empties=context.may_empty_bodies)
        _run_compiler(context, runner, nvcc, translate, argv)

    stubs = Path(value_after(nvcc.device_passes[0].cicc, "--stub_file_name")).read_bytes()
    stubs = _renumbered(context, stubs if source.code == source.layout else without_layout(stubs))
    outputs = [context.path(_ASSEMBLY), safety_checks.notes_file(context, "host")]
    given, printed = source.code.encode() + stubs + more, runner.result.output
    run_cached(context, runner, _argv(context, nvcc), given, outputs, run, layout=source.layout)
    if runner.result.output == printed:  # a warning has a line, so an edit may need cudafe++ again
        front_end.note_compiled(context, nvcc, source)


def _compile_whole(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    # Kernel bodies are compiled out of this translation unit, so editing one leaves it as it was.
    preprocess = [*nvcc.host_compiler, nvcc.host_source, "-E", "-w"]
    unit = runner.run(preprocess, capture=True) if context.step_cache else b""
    translate = partial(front_end.translate_whole, context, runner, nvcc)
    run = partial(_run_compiler, context, runner, nvcc, translate)
    outputs = [context.path(_ASSEMBLY)]
    run_cached(context, runner, _argv(context, nvcc), _renumbered(context, unit), outputs, run)


def _argv(context: FastContext, nvcc: NvccSteps) -> list[str]:
    assembly = ["-S", "-o", context.path(_ASSEMBLY)]
    return [*nvcc.host_compiler, nvcc.host_source, *actions.LITTLE_COLLECTING, *assembly]


def _run_compiler(
    context: FastContext,
    runner: CommandRunner,
    nvcc: NvccSteps,
    translate: Callable[..., None],
    argv: Sequence[str],
) -> None:
    def compile_it(empties: bool) -> None:
        if empties != context.may_empty_bodies:
            translate(empties=empties)
        left_out.mark_generic_launches(runner, nvcc.host_source)
        runner.run(argv)
        if empties:
            safety_checks.require_bodies_in_assembly(context, runner, context.path(_ASSEMBLY))

    left_out.with_second_try(context, runner, compile_it)
    safety_checks.require_no_missing_definition(runner)


def _renumbered(context: FastContext, unit: bytes) -> bytes:
    """Number the launch stubs' locals anew. cicc counts them on from the kernels' temporaries."""
    if context.has_debug_info:
        return unit
    numbers = {name: b"__T#%d" % n for n, name in enumerate(_STUB_LOCAL.findall(unit))}
    return _TEMPORARY.sub(lambda found: numbers.get(found[0], found[0]), unit)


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
