"""The checks that `doctor` makes only on Windows. Each raises `BuildError` for a problem."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from .._build.context import BuildContext
from .._environment import Environment
from .._errors import BuildError
from .._process import run_capture
from .._toolchain import msvc
from .._toolchain.msvc import Msvc
from .._toolchain.toolkits import Toolkit

# Windows' limit of 260 includes a closing NUL. cl.exe has it even where long paths are enabled.
_MAX_PATH = 259
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# A file of the Windows SDK, by the variable that lists the directories in which it is looked for.
_SDK_FILES = (("INCLUDE", "corecrt.h"), ("INCLUDE", "windows.h"), ("LIB", "kernel32.lib"))
_ALLOWS_ANY_COMPILER = "-allow-unsupported-compiler"


def check_python() -> None:
    """Check for Python's headers and import library, which an embedded Python lacks."""
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    name = "python{}{}{}.lib".format(*sys.version_info[:2], threading)
    # setuptools looks for the library in the environment, and in the Python it was made from.
    libraries = [Path(prefix, "libs", name) for prefix in (sys.base_exec_prefix, sys.exec_prefix)]
    header = Path(sysconfig.get_path("include"), "Python.h")
    for what, paths in (("library", libraries), ("header", [header])):
        if not any(path.is_file() for path in paths):
            raise BuildError(
                f"Python's {what} {paths[0]} is missing",
                "an embedded or portable Python has no include and libs directories",
                fix="winget install Python.Python.{}.{}".format(*sys.version_info)
                + "  (then use that Python, or copy those two directories from it)",
            )


def check_torch_paths(context: BuildContext) -> None:
    """Check that cl.exe can open each of torch's headers."""
    if context.framework:
        headers = map(str, Path(context.framework.tree_shaken_headers).rglob("*.h"))
        _check_length(max(headers, key=len, default=""), "the environment", "C:\\venv")


def check_project_paths(context: BuildContext) -> None:
    """Check that the objects of the project in the current directory can be written."""
    if os.path.isfile("setup.py") or os.path.isfile("pyproject.toml"):
        platform = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        directory = Path("build", f"temp.{platform}", "Release").absolute()
        # nvcc writes a list of dependencies beside each object.
        outputs = (str(directory / source.with_suffix(".obj.d")) for source in _sources())
        _check_length(max(outputs, key=len, default=""), "the project", "C:\\src")


def _sources() -> Iterator[Path]:
    """Yield the C, C++ and CUDA sources below the current directory, outside any environment."""
    for directory, subdirectories, names in os.walk(os.curdir):
        subdirectories[:] = [name for name in subdirectories if _may_hold_sources(name)]
        for name in names:
            if name.endswith(_SOURCE_SUFFIXES):
                yield Path(directory, name)


def _may_hold_sources(name: str) -> bool:
    # Vendored libraries such as CUTLASS bring deep trees of examples and tests, which aren't built.
    others = ("build", "site-packages", "examples", "test", "tests", "tools")
    return not name.startswith(".") and name not in others


def _check_length(path: str, what: str, example: str) -> None:
    if len(path) > _MAX_PATH:
        raise BuildError(
            f"a build needs a path of {len(path)} characters, and cl.exe's limit is 260",
            path,
            fix=f"move {what} to a shorter path, such as {example}",
        )


def check_compiler(compiler: Msvc, toolkit: Toolkit | None, environment: Environment) -> None:
    """Check that nvcc accepts the compiler, unless the user has told it to take any."""
    flags = [environment.get(name) or "" for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
    problem = msvc.too_new(compiler, toolkit) if toolkit else None
    if problem and _ALLOWS_ANY_COMPILER not in " ".join(flags):
        raise problem


def check_sdk(compiler: Msvc, environment: Environment) -> None:
    """Check that the compiler is given the Windows SDK, which has even C's own headers."""
    variables = {**environment.variables, **compiler.variables}
    for variable, name in _SDK_FILES:
        directories = filter(None, variables.get(variable, "").split(os.pathsep))
        if not any(Path(directory, name).is_file() for directory in directories):
            fix = "in the Visual Studio Installer, choose Modify, and add the Windows 11 SDK"
            if compiler.is_from_prompt:
                fix = f"use an ordinary prompt; if this stays, {fix}"
            raise BuildError(
                "the Windows SDK was not found", f"no directory in {variable} has {name}", fix=fix
            )


def missing_math_headers(toolkit: Toolkit) -> BuildError | None:
    """Return a warning for a bare compiler. On Linux, torch itself brings these headers."""
    names = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
    if all(Path(toolkit.include_dirs[0], name).is_file() for name in names):
        return None
    fix = f"install all of CUDA {toolkit.release} from https://developer.nvidia.com/cuda-downloads"
    if Path(toolkit.root).parent.name == "nvidia":  # NVIDIA's wheels
        fix = f'pip install "cuda-toolkit[cublas,cusparse,cusolver]=={toolkit.release}.*"'
    summary = "the toolkit lacks the math libraries' headers, which ATen/cuda/CUDAContext.h needs"
    return BuildError(summary, fix=fix)


def compile_kernel(source: Path, arch: str, compiler: Msvc, context: BuildContext) -> None:
    """Build a CUDA source into an executable beside it."""
    executable = str(source.with_suffix(".exe"))
    environment = Environment({**context.environment.variables, **compiler.variables})
    # `run_capture` withholds these variables, as our own builds put them on the command line.
    flags = [context.environment.get(f"NVCC_{end}_FLAGS") or "" for end in ("PREPEND", "APPEND")]
    argv = [context.toolkit.nvcc, *" ".join(flags).split(), "--use-local-env", f"-arch={arch}"]
    result = run_capture(
        [*argv, source.name, "-o", executable], environment, 600, str(source.parent)
    )
    if not result.ok:
        raise BuildError("nvcc can't build a test kernel", *result.text.strip().splitlines()[-5:])
