"""Decide whether a library for Windows loads under this Python and torch, without loading it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping

from .._environment import Environment
from .._errors import BuildError
from .._toolchain.locations import search_path
from .._toolchain.toolkit_choice import reinstall_with_cuda
from .._toolchain.torch_install import Framework
from .build_record import is_torch_dll
from .hints import ANOTHER_TORCH, REINSTALL
from .pe import open_pe


def dll_problem(
    name: str,
    imports: Mapping[str, Iterable[str]],
    bundled: Collection[str],
    torch: Framework | None,
    environment: Environment,
) -> BuildError | None:
    """Check what a library imports from Python, torch and the CUDA runtime.

    Other DLLs aren't looked for, as a package can add any directory to the search at import.
    `bundled` has the lower-case names of the libraries that come with it.
    """
    for dll, symbols in imports.items():
        if dll.lower() in bundled:
            continue
        python = re.fullmatch(r"python(3\d+)\w*\.dll", dll, re.IGNORECASE)
        if python and python[1] != "{}{}".format(*sys.version_info):
            return BuildError(f"{name} is for another Python: it needs {dll}", fix=REINSTALL)
        if is_torch_dll(dll):
            problem = _torch_problem(name, dll, symbols, torch)
            if problem:
                return problem
        elif dll.lower().startswith("cudart64_"):
            directories = [*(torch.library_dirs if torch else ()), *search_path(environment)]
            if _find(dll, directories) is None:
                cause = "cause: it was built for another major version of CUDA than this torch has"
                return BuildError(f"{name} needs {dll}, which isn't found", cause, fix=REINSTALL)
    return None


def _torch_problem(
    name: str, dll: str, symbols: Iterable[str], torch: Framework | None
) -> BuildError | None:
    """Check that torch has this DLL, and that the DLL has each of these symbols."""
    if torch is None:
        return BuildError(f"{name} needs torch, which is not installed", fix="pip install torch")
    # conda keeps the DLLs apart from the package.
    path = _find(dll, [*torch.library_dirs, os.path.join(sys.base_prefix, "Library", "bin")])
    if path is None:
        summary = f"{name} needs {dll}, which this torch lacks"
        return BuildError(summary, fix=reinstall_with_cuda("torch"))
    with open_pe(path) as file:
        missing = sorted(set(symbols) - file.exports())
    if not missing:
        return None
    return BuildError(
        f"{name} needs {missing[0]}, which this torch's {dll} lacks",
        f"cause: {ANOTHER_TORCH.cause}",
        fix=ANOTHER_TORCH.fix,
    )


def _find(dll: str, directories: Iterable[str]) -> str | None:
    paths = (os.path.join(directory, dll) for directory in directories)
    return next(filter(os.path.isfile, paths), None)
