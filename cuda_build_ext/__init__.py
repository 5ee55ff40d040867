"""Build PyTorch CUDA extensions: correctly, with nothing to configure, and fast."""

from __future__ import annotations

import importlib

# Importing this package must cost nothing. So each public name is imported on first use, and
# `typing` is never imported. Type checkers treat any variable of this name as true.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._errors import BuildError as BuildError
    from ._errors import BuildTimeoutError as BuildTimeoutError
    from ._errors import CompileError as CompileError
    from ._errors import Diagnostic as Diagnostic
    from ._errors import MachineError as MachineError
    from ._errors import MemoryLimitError as MemoryLimitError
    from ._errors import SettingError as SettingError
    from ._jit.api import build as build
    from ._jit.api import build_inline as build_inline
    from ._jit.api import build_many as build_many
    from ._jit.api import compile_inline as compile_inline
    from ._jit.api import get_cuda_info as get_cuda_info
    from ._jit.api import get_plugin as get_plugin
    from ._jit.api import load as load
    from ._jit.api import load_inline as load_inline
    from ._jit.result import BuildResult as BuildResult
    from ._jit.result import Kernel as Kernel
    from ._jit.result import open_result as open_result
    from ._run.activation import activate as activate
    from ._run.activation import deactivate as deactivate
    from ._setuptools.build_ext import BuildExtension as BuildExtension
    from ._setuptools.extension import CppExtension as CppExtension
    from ._setuptools.extension import CUDAExtension as CUDAExtension
    from ._setuptools.helpers import append_nvcc_threads as append_nvcc_threads
    from ._setuptools.helpers import (
        check_cuda_torch_binary_vs_bare_metal as check_cuda_torch_binary_vs_bare_metal,
    )
    from ._setuptools.helpers import default_arch_list as default_arch_list
    from ._setuptools.helpers import find_toolkit as find_toolkit
    from ._setuptools.helpers import gencode_flags as gencode_flags
    from ._setuptools.helpers import get_cuda_bare_metal_version as get_cuda_bare_metal_version
    from ._setuptools.helpers import get_last_arch_torch as get_last_arch_torch
    from ._setuptools.helpers import include_paths as include_paths
    from ._setuptools.helpers import library_paths as library_paths
    from ._setuptools.helpers import parse_arch_list as parse_arch_list
    from ._setuptools.helpers import parse_nvcc_version as parse_nvcc_version
    from ._setuptools.helpers import raise_if_cuda_home_none as raise_if_cuda_home_none
    from ._toolchain.architectures import Arch as Arch
    from ._toolchain.toolkits import Toolkit as Toolkit

    CUDA_HOME: str | None

__version__: str
verbosity = "brief"  # how much get_plugin prints: "none", "brief" or "full"

_NAMES_BY_MODULE = {
    "_errors": (
        "BuildError",
        "BuildTimeoutError",
        "CompileError",
        "Diagnostic",
        "MachineError",
        "MemoryLimitError",
        "SettingError",
    ),
    "_jit.api": (
        "build",
        "build_inline",
        "build_many",
        "compile_inline",
        "get_cuda_info",
        "get_plugin",
        "load",
        "load_inline",
    ),
    "_jit.result": ("BuildResult", "Kernel", "open_result"),
    "_run.activation": ("activate", "deactivate"),
    "_setuptools.build_ext": ("BuildExtension",),
    "_setuptools.extension": ("CppExtension", "CUDAExtension"),
    "_setuptools.helpers": (
        "append_nvcc_threads",
        "check_cuda_torch_binary_vs_bare_metal",
        "default_arch_list",
        "find_toolkit",
        "gencode_flags",
        "get_cuda_bare_metal_version",
        "get_last_arch_torch",
        "include_paths",
        "library_paths",
        "parse_arch_list",
        "parse_nvcc_version",
        "raise_if_cuda_home_none",
    ),
    "_toolchain.architectures": ("Arch",),
    "_toolchain.toolkits": ("Toolkit",),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = ["CUDA_HOME", *_MODULE_OF]


def __getattr__(name: str) -> object:
    """Import the module that defines a public name when that name is first used."""
    if name == "CUDA_HOME":
        return importlib.import_module("._setuptools.helpers", __name__).cuda_home()
    if name == "__version__":
        return importlib.import_module("._version", __name__).__version__
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
