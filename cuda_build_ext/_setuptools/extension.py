"""`CppExtension` and `CUDAExtension`.

They don't look for a toolkit, so a project's metadata can be read without CUDA or torch.
"""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from setuptools import Extension

from .._settings.declared import DeclaredExtension
from .._settings.tables import read_table
from .._toolchain.torch_install import layout_of, torch_directory

CUDA_LIBRARIES = ("cudart", "c10_cuda", "torch_cuda")
Sources = Iterable[str | os.PathLike[str]]
# The keys of a declared extension that `Extension` doesn't take itself.
_OWN_KEYS = {key.name for key in fields(DeclaredExtension)} - {
    *("name", "sources", "include_dirs", "libraries", "library_dirs", "depends", "optional")
}


class TorchExtension(Extension):
    """An extension made by `CppExtension` or `CUDAExtension`."""

    is_cuda = False
    include_packages: tuple[str, ...] = ()
    openmp = False
    declared = DeclaredExtension()  # its table in pyproject.toml, or those keys as arguments
    # `declarations.finish` sets the following.
    is_finished = False
    is_cpu_variant = False
    # An sdist also needs the sources of the variant that isn't built, and the generator.
    other_sources: tuple[str, ...] = ()

    @property
    def torch_libraries(self) -> list[str]:
        """The libraries of torch that even an extension with no CUDA links."""
        return ["c10", "torch", "torch_cpu", *([] if self.py_limited_api else ["torch_python"])]

    def declare(self, declared: DeclaredExtension) -> None:
        """Apply the keys that `Extension` doesn't have. `declarations` carries out the rest."""
        self.declared = declared
        self.include_packages, self.openmp = declared.include_packages, declared.openmp
        self.define_macros = [*self.define_macros, *as_macros(declared.defines)]
        self.extra_link_args = [*self.extra_link_args, *declared.link_flags]
        self.add_flags("cxx", declared.cxx_flags)
        self.add_flags("nvcc", [*declared.nvcc_flags, *(["-rdc=true"] if declared.rdc else [])])
        if declared.limited_api:
            self.py_limited_api = True
            self.libraries = [name for name in self.libraries if name != "torch_python"]

    def add_flags(self, compiler: str, flags: Sequence[str]) -> None:
        """Add to one group of `extra_compile_args`, without changing the caller's lists."""
        if not flags:
            return
        groups: Any = self.extra_compile_args
        if not isinstance(groups, Mapping):
            groups = {"cxx": copy.copy(groups), "nvcc": copy.copy(groups)}
        present = groups.get(compiler) or ()
        if not isinstance(present, str):  # the build refuses a string, and says what to write
            self.extra_compile_args = {**groups, compiler: [*present, *flags]}  # type: ignore[assignment]


def as_macros(defines: Iterable[str]) -> list[tuple[str, str | None]]:
    """Turn `NAME` and `NAME=value` into setuptools' pairs."""
    parts = [define.partition("=") for define in defines]
    return [(name, value if sign else None) for name, sign, value in parts]


def declaration_of(extension: Extension) -> DeclaredExtension:
    """Return an extension's keys. They are empty for a plain `Extension`."""
    return extension.declared if isinstance(extension, TorchExtension) else DeclaredExtension()


def CppExtension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> Extension:  # noqa: N802
    """Return a `setuptools.Extension` with torch's include directories and libraries added.

    The arguments are those of `Extension`. `extra_compile_args` may also be a dictionary with the
    keys `"cxx"` and `"nvcc"`. It needs neither torch nor a toolkit until it is built.

    Each key of an extension in pyproject.toml is an argument too, with underscores:
    `supported_archs=">=8.9"`, `source_flags={"csrc/slow.cu": ["-O1"]}` or `openmp=True`, say.
    None stands for an argument that isn't given. `sources` and `depends` may have globs. Raises
    `SettingError` for a bad value.
    """
    return _extension(name, sources, *args, **kwargs)


def CUDAExtension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> Extension:  # noqa: N802
    """Return an extension as `CppExtension` does, which also links to the CUDA runtime.

    `dlink=True` adds a device link, for relocatable device code. `dlink_libraries` does too, and
    names the libraries of device code to link.
    """
    device_libraries = kwargs.pop("dlink_libraries", None) or []
    links_device_code = kwargs.pop("dlink", False) or device_libraries
    extension = _extension(name, sources, *args, **kwargs)
    extension.is_cuda = True
    extension.libraries += CUDA_LIBRARIES
    if links_device_code:
        dlink = ["-dlink", *(f"-l{library}" for library in device_libraries)]
        extension.add_flags("nvcc_dlink", dlink)
    return extension


def _extension(name: str, sources: Sources, *args: Any, **kwargs: Any) -> TorchExtension:
    """Make an extension with torch's directories and CPU libraries."""
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    keys = {key: kwargs.pop(key) for key in list(kwargs) if key in _OWN_KEYS}
    given = {key: value for key, value in keys.items() if value is not None}
    values = read_table(DeclaredExtension, given, lambda key: f"{name}: {key}")
    extension = TorchExtension(name, [os.fspath(source) for source in listed], *args, **kwargs)
    extension.language = "c++"
    # Callers often share one list between extensions, so each list is copied before it grows.
    extension.include_dirs = list(extension.include_dirs)
    extension.library_dirs = list(extension.library_dirs)
    extension.libraries = [*extension.libraries, *extension.torch_libraries]
    extension.declare(DeclaredExtension(name=name, **values))
    directory = torch_directory()
    torch = layout_of(directory) if directory else None
    if torch:
        extension.include_dirs += torch.include_dirs
        extension.library_dirs.append(str(torch.library_dir))
    if sys.platform == "win32" and torch and (torch.library_dir / "sleef.lib").exists():
        extension.libraries.append("sleef")
    return extension
