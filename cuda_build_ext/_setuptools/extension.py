"""The Extension constructors. They look for no toolkit, so metadata needs neither it nor torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from setuptools import Extension

from .._probe.torch_install import include_dirs, torch_folder

CUDA_LIBRARIES = ("cudart", "c10_cuda", "torch_cuda")
Sources = Iterable[str | os.PathLike[str]]


class TorchExtension(Extension):
    """Made by one of our constructors."""

    is_cuda = False


def CppExtension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> Extension:  # noqa: N802
    """An extension that uses torch's C++ API. Takes the arguments of `setuptools.Extension`."""
    return _extension(name, sources, *args, **kwargs)


def CUDAExtension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> Extension:  # noqa: N802
    """As `CppExtension`, with CUDA. `dlink=True` or `dlink_libraries` adds a device link."""
    device_libraries = kwargs.pop("dlink_libraries", None) or []
    links_device_code = kwargs.pop("dlink", False) or device_libraries
    extension = _extension(name, sources, *args, **kwargs)
    extension.is_cuda = True
    extension.libraries += CUDA_LIBRARIES
    if links_device_code:
        flags: Any = extension.extra_compile_args
        if not isinstance(flags, dict):
            flags = {"cxx": list(flags), "nvcc": list(flags)}
        own = [*flags.get("nvcc_dlink", ()), "-dlink", *(f"-l{each}" for each in device_libraries)]
        extension.extra_compile_args = {**flags, "nvcc_dlink": own}  # type: ignore[assignment]
    return extension


def _extension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> TorchExtension:
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    extension = TorchExtension(name, [os.fspath(each) for each in listed], *args, **kwargs)
    extension.language = "c++"
    # New lists: callers often share one between extensions.
    folder = torch_folder()
    extension.include_dirs = [*extension.include_dirs, *(include_dirs(folder) if folder else ())]
    extension.library_dirs = [*extension.library_dirs, *([str(folder / "lib")] if folder else ())]
    extension.libraries = [*extension.libraries, "c10", "torch", "torch_cpu"]
    if not extension.py_limited_api:
        extension.libraries.append("torch_python")
    if sys.platform == "win32" and folder and (folder / "lib" / "sleef.lib").exists():
        extension.libraries.append("sleef")
    return extension
