"""`cuda-build-ext build`: build into the source tree, whichever builder the project names."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from .._backend import pyproject
from .._build.context import current_context
from .._environment import exported
from .._errors import BuildError
from .._settings import variable_of
from .._settings.declared import declared_extensions
from .command import arch_variables, hooked_environment


def build_in_place(directory: Path, settings: dict[str, str], arch: str | None) -> int:
    """Change to a project's directory, build its extensions there, and return the exit status.

    `arch` is the value of `--arch`.
    """
    if not ((directory / "setup.py").is_file() or (directory / "pyproject.toml").is_file()):
        raise BuildError(
            f"{directory.absolute()} has no pyproject.toml or setup.py", fix="cuda-build-ext init"
        )
    os.chdir(directory)
    backend = pyproject.table("build-system").get("build-backend")
    if backend == "cuda_build_ext.backend" or declared_extensions(os.getcwd()):
        from .._backend import hooks  # imports setuptools, which the other commands don't need

        with exported(arch_variables(arch, current_context(quiet=True))):
            hooks.build_in_place(settings)
        return 0
    if not os.path.isfile("setup.py"):
        raise BuildError(
            "this project has no setup.py, and declares no extension",
            fix="add a [[tool.cuda-build-ext.extensions]] table to pyproject.toml",
        )
    return _run_setup_py(settings, arch)


def _run_setup_py(settings: dict[str, str], arch: str | None) -> int:
    """Run setup.py with the import hook, since it may name torch's builder."""
    from .._setuptools import setup_run  # imports setuptools too

    arguments = setup_run.python_arguments(setup_run.setup_arguments(settings))
    # A name such as `--build-option` is setuptools' own, and is among the arguments now.
    ours = {name: value for name, value in settings.items() if not name.startswith("--")}
    context = current_context(ours, quiet=True)
    variables = hooked_environment(context, arch)
    # The hook turns repairs on for other people's projects, but this project is the user's own.
    variables[variable_of("repair")] = str(context.settings.repair)
    for name, value in ours.items():
        variables[variable_of(name)] = value
    return subprocess.call([sys.executable, *arguments], env=variables)
