"""The work of each step. These run in worker processes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._steps.step import CommandRunner
from . import safety_checks
from .context import FastContext
from .dry_run import Argv, NvccSteps, value_after

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_DATA_FILE = "device-code.s"
# Below 768 MiB GCC collects no garbage. That saves a sixth of its time, and changes no output.
_LITTLE_COLLECTING = ("--param", "ggc-min-heapsize=786432")
_TEMPLATE = "wrapper.template"
ASSEMBLY = "host.s"
SHORTENED = "unit.ii"


def compile_cxx(context: FastContext, command: Sequence[str], runner: CommandRunner) -> None:
    *compiler, _, source = command
    text = context.path(SHORTENED)
    with safety_checks.classify_failure(context, runner):
        was_shortened = preprocess(context, (*compiler, "-E", source, "-o", text), "host", runner)
        runner.run(
            [
                *compiler,
                *_LITTLE_COLLECTING,
                "-c",
                text if was_shortened else source,
                "-o",
                context.object,
            ]
        )
        safety_checks.require_complete(context, runner)


def host_front_end(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        preprocess(context, nvcc.preprocess, "host", runner)
        runner.run([word for word in nvcc.cudafe if word != "--gen_module_id_file"])
        os.unlink(value_after(nvcc.preprocess, "-o"))


def make_ptx(context: FastContext, nvcc: NvccSteps, number: int, runner: CommandRunner) -> None:
    prepare_device_text(context, nvcc, number, runner)
    compile_device_text(context, nvcc, number, runner)


def prepare_device_text(
    context: FastContext, nvcc: NvccSteps, number: int, runner: CommandRunner
) -> None:
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        preprocess(context, nvcc.device_passes[number].preprocess, str(number), runner)


def compile_device_text(
    context: FastContext, nvcc: NvccSteps, number: int, runner: CommandRunner
) -> None:
    runner.variables.update(nvcc.variables)
    device = nvcc.device_passes[number]
    with safety_checks.classify_failure(context, runner):
        path = value_after(device.preprocess, "-o")
        module_id = Path(value_after(device.cicc, "--module_id_file_name")).read_bytes()
        outputs = [value_after(device.cicc, flag) for flag in ("-o", "--stub_file_name")]
        context.make_portable(path)
        context.run_once(runner, device.cicc, module_id + Path(path).read_bytes(), outputs, path)
        os.unlink(path)


def make_cubin(
    context: FastContext, nvcc: NvccSteps, number: int, ptxas: Argv, runner: CommandRunner
) -> None:
    runner.variables.update(nvcc.variables)
    ptx = value_after(nvcc.device_passes[number].cicc, "-o")
    if "-o" in ptxas:
        context.run_once(runner, ptxas, Path(ptx).read_bytes(), [value_after(ptxas, "-o")], ptx)
    else:  # it only checks PTX that is embedded as it is
        runner.run(ptxas)


def compile_host(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    """Compile to assembly that has a gap where the device code will go."""
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        wrapper = _wrapper_path(nvcc)
        runner.run([nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}"])
        template = _split_wrapper(wrapper.read_bytes(), runner)[0]
        for path in (wrapper, Path(context.path(_TEMPLATE))):
            path.write_bytes(template)
        compiler = [word for word in nvcc.host[:-2] if word != "-c"]
        # Kernel bodies are compiled out of this text, so editing one leaves it as it was.
        text = runner.run([*compiler, "-E", "-w"], capture=True) if context.step_cache else b""
        assembly = context.path(ASSEMBLY)
        context.run_once(
            runner, [*compiler, *_LITTLE_COLLECTING, "-S", "-o", assembly], text, [assembly]
        )
        safety_checks.require_no_warning_of_a_gap(runner)


def assemble(context: FastContext, nvcc: NvccSteps, runner: CommandRunner) -> None:
    runner.variables.update(nvcc.variables)
    with safety_checks.classify_failure(context, runner):
        wrapper = _wrapper_path(nvcc)
        runner.run(nvcc.fatbinary)
        template, data = _split_wrapper(wrapper.read_bytes(), runner)
        if template != Path(context.path(_TEMPLATE)).read_bytes():
            raise runner.failure("fatbinary wrapped the device code in an unexpected way")
        Path(context.path(_DATA_FILE)).write_bytes(data)
        options = [word for word in nvcc.host[1:] if word.startswith(("-m", "-B", "-g", "-f"))]
        include = f"-Wa,-I{context.folder}"
        runner.run(
            [nvcc.host[0], *options, include, "-c", context.path(ASSEMBLY), "-o", context.object]
        )
        safety_checks.require_complete(context, runner)


def preprocess(context: FastContext, argv: Argv, pass_name: str, runner: CommandRunner) -> bool:
    """Preprocess with the real headers, and shorten the result in place. Says if it shrank."""
    runner.run([*argv, *context.macro_prefix_maps(), "-MD", "-MF", context.depfile(pass_name)])
    if not context.torch_include:
        return False
    path = Path(value_after(argv, "-o"))
    text = path.read_bytes().decode("latin-1")
    if "namespace c10" not in text and "namespace pybind11" not in text:
        return False
    from .tree_shake import UnreadableError, tree_shake

    try:
        shortened = tree_shake(
            text, context.torch_include, context.library_includes, for_device=pass_name != "host"
        )
    except UnreadableError as why:
        runner.result.remarks.append(f"{context.source} is not shortened: {why}")
        return False
    safety_checks.note_removed(context, pass_name, shortened)
    path.write_bytes(shortened.text.encode("latin-1"))
    return bool(shortened.removed_names)


def _wrapper_path(nvcc: NvccSteps) -> Path:
    flag = next(word for word in nvcc.fatbinary if word.startswith("--embedded-fatbin="))
    return Path(flag.partition("=")[2])


def _split_wrapper(wrapper: bytes, runner: CommandRunner) -> tuple[bytes, bytes]:
    """fatbinary's C file with its data replaced by an `.include`, and that data as assembly."""
    found = _DATA_LINES.search(wrapper)
    if found is None:
        raise runner.failure("fatbinary wrote no device code")
    include = f'".include \\"{_DATA_FILE}\\"\\n"\n'.encode()
    template = _DATA_LENGTH.sub(b"", wrapper[: found.start()] + include + wrapper[found.end() :])
    return template, found[0].replace(b'\\n"', b"").replace(b'"', b"")
