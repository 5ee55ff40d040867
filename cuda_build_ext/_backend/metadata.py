"""Work out the requirements, version labels and tags that follow from a project's extensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from setuptools import Extension

from .. import _request
from .._plan.project_flags import number_macro, stable_abi_floor
from .._setuptools.source_files import all_flags
from .._toolchain.torch_install import Framework
from .._version import Version

# Matches what `torch_requirement` returns.
TORCH_PIN = r"torch(?:==\d+\.\d+\.\*|>=\d+\.\d+\.0\.dev0)"


def uses_cuda(extension: Extension) -> bool:
    return _request.uses_cuda(extension.sources, extension.libraries)


def uses_gpu(extension: Extension) -> bool:
    """Return whether an extension uses CUDA, or has been converted from that to ROCm."""
    return uses_cuda(extension) or "amdhip64" in extension.libraries


def uses_torch(extension: Extension) -> bool:
    return any(library.startswith(("torch", "c10")) for library in extension.libraries)


def oldest_stable_torch(extensions: Sequence[Extension], torch: Framework) -> Version | None:
    """Return the oldest torch that loads all of them, if all their flags ask for the stable ABI."""
    floors = []
    for extension in filter(uses_torch, extensions):
        cxx_flags, nvcc_flags = all_flags(extension, "cxx"), all_flags(extension, "nvcc")
        floor = stable_abi_floor(extension.sources, cxx_flags, nvcc_flags, torch)
        if floor is None:
            return None
        floors.append(floor)
    return max(floors, default=None)


def torch_requirement(extensions: Sequence[Extension], torch: Framework) -> str:
    """Return the requirement on torch of a wheel with these extensions."""
    floor = oldest_stable_torch(extensions, torch)
    # Without `.dev0`, a nightly or source build of the oldest version would count as too old.
    return f"torch>={floor}.0.dev0" if floor else exact_requirement(torch)


def exact_requirement(torch: Framework) -> str:
    """Return the requirement that admits only this minor version of torch."""
    return f"torch=={torch.short_version}.*"


def local_label(extensions: Sequence[Extension], torch: Framework) -> str:
    """Return a local version label, such as `cu130torch2.14`."""
    has_cuda = any(map(uses_cuda, extensions))
    device = "cu{}{}".format(*torch.cuda) if torch.cuda and has_cuda else "cpu"
    if torch.hip and any(map(uses_gpu, extensions)):
        device = f"rocm{torch.hip.replace('.', '')}"
    return f"{device}torch{oldest_stable_torch(extensions, torch) or torch.short_version}"


def drop_limited_api(extension: Extension) -> None:
    """Make an extension use Python's full API."""
    extension.py_limited_api = False
    extension.define_macros = [
        macro for macro in extension.define_macros if macro[0] != "Py_LIMITED_API"
    ]
    flags: Any = extension.extra_compile_args or []
    if isinstance(flags, Mapping):
        flags = {compiler: _without_limited_api(flags[compiler]) for compiler in flags}
    else:
        flags = _without_limited_api(flags)
    extension.extra_compile_args = flags


def _without_limited_api(flags: Sequence[str] | None) -> list[str]:
    return [flag for flag in flags or () if not str(flag).startswith("-DPy_LIMITED_API")]


def abi3_tag(extensions: Sequence[Extension], torch: Framework | None) -> str | None:
    """Return a tag such as `cp310`, if every extension keeps to Python's limited API."""
    if not extensions:
        return None
    default = int(torch.oldest_python, 16) if torch else None
    newest_minor = 2  # the limited API starts with Python 3.2
    for extension in extensions:
        version = number_macro(all_flags(extension), "Py_LIMITED_API") or default
        if version is None or not extension.py_limited_api:
            return None
        newest_minor = max(newest_minor, version >> 16 & 0xFF)
    return f"cp3{newest_minor}"
