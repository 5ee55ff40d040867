"""List the places where compilers and toolkits may be, without starting a process.

A warm JIT load uses this module, so it imports almost nothing.
"""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Iterator, Sequence

from .._environment import Environment
from .._proxies import behind_proxy

NVCC = "nvcc.exe" if sys.platform == "win32" else "nvcc"
_COMPILER_CACHES = ("ccache", "sccache", "distcc", "icecc")
# These variables name a toolkit. The first that is set counts.
TOOLKIT_VARIABLES = ("CUDACXX", "CUDA_HOME", "CUDA_PATH")
# Each has a glob for directories with an nvcc, and a name for messages.
SYSTEM_LAYOUTS = (
    ("/usr/local/cuda/bin", "/usr/local"),
    ("/usr/local/cuda-*/bin", "/usr/local"),
    ("/opt/cuda*/bin", "/opt"),
    ("/usr/lib/nvidia-cuda-toolkit/bin", "Debian's package"),
    ("/opt/nvidia/hpc_sdk/*/*/cuda/*/bin", "NVHPC"),
    ("C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*/bin", "Program Files"),
)


def is_compiler_cache(path: str) -> bool:
    """Return whether this path is, or links to, an executable such as ccache."""
    return os.path.basename(os.path.realpath(path)) in _COMPILER_CACHES


def search_path(environment: Environment) -> list[str]:
    """List the directories on PATH."""
    directories = (environment.get("PATH") or os.defpath).split(os.pathsep)
    return [directory for directory in directories if directory]


def find_executables(name: str, environment: Environment) -> list[str]:
    """List the executables of this name on PATH, except links to a compiler cache.

    For one of our proxies, the list has its compiler.
    """
    if sys.platform == "win32" and not name.lower().endswith((".exe", ".bat", ".cmd")):
        name += ".exe"
    if os.path.dirname(name):
        candidates = [name]
    else:
        candidates = [os.path.join(directory, name) for directory in search_path(environment)]
    return [
        behind_proxy(os.path.abspath(path))
        for path in candidates
        if os.path.isfile(path) and os.access(path, os.X_OK) and not is_compiler_cache(path)
    ]


def conda_prefixes(environment: Environment, framework_root: str | None = None) -> list[str]:
    """List the directories that may be conda environments: the active one, Python's and torch's."""
    # A virtual environment, such as an isolated build's, hides the one that it was made from.
    hidden = [sys.base_prefix]
    if framework_root:  # it is PREFIX/lib/python3.N/site-packages/torch
        hidden.append(os.path.normpath(os.path.join(framework_root, "../../../..")))
    prefixes = [environment.get("CONDA_PREFIX"), sys.prefix]
    prefixes += [prefix for prefix in hidden if os.path.isdir(os.path.join(prefix, "conda-meta"))]
    return list(dict.fromkeys(prefix for prefix in prefixes if prefix))


def nvcc_candidates(
    environment: Environment,
    framework_root: str | None,
    in_system: bool,
    fetched_sites: Sequence[str] = (),
) -> Iterator[tuple[str, str]]:
    """Yield each path at which an nvcc may be, with its origin, the most expected first.

    `in_system` adds the system's directories, such as /usr/local/cuda.
    """
    for path in find_executables(NVCC, environment):
        yield path, "PATH"
    sites = [*fetched_sites, *sys.path]
    if framework_root:
        sites.append(os.path.dirname(framework_root))
    for site in sites:
        for path in sorted(glob.glob(f"{glob.escape(site or '.')}/nvidia/cu*/bin/{NVCC}")):
            yield os.path.abspath(path), "NVIDIA's wheels"
    for prefix in conda_prefixes(environment, framework_root):
        for directory in ("bin", "Library/bin"):
            yield os.path.join(prefix, directory, NVCC), "the conda environment"
    if in_system:
        for pattern, origin in SYSTEM_LAYOUTS:
            for directory in sorted(glob.glob(pattern)):
                yield os.path.join(directory, NVCC), origin
