"""The work of the fast steps for a CUDA source's host half. These functions run in workers."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path

from .._steps.diagnostics import first_error
from .._steps.outputs import require_whole
from .._steps.runner import CommandRunner, StepFailedError
from . import actions, safety_checks
from .context import FastContext
from .dry_run import NvccSteps, value_after
from .step_cache import memoised, run_cached

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_LAYOUT = re.compile(rb"\n(?:# \d[^\n]*|[ \t]*)(?=\n)")
_TEMPORARY = re.compile(rb"__T\d+\b")
_STUB_LOCAL = re.compile(rb"\*(__T\d+)[;)]")
_DATA_FILE = "device-code.s"
_TEMPLATE = "wrapper.template"
_ASSEMBLY = "host.s"
# The front end leaves these empty files for the host step.
_IS_SPLIT = "host.split"
_IGNORES_LINES = "host.ignores-lines"


def front_end(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Turn the source into plain C++ for the host compiler."""
    actions.run_preprocessor(context, runner, nvcc.preprocess, "host")
    # Only our own host step can go back to the whole unit if the split one fails.
    if context.launcher or context.keep_whole_because or not _try_split(context, runner, nvcc):
        _translate_whole(context, runner, nvcc)


def _translate_whole(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    unit = value_after(nvcc.preprocess, "-o")
    actions.shake_file(context, runner, unit, "host")
    _run_cudafe(runner, nvcc, unit)


def _try_split(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> bool:
    """Give cudafe++ the CUDA declarations alone. Says if that worked."""
    unit, printed = _read(value_after(nvcc.preprocess, "-o")), runner.result.output
    if not actions.has_torch(unit):
        return False
    from .split import split
    from .tree_shake import UnreadableError

    reduced = Path(context.path("cuda-only.ii"))
    try:
        parts = split(
            unit,
            context.headers,
            allows_lambdas="--extended-lambda" in nvcc.cudafe,
            memo=partial(memoised, context, runner),
        )
        safety_checks.note_removed(context, "host", parts.shaken)
        reduced.write_bytes(parts.for_cudafe.encode("latin-1"))
        _run_cudafe(runner, nvcc, "-w", str(reduced))  # cicc gives the warnings that are real
        Path(nvcc.host_source).write_bytes(parts.join(_read(nvcc.host_source)).encode("latin-1"))
    except (UnreadableError, StepFailedError) as why:
        _give_up_split(context, runner, printed, str(why))
        return False
    for name in [_IS_SPLIT, *[_IGNORES_LINES] * (not parts.sees_its_lines)]:
        Path(context.path(name)).touch()
    return True


def _give_up_split(context: FastContext, runner: CommandRunner, printed: str, why: str) -> None:
    """Forget a failure, and what it printed after `printed`. The whole unit shows if it is real."""
    result = runner.result
    if result.was_killed:
        raise StepFailedError
    why = why or "".join(first_error(result.output[len(printed) :])[:1])
    result.remarks.append(f"{context.source}: cudafe++ reads the host code too: {why}")
    result.status, result.output = 0, printed
    for name in (_IS_SPLIT, _IGNORES_LINES):
        Path(context.path(name)).unlink(missing_ok=True)


def _run_cudafe(runner: CommandRunner, nvcc: NvccSteps, *arguments: str) -> None:
    whole = value_after(nvcc.preprocess, "-o")
    argv = [word for word in nvcc.cudafe if word not in ("--gen_module_id_file", whole)]
    runner.run([*argv, *arguments])
    require_whole(runner, [nvcc.host_source])


def _read(path: str) -> str:
    return Path(path).read_bytes().decode("latin-1")


def compile_host(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    """Compile the host half to assembly that has an `.include` where the device code will go."""
    wrapper = Path(nvcc.fatbinary_output("--embedded-fatbin"))
    relocatable = [argument for argument in nvcc.fatbinary if argument == "--device-c"]
    runner.run([nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}", *relocatable])
    template = _split_wrapper(wrapper, runner)[0]
    for path in (wrapper, Path(context.path(_TEMPLATE))):
        path.write_bytes(template)
    printed = runner.result.output
    try:
        _compile(context, runner, nvcc)
    except StepFailedError:
        if not os.path.exists(context.path(_IS_SPLIT)):
            raise
        _give_up_split(context, runner, printed, "")
        _translate_whole(context, runner, nvcc)
        _compile(context, runner, nvcc)
    safety_checks.require_no_missing_definition(runner)


def _compile(context: FastContext, runner: CommandRunner, nvcc: NvccSteps) -> None:
    compiler = [*nvcc.host_compiler, nvcc.host_source]
    # Kernel bodies are compiled out of this translation unit, so editing one leaves it as it was.
    unit = runner.run([*compiler, "-E", "-w"], capture=True) if context.step_cache else b""
    ignores_lines = os.path.exists(context.path(_IGNORES_LINES)) and not context.has_debug_info
    assembly = context.path(_ASSEMBLY)
    argv = [*compiler, *actions.LITTLE_COLLECTING, "-S", "-o", assembly]
    code = _without_layout(unit) if ignores_lines else unit
    if not context.has_debug_info:
        code, unit = _renumbered(code), _renumbered(unit)
    run_cached(context, runner, argv, code, [assembly], runner.run, laid_out=unit)


def _renumbered(unit: bytes) -> bytes:
    """Number the launch stubs' locals anew. cicc counts them on from the kernels' temporaries."""
    numbers = {name: b"__T#%d" % n for n, name in enumerate(_STUB_LOCAL.findall(unit))}
    return _TEMPORARY.sub(lambda found: numbers.get(found[0], found[0]), unit)


def _without_layout(unit: bytes) -> bytes:
    # A launch stub's closing brace stands on its kernel's last line, which may be the first.
    return _LAYOUT.sub(b"", unit).replace(b";\n}", b"; }")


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
