"""The plain commands: one compiler run per source, and the link."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .._model.errors import BuildError
from .._model.nvcc_args import last_value, nvcc_would_mangle, parse_nvcc_args
from .._model.plan import CompileCommand, ExtensionPlan
from .._model.release import Release
from .._model.toolchain import Launcher
from .._plan.flags import flags_without_threads, needs_wrapper_source
from . import launcher as launch
from .response_files import for_gcc
from .step import CommandRunner, CompileSteps, Step, run_command

THREADS_SINCE = Release(11, 2)
_SEED_SINCE = Release(13, 0)
OBJECT = "unit.o"


def plain_route(
    compile: CompileCommand,
    root: str,
    folder: str,
    threads: int,
    launcher: Launcher | None,
    *,
    reproducible: bool,
) -> CompileSteps:
    depfile, output = os.path.join(folder, "plain.d"), os.path.join(folder, OBJECT)
    argv = command(compile, root, folder)
    if launcher and compile.toolkit is None:
        *compiler, _, source = argv
        text = os.path.join(folder, "unit.ii")
        preprocess = [*compiler, "-E", source, "-MD", "-MF", depfile, "-o", text]
        first = Step(f"{source} (preprocess)", partial(run_command, preprocess), weight=0.1)
        action = partial(launch.compile_text, launcher, compiler, text, output)
        return CompileSteps(
            (first, Step(source, action, (first,), is_remote=True)), (depfile,), (1,)
        )
    if launcher and not (
        reproducible or compile.verbatim_flags or needs_wrapper_source(compile, root)
    ):
        # It may list the headers of one pass only, so our own cache can't keep this object.
        whole = partial(launch.run, launcher, [*argv, "-o", output], folder=root)
        return CompileSteps((Step(compile.source, whole, is_remote=True),), (), (1,))
    argv += ["-MD", "-MF", depfile, "-o", output]
    if compile.toolkit and reproducible and not needs_wrapper_source(compile, root):
        # nvcc derives names from its input's full path, and from those of its temporary files.
        at = argv.index("-c") + 1
        argv[at : at + 1] = [
            "-x",
            "cu",
            os.devnull,
            "-include",
            compile.source,
            "--objdir-as-tempdir",
        ]
        if compile.toolkit.release >= _SEED_SINCE:
            argv.append(f"-frandom-seed={zlib.crc32(os.fsencode(compile.source))}")
    if compile.toolkit and compile.toolkit.release >= THREADS_SINCE:
        argv += ["--threads", str(threads)]
    step = Step(compile.source, partial(run_command, argv))
    return CompileSteps((step,), (depfile,), (min(threads, compile.target_count),))


def command(compile: CompileCommand, root: str, folder: str) -> list[str]:
    """Everything but the output and the threads. May write helper files into `folder`."""
    if compile.toolkit is None:
        return [compile.program, *compile.flags, "-c", compile.source]
    argv = [compile.program]
    if compile.verbatim_flags:
        argv += ["-Xcompiler", for_gcc(Path(folder, "flags.rsp"), compile.verbatim_flags)]
    source = compile.source
    if needs_wrapper_source(compile, root):
        source = _wrapper_source(os.path.join(root, source), folder)
    language = [] if source.endswith(".cu") else ["-x", "cu"]
    return [*argv, *flags_without_threads(compile), *language, "-c", source]


def projects_threads(compile: CompileCommand) -> int | None:
    """The project's own `--threads`, which is an upper bound for ours."""
    value = last_value(parse_nvcc_args(compile.flags), "-t") if compile.toolkit else None
    return int(value) or None if value and value.isdigit() else None


def _wrapper_source(path: str, folder: str) -> str:
    if "\n" in path or ('"' in path and ">" in path):
        raise BuildError(f"nvcc can't compile a file whose path is {path!r}", fix="rename it")
    stand_in = Path(folder, re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII) + ".cu")
    stand_in.write_bytes(
        os.fsencode(f"#include <{path}>\n" if '"' in path else f'#include "{path}"\n')
    )
    return str(stand_in)


def link_step(
    extension: ExtensionPlan, objects: Sequence[str], output: str, after: Sequence[Step]
) -> Step:
    action = partial(_link, extension, list(objects), output)
    return Step(f"link {extension.name}", action, tuple(after), weight=0.05)


def trace_file(output: str) -> str:
    """Where the link step lists the files that the linker opened."""
    return output + ".trace"


def _link(extension: ExtensionPlan, objects: list[str], output: str, runner: CommandRunner) -> None:
    link = extension.link
    if link.device_link_flags is not None and extension.toolkit is not None:
        flags = [_aliased(flag, output, at) for at, flag in enumerate(link.device_link_flags)]
        linked = output + ".dlink.o"
        runner.run([extension.toolkit.nvcc, *objects, *flags, "--objdir-as-tempdir", "-o", linked])
        objects = [*objects, linked]
    argv = [link.linker.path, *link.leading_flags, *objects, *link.trailing_flags, "-o", output]
    Path(trace_file(output)).write_bytes(runner.run([*argv, "-Wl,-t"], capture=True))


def _aliased(flag: str, output: str, number: int) -> str:
    """Reach a library folder whose name nvcc would mangle through a symlink."""
    if not (flag.startswith("-L") and nvcc_would_mangle(flag)):
        return flag
    alias = f"{output}.{number}"
    if not os.path.lexists(alias):
        os.symlink(os.path.abspath(flag[2:]), alias)
    return f"-L{alias}"
