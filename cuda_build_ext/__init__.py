"""Build PyTorch CUDA extensions: correctly, with nothing to configure, and fast."""

from __future__ import annotations

import importlib

# Names load on first use, and `typing` not at all, so that importing this package costs nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._compat.classic import append_nvcc_threads as append_nvcc_threads
    from ._compat.classic import (
        check_cuda_torch_binary_vs_bare_metal as check_cuda_torch_binary_vs_bare_metal,
    )
    from ._compat.classic import get_cuda_bare_metal_version as get_cuda_bare_metal_version
    from ._compat.classic import get_last_arch_torch as get_last_arch_torch
    from ._compat.classic import raise_if_cuda_home_none as raise_if_cuda_home_none
    from ._compat.helpers import default_arch_list as default_arch_list
    from ._compat.helpers import find_toolkit as find_toolkit
    from ._compat.helpers import gencode_flags as gencode_flags
    from ._compat.helpers import include_paths as include_paths
    from ._compat.helpers import library_paths as library_paths
    from ._compat.helpers import parse_arch_list as parse_arch_list
    from ._compat.helpers import parse_nvcc_version as parse_nvcc_version
    from ._jit.api import load as load
    from ._jit.api import load_inline as load_inline
    from ._jit.conveniences import compile_inline as compile_inline
    from ._jit.conveniences import get_cuda_info as get_cuda_info
    from ._jit.conveniences import get_plugin as get_plugin
    from ._model.arch import Arch as Arch
    from ._model.errors import BuildError as BuildError
    from ._model.errors import CompileError as CompileError
    from ._model.errors import SettingError as SettingError
    from ._model.toolchain import Toolkit as Toolkit
    from ._setuptools.build_ext import BuildExtension as BuildExtension
    from ._setuptools.extension import CppExtension as CppExtension
    from ._setuptools.extension import CUDAExtension as CUDAExtension

    CUDA_HOME: str | None

__version__: str
verbosity = "brief"  # of get_plugin: "none", "brief" or "full"

_HOMES = {
    "Arch": "_model.arch",
    "BuildError": "_model.errors",
    "CompileError": "_model.errors",
    "SettingError": "_model.errors",
    "Toolkit": "_model.toolchain",
    "BuildExtension": "_setuptools.build_ext",
    "CppExtension": "_setuptools.extension",
    "CUDAExtension": "_setuptools.extension",
    "append_nvcc_threads": "_compat.classic",
    "check_cuda_torch_binary_vs_bare_metal": "_compat.classic",
    "get_cuda_bare_metal_version": "_compat.classic",
    "get_last_arch_torch": "_compat.classic",
    "raise_if_cuda_home_none": "_compat.classic",
    "default_arch_list": "_compat.helpers",
    "find_toolkit": "_compat.helpers",
    "gencode_flags": "_compat.helpers",
    "include_paths": "_compat.helpers",
    "library_paths": "_compat.helpers",
    "parse_arch_list": "_compat.helpers",
    "parse_nvcc_version": "_compat.helpers",
    "load": "_jit.api",
    "load_inline": "_jit.api",
    "compile_inline": "_jit.conveniences",
    "get_cuda_info": "_jit.conveniences",
    "get_plugin": "_jit.conveniences",
}
__all__ = ["CUDA_HOME", *_HOMES]


def __getattr__(name: str) -> object:
    if name == "CUDA_HOME":
        return importlib.import_module("._compat.helpers", __name__).cuda_home()
    if name == "__version__":
        return importlib.import_module("._version", __name__).__version__
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
