"""Find the CUDA toolkits on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from .._config.environment import Environment
from .._console.reporter import Reporter
from .._model.errors import SettingError
from .._model.toolchain import Framework, Toolkit, Unusable
from .locations import NVCC, find_programs, nvcc_candidates
from .nvcc import describe


def chosen_by_user(environment: Environment, reporter: Reporter) -> Toolkit | Unusable | None:
    """Describe the toolkit that `CUDACXX`, `CUDA_HOME` or `CUDA_PATH` names, if one is set."""
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        if value := environment.get(variable):
            path = _nvcc_named_by(variable, value, environment, reporter)
            return describe(path, variable, environment)
    return None


def installed(
    environment: Environment, framework: Framework | None, in_system: bool = True
) -> list[Toolkit | Unusable]:
    """Describe each toolkit once, the most expected first."""
    seen: set[str] = set()
    found = []
    for path, origin in nvcc_candidates(
        environment, framework.root if framework else None, in_system
    ):
        if os.path.isfile(path) and (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            found.append(toolkit := describe(path, origin, environment))
            if isinstance(toolkit, Toolkit):
                seen.update(toolkit.programs)  # the nvcc behind a wrapper script
    return found


def versioned_libraries(folders: Iterable[str]) -> dict[str, str]:
    """Map `name` to `libname.so.N` where there is no `libname.so`, as in NVIDIA's wheels."""
    files = [name for folder in folders if os.path.isdir(folder) for name in os.listdir(folder)]
    found: dict[str, str] = {}
    for name in files:
        versioned = re.fullmatch(r"lib(.+)\.so\.\d+", name)
        if versioned and f"lib{versioned[1]}.so" not in files:
            found.setdefault(versioned[1], name)
    return found


def _nvcc_named_by(variable: str, value: str, environment: Environment, reporter: Reporter) -> str:
    """Find the nvcc that a variable means, forgiving near misses. Raises `SettingError`."""
    path = os.path.abspath(os.path.expanduser(value.strip("\"'")))
    if variable == "CUDACXX" and (found := find_programs(value, environment)):
        return found[0]
    usual = os.path.join(path, "bin", NVCC)
    if os.path.isfile(usual):
        return usual
    near = [path, os.path.join(path, NVCC)] if os.path.basename(path) in ("bin", NVCC) else []
    # A folder inside the toolkit, or a list of folders as PATH would have.
    near += [os.path.join(path, *[os.pardir] * up, "bin", NVCC) for up in _levels_inside(path)]
    near += [os.path.join(part, "bin", NVCC) for part in value.split(os.pathsep) if part]
    for nvcc in filter(os.path.isfile, near):
        root = os.path.dirname(os.path.dirname(os.path.abspath(nvcc)))
        reporter.warn(f"{variable}={value} is not a toolkit's top folder; using {root}")
        return nvcc
    others = [found for found in installed(environment, None) if isinstance(found, Toolkit)]
    fix = f"unset {variable}"
    if others:
        right = others[0].nvcc if variable == "CUDACXX" else others[0].root
        fix += f", or export {variable}={right}"
    what = "has no bin/nvcc" if os.path.isdir(path) else "does not exist"
    raise SettingError(f"{variable}={value} {what}", fix=fix)


def _levels_inside(path: str) -> list[int]:
    """Guess from its name how far below a toolkit's top this folder is. Empty if it isn't."""
    if os.path.basename(os.path.dirname(path)) == "targets":
        return [2]
    return [1] if os.path.basename(path) in ("include", "lib", "lib64") else []
