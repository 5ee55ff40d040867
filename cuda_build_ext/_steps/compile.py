"""The steps of a plain compile: one run of nvcc or the C++ compiler."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .._model.errors import BuildError
from .._model.nvcc_args import last_value
from .._model.plan import CompileCommand
from .._model.release import Release
from .._model.toolchain import Launcher
from .._plan.flags import flags_without_threads, needs_wrapper_source
from .._select.jobs import WHOLE_PASS
from . import launcher as launching
from .runner import CommandRunner, run_command
from .step import CompileSteps, Step

THREADS_SINCE = Release(11, 2)
_SEED_SINCE = Release(13, 0)
OBJECT = "unit.o"
WHOLE_PASS_WEIGHT = 3  # parsing torch's headers whole, against parsing them tree-shaken


def plain_steps(
    command: CompileCommand,
    root: str,
    folder: str,
    launcher: Launcher | None,
    *,
    reproducible: bool,
) -> CompileSteps:
    """The steps that compile a source into `folder`, as its user would by hand."""
    depfile, output = os.path.join(folder, "plain.d"), os.path.join(folder, OBJECT)
    argv = compile_argv(command, root, folder)
    passes = command.target_count + 2 if command.toolkit else 1
    step = partial(Step, command.source, weight=passes * WHOLE_PASS_WEIGHT, memory=WHOLE_PASS)
    listing = ["-MD", "-MF", depfile]
    if command.toolkit is None:
        if launcher is None:
            return CompileSteps(
                (step(partial(run_command, [*argv, *listing, "-o", output])),), (depfile,)
            )
        *compiler, _, source = argv
        preprocessed = os.path.join(folder, "unit.ii")
        preprocess = [*compiler, "-E", source, *listing, "-o", preprocessed]
        first = Step(f"{source} (preprocess)", partial(run_command, preprocess), weight=0.1)
        action = partial(launching.compile_preprocessed, launcher, compiler, preprocessed, output)
        return CompileSteps((first, step(action, (first,), is_remote=True)), (depfile,))

    is_wrapped = needs_wrapper_source(command, root)
    if launcher and not (reproducible or command.verbatim_flags or is_wrapped):
        # A launcher may list the headers of one pass only, so our own cache can't keep this object.
        whole = partial(launching.run, launcher, [*argv, "-o", output], folder=root)
        return CompileSteps((step(whole, is_remote=True),))
    if reproducible and not is_wrapped:
        # nvcc derives names from its input's full path, and from those of its temporary files.
        argv[-1:] = ["-x", "cu", os.devnull, "-include", command.source, "--objdir-as-tempdir"]
        if command.toolkit.release >= _SEED_SINCE:
            argv.append(f"-frandom-seed={zlib.crc32(os.fsencode(command.source))}")
    run = _run_with_threads if command.toolkit.release >= THREADS_SINCE else run_command
    # nvcc's threads only run targets side by side. The project's own number is an upper bound.
    bound = last_value(command.options, "-t") or ""
    threads = min(command.target_count, (bound.isdecimal() and int(bound)) or command.target_count)
    local = step(partial(run, [*argv, *listing, "-o", output]), max_threads=threads)
    return CompileSteps((local,), (depfile,))


def _run_with_threads(argv: Sequence[str], runner: CommandRunner) -> None:
    runner.run([*argv, "--threads", str(runner.threads)])


def compile_argv(command: CompileCommand, root: str, folder: str) -> list[str]:
    """The command line up to `-c SOURCE`. It may name files that this writes into `folder`."""
    if command.toolkit is None:
        return [command.program, *command.flags, "-c", command.source]
    argv = [command.program]
    if command.verbatim_flags:
        argv += ["-Xcompiler", response_file(Path(folder, "flags.rsp"), command.verbatim_flags)]
    source = command.source
    if needs_wrapper_source(command, root):
        source = _wrapper_source(os.path.join(root, source), folder)
    language = [] if source.endswith(".cu") else ["-x", "cu"]
    return [*argv, *flags_without_threads(command), *language, "-c", source]


def response_file(path: Path, arguments: Sequence[str]) -> str:
    """Write arguments for GCC into a file, and return the argument that stands for them."""
    quoted = ('"' + re.sub(r'(["\\])', r"\\\1", argument) + '"\n' for argument in arguments)
    path.write_bytes(os.fsencode("".join(quoted)))
    return f"@{path}"


def _wrapper_source(path: str, folder: str) -> str:
    """Write a source with a plain name, which only includes the one at `path`."""
    if "\n" in path or ('"' in path and ">" in path):
        raise BuildError(f"nvcc can't compile a file whose path is {path!r}", fix="rename it")
    wrapper = Path(folder, re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII) + ".cu")
    wrapper.write_bytes(
        os.fsencode(f"#include <{path}>\n" if '"' in path else f'#include "{path}"\n')
    )
    return str(wrapper)
