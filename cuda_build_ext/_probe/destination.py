"""Find the environment that an isolated build is being installed into, and its torch."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from .._config.environment import Environment
from .._model.build_isolation import is_isolated
from .._model.errors import BuildError
from .locations import find_programs
from .process import read_text, run_capture

_QUERY = """
import importlib.util, json, sys, sysconfig
spec = importlib.util.find_spec("torch")
print(json.dumps([spec and spec.origin, sysconfig.get_config_var("SOABI")]))
"""
# What pip sets to hide the environment from the build.
_ISOLATING = ("PYTHONPATH", "PYTHONNOUSERSITE")
# With these, uv installs somewhere other than the active environment.
_UV_ELSEWHERE = ("--system", "--target", "--prefix", "--directory", "--project", "--config-file")


@dataclass(frozen=True)
class Destination:
    """The Python that a package is being installed for, and how that is known."""

    python: str
    how: str

    def __str__(self) -> str:
        return f"{self.python} ({self.how})"


def named_destination(path: str, environment: Environment) -> Destination:
    """Find the Python that a path or a command names. Raises `BuildError`."""
    path = os.path.expanduser(path)
    python = os.path.join(path, "bin/python") if os.path.isdir(path) else path
    found = find_programs(python, environment)
    if not found:
        raise BuildError(
            f"torch-python: {path} is not a Python or an environment's folder",
            f"a relative path starts at {os.getcwd()}",
        )
    return Destination(found[0], "torch-python")


def installers_destination(environment: Environment) -> Destination | None:
    """Find the Python that pip, uv or build is working for. None where that can't be known."""
    if not is_isolated(Path(sys.prefix).parts[-3:]):
        return Destination(sys.executable, "the Python that runs the installer")
    config = read_text(Path(sys.prefix, "pyvenv.cfg"))
    if made_by := re.search(r"^command = (.+?) -m venv ", config, re.MULTILINE):
        return Destination(made_by[1], "the Python that made the build environment")
    with contextlib.suppress(psutil.Error, BuildError):
        installer = psutil.Process().parent()
        if installer is not None:
            return _destination_of(installer)
    return None


def _destination_of(installer: psutil.Process) -> Destination | None:
    """Read the destination from the installer's command line and environment."""
    argv, variables = installer.cmdline(), installer.environ()
    chosen = None
    if installer.name() != "uv":  # before Python 3.11, pyvenv.cfg doesn't name its maker
        if argv and os.path.basename(argv[0]).startswith("python"):
            chosen = argv[0]
    elif not any(argument.startswith(_UV_ELSEWHERE) for argument in argv):
        arguments = [part for argument in argv for part in argument.split("=", 1)]
        named = [value for flag, value in pairwise(arguments) if flag in ("-p", "--python")]
        chosen = named[-1] if named else variables.get("UV_PYTHON")
        if chosen is None and "pip" in argv and "UV_SYSTEM_PYTHON" not in variables:
            chosen = variables.get("VIRTUAL_ENV")
        if chosen is not None and os.sep not in chosen:  # a version, which only uv can resolve
            return None
    if chosen is None:
        return None
    path = os.path.join(installer.cwd(), chosen) if os.sep in chosen else chosen
    python = named_destination(path, Environment(variables)).python
    return Destination(python, f"named to {installer.name()}")


def torch_of(destination: Destination, environment: Environment) -> Path | None:
    """Ask a Python where its torch is. Raises `BuildError` if its ABI isn't this Python's."""
    variables = {n: v for n, v in environment.variables.items() if n not in _ISOLATING}
    # In the root folder, no project's own `torch` folder can be found by accident.
    result = run_capture([destination.python, "-c", _QUERY], Environment(variables), folder=os.sep)
    if not result.ok or not result.last_line.startswith("["):
        raise BuildError(f"{destination} can't be run: {result.last_line}")
    origin, abi = json.loads(result.last_line)
    if origin and abi != (ours := sysconfig.get_config_var("SOABI")):
        raise BuildError(
            f"{destination} is {abi}, and this build is for {ours}",
            fix="run the installer with that Python",
        )
    return Path(origin).parent if origin else None
