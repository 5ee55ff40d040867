"""Run the commands with which declared extensions generate sources or headers.

A glob would also match what an earlier run wrote. So the files that the commands have created are
listed, and are moved out of the way before the next run.
"""

from __future__ import annotations

import glob
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._build.context import BuildContext
from .._errors import BuildError
from .._files import relative_path, temporary_directory, write_atomically
from .._resources.source_check import DIRECTORY, digest, while_building
from .._settings.declared import DeclaredExtension
from . import reads

_SHOWN_LINES = 20
_LIST = Path(DIRECTORY, "generated.json")
_LIST_FORMAT = 1
_SET_ASIDE = Path(DIRECTORY, "no-longer-generated")


def generate_all(extensions: Sequence[DeclaredExtension], context: BuildContext) -> None:
    """Run every extension's command, and take away the files that they no longer write."""
    earlier = _read_list()
    if not earlier and not any(declared.generate for declared in extensions):
        return
    # A file that was edited since is the user's now.
    moved = [path for path, known in earlier.items() if digest(path) == known]
    for path in moved:
        _move(path, _SET_ASIDE / path)
    before = set(_files_near(extensions))
    try:
        for declared in extensions:
            if declared.generate:
                _generate(declared, context)
    except BaseException:
        for path in moved:
            if not os.path.lexists(path):
                _move(_SET_ASIDE / path, path)
        raise
    finally:
        created = {*_files_near(extensions), *filter(os.path.isfile, moved)} - before
        _write_list({path: digest(path) for path in sorted(created)}, context)
    for path in moved:
        if os.path.lexists(path):
            (_SET_ASIDE / path).unlink(missing_ok=True)
        else:
            context.reporter.notice(f"moved {path} to {_SET_ASIDE}, as it is no longer generated")


def _move(source: str | Path, destination: str | Path) -> None:
    try:
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, destination)
    except OSError as error:
        raise BuildError(f"the generated file {source} can't be moved: {error}") from None


def _read_list() -> dict[str, str]:
    """Return the digest of each file that the last run created."""
    try:
        stored = json.loads(_LIST.read_bytes())
        files = dict(stored["files"]) if stored["format"] == _LIST_FORMAT else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    return {path: known for path, known in files.items() if known and _is_inside(path)}


def _write_list(files: dict[str, str | None], context: BuildContext) -> None:
    """Store the digest of each file that this run created."""
    if not files and not _LIST.exists():
        return
    try:
        write_atomically(_LIST, json.dumps({"format": _LIST_FORMAT, "files": files}).encode())
        write_atomically(_LIST.with_name(".gitignore"), b"*\n")
    except OSError as error:
        context.reporter.warn(f"files that are no longer generated won't be removed: {error}")


def _is_inside(path: str) -> bool:
    return not os.path.isabs(path) and os.pardir not in Path(path).parts


def _files_near(extensions: Sequence[DeclaredExtension]) -> Iterator[str]:
    """Yield the files where the extensions look, and where a command may mark that it has run.

    The rest of a project can hold millions of files of data.
    """
    tops = {"build"}
    for declared in extensions:
        tops.update(declared.include_dirs, map(os.path.dirname, generator_files(declared)))
        for pattern in _declared_globs(declared):
            parts = Path(pattern.replace("\\", "/")).parent.parts
            fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
            if parts:  # the files in the project's top directory are listed anyway
                tops.add(os.path.join(os.curdir, *fixed))
    yield from filter(os.path.isfile, os.listdir())
    for top in filter(_is_inside, map(relative_path, filter(None, tops))):
        for directory, subdirectories, names in os.walk(top):
            subdirectories[:] = [
                name
                for name in subdirectories
                if name not in (DIRECTORY, ".git", "__pycache__")
                if not os.path.exists(os.path.join(directory, name, "pyvenv.cfg"))
            ]
            yield from (os.path.normpath(os.path.join(directory, name)) for name in names)


def _generate(declared: DeclaredExtension, context: BuildContext) -> None:
    """Run the command. In an editable build, what a Python script or module reads is traced."""
    executable, *arguments = declared.generate
    traced = reads.current()
    if traced is not None:
        reads.note_command(traced, declared.generate, os.curdir)
    if executable not in ("python", "python3"):
        _run([executable, *arguments], declared, context)
        return
    # Only this Python is sure to have the build requirements.
    is_traceable = arguments and (arguments[0] == "-m" or os.path.isfile(arguments[0]))
    if traced is None or not is_traceable:
        _run([sys.executable, *arguments], declared, context)
        return
    with temporary_directory() as directory:
        saved = os.path.join(directory, "reads.json")
        _run(reads.traced_command(saved, arguments), declared, context)
        if os.path.exists(saved):  # `os._exit` leaves none
            traced.add_saved(saved)


def _run(argv: list[str], declared: DeclaredExtension, context: BuildContext) -> None:
    """Run a command in the project's directory, without a shell."""
    what = f"{declared.name}: generate: {shlex.join(declared.generate)}"
    context.reporter.info(what)
    try:
        done = subprocess.run(
            argv,
            env={**os.environ, **while_building(os.getcwd())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    except (OSError, ValueError) as error:
        raise BuildError(
            f"{what} can't be started: {error}",
            fix='name an executable first, as in ["python", "tools/generate.py"]',
        ) from None
    output = os.fsdecode(done.stdout)
    if done.returncode:
        lines = output.strip().splitlines()[-_SHOWN_LINES:]
        raise BuildError(f"{what} exited with {done.returncode}", *lines)
    context.reporter.tool_output(output)


def generator_files(declared: DeclaredExtension) -> list[str]:
    """List the files that the command names, such as its script, which an sdist needs."""
    candidates = []
    for argument in declared.generate:
        candidates += [argument, argument.partition("=")[2]]
    return [os.path.normpath(path) for path in candidates if os.path.isfile(path)]


def _declared_globs(declared: DeclaredExtension) -> list[str]:
    """List the globs for an extension's sources, of either variant, and for its `depends`."""
    cpu_sources = declared.cpu.sources if declared.cpu else ()
    return [*declared.sources, *declared.depends, *cpu_sources]
