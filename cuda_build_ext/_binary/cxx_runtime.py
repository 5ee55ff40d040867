"""Find a libstdc++ on this machine that is new enough for a binary."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterable, Iterator

from .._environment import Environment
from .._errors import BuildError
from .._process import run_capture
from .._toolchain import compilers
from .elf import DT_RPATH, DT_RUNPATH, Elf, read_elf

CXX_RUNTIME = "libstdc++.so.6"


def find_with(versions: Iterable[str], binary: Elf | None, environment: Environment) -> str | None:
    """Return the path of a libstdc++ that has these symbol versions, if there is one."""
    needed = set(versions)
    for path in _candidates(binary, environment):
        with contextlib.suppress(OSError, BuildError):
            if os.path.isabs(path) and needed <= read_elf(path).versions_defined():
                # The file is a link to one whose name changes with each upgrade.
                return os.path.join(os.path.realpath(os.path.dirname(path)), CXX_RUNTIME)
    return None


def preload_command(path: str) -> str:
    """Return the shell command after which Python loads this libstdc++."""
    if " " not in path:
        return f"export LD_PRELOAD={shlex.quote(path)}"
    # The loader splits LD_PRELOAD at spaces, so it has to search for this one.
    directory = shlex.quote(os.path.dirname(path))
    search_path = directory + "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    return f"export LD_PRELOAD={CXX_RUNTIME} LD_LIBRARY_PATH={search_path}"


def _candidates(binary: Elf | None, environment: Environment) -> Iterator[str]:
    """Yield the paths to try. Those of the compiler that built the binary come first."""
    if binary is not None:  # conda's compilers, for one, record their own directory
        for directories in binary.dynamic_strings(DT_RUNPATH, DT_RPATH):
            yield from (os.path.join(each, CXX_RUNTIME) for each in directories.split(":"))
    commands = [environment.arguments("CXX")]
    commands += [(path,) for path in compilers.installed(environment, None)]
    for command in filter(None, commands):
        yield run_capture([*command, f"-print-file-name={CXX_RUNTIME}"], environment).last_line
