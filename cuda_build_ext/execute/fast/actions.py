"""The work of each step. These run in worker processes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..steps import Shell
from . import checks
from .dry_run import Argv, NvccSteps, value_after
from .job import Job

_DATA_LINES = re.compile(rb'(?:^"\.quad [^"\n]*\\n"\n)+', re.MULTILINE)
_DATA_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")
_DATA_FILE = "device-code.s"
# Below 768 MiB GCC collects no garbage. That saves a sixth of its time, and changes no output.
_LITTLE_COLLECTING = ("--param", "ggc-min-heapsize=786432")
_TEMPLATE = "wrapper.template"
ASSEMBLY = "host.s"
SHORTENED = "unit.ii"


def compile_cxx(job: Job, command: Sequence[str], shell: Shell) -> None:
    *compiler, _, source = command
    text = job.path(SHORTENED)
    with checks.blame(job, shell):
        was_shortened = preprocess(job, (*compiler, "-E", source, "-o", text), "host", shell)
        shell.run(
            [
                *compiler,
                *_LITTLE_COLLECTING,
                "-c",
                text if was_shortened else source,
                "-o",
                job.object,
            ]
        )
        checks.require_complete(job, shell)


def host_front_end(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        preprocess(job, nvcc.preprocess, "host", shell)
        shell.run([word for word in nvcc.cudafe if word != "--gen_module_id_file"])
        os.unlink(value_after(nvcc.preprocess, "-o"))


def make_ptx(job: Job, nvcc: NvccSteps, number: int, shell: Shell) -> None:
    prepare_device_text(job, nvcc, number, shell)
    compile_device_text(job, nvcc, number, shell)


def prepare_device_text(job: Job, nvcc: NvccSteps, number: int, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        preprocess(job, nvcc.device_passes[number].preprocess, str(number), shell)


def compile_device_text(job: Job, nvcc: NvccSteps, number: int, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    device = nvcc.device_passes[number]
    with checks.blame(job, shell):
        path = value_after(device.preprocess, "-o")
        module_id = Path(value_after(device.cicc, "--module_id_file_name")).read_bytes()
        outputs = [value_after(device.cicc, flag) for flag in ("-o", "--stub_file_name")]
        job.make_portable(path)
        job.run_once(shell, device.cicc, module_id + Path(path).read_bytes(), outputs, path)
        os.unlink(path)


def make_cubin(job: Job, nvcc: NvccSteps, number: int, ptxas: Argv, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    ptx = value_after(nvcc.device_passes[number].cicc, "-o")
    if "-o" in ptxas:
        job.run_once(shell, ptxas, Path(ptx).read_bytes(), [value_after(ptxas, "-o")], ptx)
    else:  # it only checks PTX that is embedded as it is
        shell.run(ptxas)


def compile_host(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    """Compile to assembly that has a gap where the device code will go."""
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        wrapper = _wrapper_path(nvcc)
        shell.run([nvcc.fatbinary[0], "-64", f"--embedded-fatbin={wrapper}"])
        template = _split_wrapper(wrapper.read_bytes(), shell)[0]
        for path in (wrapper, Path(job.path(_TEMPLATE))):
            path.write_bytes(template)
        compiler = [word for word in nvcc.host[:-2] if word != "-c"]
        # Kernel bodies are compiled out of this text, so editing one leaves it as it was.
        text = shell.run([*compiler, "-E", "-w"], capture=True) if job.step_cache else b""
        assembly = job.path(ASSEMBLY)
        job.run_once(
            shell, [*compiler, *_LITTLE_COLLECTING, "-S", "-o", assembly], text, [assembly]
        )
        checks.require_no_warning_of_a_gap(shell)


def assemble(job: Job, nvcc: NvccSteps, shell: Shell) -> None:
    shell.variables.update(nvcc.variables)
    with checks.blame(job, shell):
        wrapper = _wrapper_path(nvcc)
        shell.run(nvcc.fatbinary)
        template, data = _split_wrapper(wrapper.read_bytes(), shell)
        if template != Path(job.path(_TEMPLATE)).read_bytes():
            raise shell.failure("fatbinary wrapped the device code in an unexpected way")
        Path(job.path(_DATA_FILE)).write_bytes(data)
        options = [word for word in nvcc.host[1:] if word.startswith(("-m", "-B", "-g", "-f"))]
        include = f"-Wa,-I{job.folder}"
        shell.run([nvcc.host[0], *options, include, "-c", job.path(ASSEMBLY), "-o", job.object])
        checks.require_complete(job, shell)


def preprocess(job: Job, argv: Argv, pass_name: str, shell: Shell) -> bool:
    """Preprocess with the real headers, and shorten the result in place. Says if it shrank."""
    shell.run([*argv, *job.macro_prefix_maps(), "-MD", "-MF", job.depfile(pass_name)])
    if not job.torch_include:
        return False
    path = Path(value_after(argv, "-o"))
    text = path.read_bytes().decode("latin-1")
    if "namespace c10" not in text and "namespace pybind11" not in text:
        return False
    from .shorten import UnreadableError, shorten  # compiling its patterns takes 0.1 s

    try:
        shortened = shorten(
            text, job.torch_include, job.library_includes, for_device=pass_name != "host"
        )
    except UnreadableError as why:
        shell.result.remarks.append(f"{job.source} is not shortened: {why}")
        return False
    checks.note_removed(job, pass_name, shortened)
    path.write_bytes(shortened.text.encode("latin-1"))
    return bool(shortened.removed_names)


def _wrapper_path(nvcc: NvccSteps) -> Path:
    flag = next(word for word in nvcc.fatbinary if word.startswith("--embedded-fatbin="))
    return Path(flag.partition("=")[2])


def _split_wrapper(wrapper: bytes, shell: Shell) -> tuple[bytes, bytes]:
    """fatbinary's C file with its data replaced by an `.include`, and that data as assembly."""
    found = _DATA_LINES.search(wrapper)
    if found is None:
        raise shell.failure("fatbinary wrote no device code")
    include = f'".include \\"{_DATA_FILE}\\"\\n"\n'.encode()
    template = _DATA_LENGTH.sub(b"", wrapper[: found.start()] + include + wrapper[found.end() :])
    return template, found[0].replace(b'\\n"', b"").replace(b'"', b"")
