"""Make setuptools extensions from those that pyproject.toml declares."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from setuptools import Extension

from .._build.failures import with_submodule_cause
from .._errors import SettingError
from .._request import is_cuda_library, uses_cuda
from .._settings.declared import DeclaredExtension
from .._setuptools.declarations import files_matching
from .._setuptools.extension import CppExtension, CUDAExtension, TorchExtension


def make_extension(declared: DeclaredExtension) -> Extension:
    """Make one extension. Unlike in a setup.py, each of its paths and globs must lead somewhere."""
    name = declared.name
    sources = _expand(declared.sources, name, "sources")
    if declared.cpu:
        cpu_sources = tuple(_expand(declared.cpu.sources, name, "sources"))
        declared = replace(declared, cpu=replace(declared.cpu, sources=cpu_sources))
    is_cuda = uses_cuda(sources) or any(map(is_cuda_library, declared.libraries))
    constructor = CUDAExtension if is_cuda else CppExtension
    extension = constructor(
        name,
        sources,
        include_dirs=[_existing_directory(directory, name) for directory in declared.include_dirs],
        libraries=list(declared.libraries),
        library_dirs=list(declared.library_dirs),
        extra_compile_args={"cxx": [], "nvcc": []},
        depends=_expand(declared.depends, name, "depends"),
        optional=declared.optional,
    )
    assert isinstance(extension, TorchExtension)
    extension.declare(declared)
    return extension


def _expand(patterns: Iterable[str], name: str, key: str) -> list[str]:
    """List the files that match these globs. `name` and `key` say where they are, for an error."""
    found: list[str] = []
    for pattern in patterns:
        matches = files_matching(pattern)
        if not matches:
            fix = f'write "{pattern.rstrip("/")}/*.cu"' if os.path.isdir(pattern) else ""
            summary = f"pyproject.toml: {name}: {key}: no file matches {pattern!r}"
            raise with_submodule_cause(SettingError(summary, fix=fix), [pattern])
        found += matches
    return list(dict.fromkeys(found))


def _existing_directory(directory: str, name: str) -> str:
    """Return an include directory in the spelling that exists, with or without backslashes."""
    for spelled in (directory, directory.replace("\\", "/")):
        if os.path.isdir(spelled):
            return spelled
    summary = f"pyproject.toml: {name}: include-dirs: {directory!r} is not a directory"
    raise with_submodule_cause(SettingError(summary), [directory])
