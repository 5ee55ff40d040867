"""Generate the names without a version that CUDA 12 had for the driver's function types.

CUDA 12 defined `PFN_cuInit` as a macro for the newest of `PFN_cuInit_v2000` and its kin. CUDA 13
has only the latter, so the macros are made from the toolkit's own header.
"""

from __future__ import annotations

import re
from pathlib import Path

from ..._plan.commands import CompileCommand
from ..._process import read_text
from ..._toolchain.flags import Trait, values_with

_TYPEDEF = re.compile(r"\*\s*(PFN_cu\w+?)_v(\d{4,5})(_ptds|_ptsz)?\)")
_CUDA_13 = 13000
# CUDA 12 didn't give these the newest version.
_IRREGULAR = ("PFN_cuCtxCreate", "PFN_cuGraphInstantiate")


def header_for(command: CompileCommand) -> str:
    """Return the macros for the `cudaTypedefs.h` that this command finds."""
    directories = list(values_with(Trait.SEARCH_PATH, command.options))
    if command.toolkit is not None:
        directories += command.toolkit.include_dirs
    for directory in [*directories, *command.compiler.include_dirs]:
        text = read_text(Path(command.directory, directory, "cudaTypedefs.h"))
        if text:
            return macros_for(text)
    return ""


def macros_for(typedefs: str) -> str:
    """Return a macro for each function in the text of `cudaTypedefs.h`.

    A function that CUDA 13 changed gets none. The driver would hand out the new function, and a
    call through the old type would pass it the wrong arguments.
    """
    newest: dict[str, dict[str, int]] = {}  # by name, and by the suffix for per-thread streams
    for name, version, suffix in _TYPEDEF.findall(typedefs):
        versions = newest.setdefault(name, {})
        versions[suffix] = max(int(version), versions.get(suffix, 0))
    lines = []
    for name, versions in newest.items():
        if name in _IRREGULAR or "" not in versions or max(versions.values()) >= _CUDA_13:
            continue
        usual = versions.pop("")
        value = f"{name}_v{usual}"
        for suffix, per_thread in versions.items():  # the header's own macro chooses among the two
            value = f"__API_TYPEDEF{suffix.upper()}({name}, {usual}, {per_thread})"
        lines += [f"#ifndef {name}", f"#define {name} {value}", "#endif"]
    return "\n".join([*lines, ""])
