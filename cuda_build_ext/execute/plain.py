"""The plain commands: one compiler run per source, and the link."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..values.commands import Compile, Recipe
from ..values.errors import BuildError
from ..values.facts import Launcher
from ..values.nvcc_options import last_value, nvcc_would_mangle, read_options, to_words
from ..values.release import Release
from . import launch
from .response_files import for_gcc
from .steps import Route, Shell, Step, run_command

THREADS_SINCE = Release(11, 2)
_SEED_SINCE = Release(13, 0)
OBJECT = "unit.o"


def plain_route(
    compile: Compile,
    root: str,
    folder: str,
    threads: int,
    launcher: Launcher | None,
    *,
    reproducible: bool,
) -> Route:
    depfile, output = os.path.join(folder, "plain.d"), os.path.join(folder, OBJECT)
    argv = command(compile, root, folder)
    if launcher and compile.toolkit is None:
        *compiler, _, source = argv
        text = os.path.join(folder, "unit.ii")
        preprocess = [*compiler, "-E", source, "-MD", "-MF", depfile, "-o", text]
        first = Step(f"{source} (preprocess)", partial(run_command, preprocess), weight=0.1)
        action = partial(launch.compile_text, launcher, compiler, text, output)
        return Route((first, Step(source, action, (first,), is_remote=True)), (depfile,), (1,))
    if launcher and not (reproducible or compile.verbatim_flags or needs_stand_in(compile, root)):
        # It may list the headers of one pass only, so our own cache can't keep this object.
        whole = partial(launch.run, launcher, [*argv, "-o", output], folder=root)
        return Route((Step(compile.source, whole, is_remote=True),), (), (1,))
    argv += ["-MD", "-MF", depfile, "-o", output]
    if compile.toolkit and reproducible and not needs_stand_in(compile, root):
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
    return Route((step,), (depfile,), (min(threads, compile.target_count),))


def command(compile: Compile, root: str, folder: str) -> list[str]:
    """Everything but the output and the threads. May write helper files into `folder`."""
    if compile.toolkit is None:
        return [compile.program, *compile.flags, "-c", compile.source]
    argv = [compile.program]
    if compile.verbatim_flags:
        argv += ["-Xcompiler", for_gcc(Path(folder, "flags.rsp"), compile.verbatim_flags)]
    source = compile.source
    if needs_stand_in(compile, root):
        source = _stand_in(os.path.join(root, source), folder)
    language = [] if source.endswith(".cu") else ["-x", "cu"]
    return [*argv, *flags_without_threads(compile), *language, "-c", source]


def flags_without_threads(compile: Compile) -> tuple[str, ...]:
    if compile.toolkit is None:
        return compile.flags
    return to_words(each for each in read_options(compile.flags) if each.name != "-t")


def projects_threads(compile: Compile) -> int | None:
    """The project's own `--threads`, which is an upper bound for ours."""
    value = last_value(read_options(compile.flags), "-t") if compile.toolkit else None
    return int(value) or None if value and value.isdigit() else None


def needs_stand_in(compile: Compile, root: str) -> bool:
    """nvcc hands the source's full path to a shell, which would expand a `$` in it."""
    if compile.toolkit is None:
        return False
    full = os.path.realpath(os.path.join(root, compile.source))
    return nvcc_would_mangle(compile.source) or re.search(r'[$`\\"\n]', full) is not None


def _stand_in(path: str, folder: str) -> str:
    if "\n" in path or ('"' in path and ">" in path):
        raise BuildError(f"nvcc can't compile a file whose path is {path!r}", fix="rename it")
    stand_in = Path(folder, re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII) + ".cu")
    stand_in.write_bytes(
        os.fsencode(f"#include <{path}>\n" if '"' in path else f'#include "{path}"\n')
    )
    return str(stand_in)


def link_step(recipe: Recipe, objects: Sequence[str], output: str, after: Sequence[Step]) -> Step:
    action = partial(_link, recipe, list(objects), output)
    return Step(f"link {recipe.name}", action, tuple(after), weight=0.05)


def trace_file(output: str) -> str:
    """Where the link step lists the files that the linker opened."""
    return output + ".trace"


def _link(recipe: Recipe, objects: list[str], output: str, shell: Shell) -> None:
    link = recipe.link
    if link.device_link_flags is not None and recipe.toolkit is not None:
        flags = [_aliased(flag, output, at) for at, flag in enumerate(link.device_link_flags)]
        linked = output + ".dlink.o"
        shell.run([recipe.toolkit.nvcc, *objects, *flags, "--objdir-as-tempdir", "-o", linked])
        objects = [*objects, linked]
    argv = [link.linker.path, *link.leading_flags, *objects, *link.trailing_flags, "-o", output]
    Path(trace_file(output)).write_bytes(shell.run([*argv, "-Wl,-t"], capture=True))


def _aliased(flag: str, output: str, number: int) -> str:
    """Reach a library folder whose name nvcc would mangle through a symlink."""
    if not (flag.startswith("-L") and nvcc_would_mangle(flag)):
        return flag
    alias = f"{output}.{number}"
    if not os.path.lexists(alias):
        os.symlink(os.path.abspath(flag[2:]), alias)
    return f"-L{alias}"
