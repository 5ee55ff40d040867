"""Build PyTorch CUDA extensions: correctly, with nothing to configure, and fast."""

from __future__ import annotations

import importlib

# Names load on first use, and `typing` not at all, so that importing this package costs nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .fronts.build_ext import BuildExtension as BuildExtension
    from .fronts.classic import append_nvcc_threads as append_nvcc_threads
    from .fronts.classic import (
        check_cuda_torch_binary_vs_bare_metal as check_cuda_torch_binary_vs_bare_metal,
    )
    from .fronts.classic import get_cuda_bare_metal_version as get_cuda_bare_metal_version
    from .fronts.classic import get_last_arch_torch as get_last_arch_torch
    from .fronts.classic import raise_if_cuda_home_none as raise_if_cuda_home_none
    from .fronts.extension import CppExtension as CppExtension
    from .fronts.extension import CUDAExtension as CUDAExtension
    from .fronts.helpers import default_arch_list as default_arch_list
    from .fronts.helpers import find_toolkit as find_toolkit
    from .fronts.helpers import gencode_flags as gencode_flags
    from .fronts.helpers import include_paths as include_paths
    from .fronts.helpers import library_paths as library_paths
    from .fronts.helpers import parse_arch_list as parse_arch_list
    from .fronts.helpers import parse_nvcc_version as parse_nvcc_version
    from .fronts.jit.conveniences import compile_inline as compile_inline
    from .fronts.jit.conveniences import get_cuda_info as get_cuda_info
    from .fronts.jit.conveniences import get_plugin as get_plugin
    from .fronts.jit.load import load as load
    from .fronts.jit.load import load_inline as load_inline
    from .values.errors import BuildError as BuildError

    CUDA_HOME: str | None

__version__ = "0.1.0"
verbosity = "brief"  # of get_plugin: "none", "brief" or "full"

_HOMES = {
    "BuildError": "values.errors",
    "BuildExtension": "fronts.build_ext",
    "CppExtension": "fronts.extension",
    "CUDAExtension": "fronts.extension",
    "append_nvcc_threads": "fronts.classic",
    "check_cuda_torch_binary_vs_bare_metal": "fronts.classic",
    "get_cuda_bare_metal_version": "fronts.classic",
    "get_last_arch_torch": "fronts.classic",
    "raise_if_cuda_home_none": "fronts.classic",
    "default_arch_list": "fronts.helpers",
    "find_toolkit": "fronts.helpers",
    "gencode_flags": "fronts.helpers",
    "include_paths": "fronts.helpers",
    "library_paths": "fronts.helpers",
    "parse_arch_list": "fronts.helpers",
    "parse_nvcc_version": "fronts.helpers",
    "load": "fronts.jit.load",
    "load_inline": "fronts.jit.load",
    "compile_inline": "fronts.jit.conveniences",
    "get_cuda_info": "fronts.jit.conveniences",
    "get_plugin": "fronts.jit.conveniences",
}
__all__ = ["CUDA_HOME", *_HOMES]


def __getattr__(name: str) -> object:
    if name == "CUDA_HOME":
        return importlib.import_module(".fronts.helpers", __name__).cuda_home()
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
