"""This machine's tools and GPUs, as far as a warm load can see them without starting a process.

Nothing here chooses a tool. A toolchain fingerprint lists the real paths of all that a build would
choose from, so a build with the same fingerprint would choose the same.
"""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

from .._cache.store import Store, digest_of
from .._environment import Environment
from .._settings import Settings
from .._toolchain.locations import find_executables, nvcc_candidates

if TYPE_CHECKING:
    from .._plan.commands import ExtensionPlan
    from .._toolchain.gpus import Gpu
    from .._toolchain.torch_install import Framework

Capability = tuple[int, int]

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_USUAL_COMPILERS = ("c++", "g++", "clang++")
_TOOLKIT_PARTS = ("bin/ptxas", "nvvm/bin/cicc", "include")
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class ToolchainQuery(TypedDict):
    """What to look up for the fingerprint of one build. It is stored with that build."""

    compilers: list[str]  # names and paths
    links: list[str]  # parts of the toolkit, each of which may be a link into another one
    headers: list[str]  # directories without which nothing can be compiled
    framework: str | None  # its directory, beside which there may be a toolkit
    needs_nvcc: bool
    is_native: bool  # whether a flag such as -march=native ties the build to this CPU


def toolchain_query(extension: ExtensionPlan, framework: Framework | None) -> ToolchainQuery:
    """Return what a later load must look up to tell whether it has this build's tools."""
    compilers = {extension.link.linker.path}
    is_native = False
    for command in extension.compiles:
        compilers.add(command.compiler.path)
        is_native |= any(option.name.endswith("=native") for option in command.options)
    toolkit = extension.toolkit
    return ToolchainQuery(
        compilers=sorted({*_USUAL_COMPILERS, *compilers, *map(os.path.basename, compilers)}),
        links=[os.path.join(toolkit.root, part) for part in _TOOLKIT_PARTS] if toolkit else [],
        headers=header_directories(framework),
        framework=framework.root if framework else None,
        needs_nvcc=toolkit is not None,
        is_native=is_native,
    )


def header_directories(framework: Framework | None) -> list[str]:
    """Return the include directories of Python and of the framework."""
    directories = [sysconfig.get_path("include")]
    if framework is not None:
        directories += framework.include_dirs
    return directories


def toolchain_fingerprint(
    query: ToolchainQuery, environment: Environment, settings: Settings
) -> list[object] | None:
    """Return the tools that a build would choose from now, or None if it couldn't compile."""
    names = list(query["compilers"])
    for variable in ("CXX", "CC", "NVCC_CCBIN"):
        names += environment.arguments(variable)
    compilers = _resolve(names, environment)
    if not compilers or not all(map(_has_headers, query["headers"])):
        return None
    nvccs = []
    if query["needs_nvcc"]:
        nvccs = _nvccs(query["framework"], environment, settings)
        nvccs += _resolve(environment.arguments("PYTORCH_NVCC"), environment)
        if not nvccs:
            return None
    others = _resolve(("gcc", "as", "ld"), environment)
    others += map(os.path.realpath, query["links"])
    cpu = _cpu_identity() if query["is_native"] else False
    return [PACKAGE_DIRECTORY, compilers, nvccs, others, cpu]


def _resolve(names: Iterable[str], environment: Environment) -> list[str]:
    """Return the real path of each of these executables that can be found."""
    found = (find_executables(name, environment) for name in names)
    return [os.path.realpath(paths[0]) for paths in found if paths]


def _nvccs(framework_root: str | None, environment: Environment, settings: Settings) -> list[str]:
    """Return every nvcc that a variable names, or else that the search for a toolkit would try."""
    paths = []
    for variable in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        value = environment.get(variable)
        if value:
            value = os.path.expanduser(value)
            paths += [f"{value}/bin/nvcc", value]
    named = _resolve(paths, environment)
    if named:
        return named
    candidates = nvcc_candidates(environment, framework_root, settings.system_toolkits)
    paths += [path for path, _ in candidates]
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.isfile(path)))


def _has_headers(directory: str) -> bool:
    """Return whether the headers that belong in an include directory are installed."""
    if os.path.basename(directory).startswith("python"):
        # Other packages leave files there, so the directory can exist without Python's headers.
        return os.path.exists(os.path.join(directory, "Python.h"))
    return os.path.isdir(directory)


def _cpu_identity() -> str:
    from .._toolchain.resources import cpu_identity

    return cpu_identity()


def known_gpus() -> list[Gpu] | None:
    """Return torch's GPUs, or None if torch hasn't initialised CUDA yet.

    Asking earlier would initialise CUDA, which the caller's forked children then couldn't use.
    """
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    from .._toolchain.architectures import Arch
    from .._toolchain.gpus import Gpu

    return [
        Gpu(cuda.get_device_name(index), Arch(*cuda.get_device_capability(index)))
        for index in range(cuda.device_count())
    ]


def visible_capabilities(environment: Environment, store: Store) -> list[Capability]:
    """Return the compute capabilities of the GPUs that CUDA would see.

    Initialising CUDA here would leave this process's forked children unable to use it, and a child
    process that asks CUDA is too slow for a warm load. NVML has neither fault.
    """
    # CUDA reads the list up to its first invalid item, so that item says whether any GPU is seen.
    first = environment.variables.get(_VISIBLE, "0").partition(",")[0].strip()
    if not (first.isdecimal() or first.startswith(("GPU-", "MIG-"))):
        return []
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    installed = _ask_nvml()
    if not installed:
        return _ask_cuda(environment)
    if first.isdecimal() and int(first) >= len(installed):
        return []
    distinct = set(installed.values())
    if len(distinct) == 1 or _VISIBLE not in environment.variables:
        return list(distinct)

    # These GPUs differ, and only CUDA knows how it numbers them. Ask it once, and store the answer.
    order = environment.get("CUDA_DEVICE_ORDER")
    key = digest_of([list(installed), environment.get(_VISIBLE), order])
    entry = store.get("gpus", key)
    if entry is not None:
        return [(major, minor) for major, minor in entry.about]
    visible = _ask_cuda(environment)
    if visible:
        store.put("gpus", key, visible)
    return visible


def _ask_cuda(environment: Environment) -> list[Capability]:
    """Ask CUDA itself in a child process, as a build does."""
    from .._toolchain.gpus import visible_gpus

    return [gpu.arch.capability for gpu in visible_gpus(environment)]


def _ask_nvml() -> dict[str, Capability]:
    """Return every GPU of this machine by its UUID, or nothing if NVML can't tell."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return {}
        try:
            return _list_devices(nvml)
        finally:
            nvml.nvmlShutdown()
    except (OSError, AttributeError):  # there is no NVML, or an old one that lacks a function
        return {}


def _list_devices(nvml: ctypes.CDLL) -> dict[str, Capability]:
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    devices = {}
    for index in range(count.value):
        device, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        uuid = ctypes.create_string_buffer(96)
        failed = (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            or nvml.nvmlDeviceGetUUID(device, uuid, len(uuid))
            or nvml.nvmlDeviceGetCudaComputeCapability(
                device, ctypes.byref(major), ctypes.byref(minor)
            )
        )
        if failed:
            return {}
        devices[uuid.value.decode()] = (major.value, minor.value)
    return devices
