"""Commands for `compile_commands.json`, with Clang's flags for CUDA: clangd can't read nvcc's."""

from __future__ import annotations

import re

from .._model.nvcc_args import parse_nvcc_args
from .._model.plan import CompileCommand


def clang_arguments(compile: CompileCommand) -> list[str]:
    """Spell a compile command as Clang would take it."""
    if compile.toolkit is None:
        return [compile.program, *compile.flags, "-c", compile.source]
    flags = ["-xcuda", f"--cuda-path={compile.toolkit.root}", "-Wno-unknown-cuda-version"]
    flags += compile.verbatim_flags
    options = parse_nvcc_args(compile.flags)
    for option in options:
        if option.name in ("-D", "-U", "-I", "-isystem", "-include"):
            flags += [option.name, option.value]
        elif option.name == "-std":
            flags.append(f"-std={option.value}")
        elif option.name == "-rdc" and option.value == "true":
            flags.append("-fgpu-rdc")
    targets = " ".join(option.value for option in options if option.name in ("-gencode", "-arch"))
    if first := re.search(r"(?:sm|compute)_(\d+a?)", targets):
        flags.append(f"--cuda-gpu-arch=sm_{first[1]}")
    return ["clang++", *flags, "-c", compile.source]
