"""Find the tools of the CUDA release that a library was built with.

First use needs only cicc, ptxas and fatbinary. nvcc can't be asked where they are, since it won't
run without a C++ compiler.
"""

from __future__ import annotations

import glob
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._environment import Environment
from .._errors import BuildError
from .._isolation import FETCHED_DIRECTORY
from .._settings import Settings
from .._toolchain.locations import TOOLKIT_VARIABLES, nvcc_candidates
from .._version import Version
from .bundle import Source


@dataclass(frozen=True)
class Tools:
    """The paths of one toolkit's tools."""

    version: str  # such as "13.0.88"
    bin: str  # has ptxas and fatbinary
    nvvm: str  # has bin/cicc and libdevice


def version_in(text: str) -> str:
    """Return the version that a tool prints, or writes at the top of its PTX, or else ""."""
    found = re.search(r"\brelease \d+\.\d+, V(\d+\.\d+\.\d+)", text[:1000])
    return found[1] if found else ""


def release_of(version: str) -> str:
    """Return a version without its last part: `13.0` for `13.0.88`."""
    return version.rpartition(".")[0]


def find_tools(
    source: Source, near: list[str], settings: Settings, environment: Environment
) -> Tools:
    """Return the tools that built a source, or else others of its release. Raises `BuildError`.

    `near` lists files, such as the library, whose environment may have NVIDIA's wheels.
    """
    found = []
    for directory in dict.fromkeys(_directories(source, near, settings, environment)):
        tools = _tools_in(directory)
        if tools and tools.version == source.nvcc_version:
            return tools
        if tools:
            found.append(tools)
    release = release_of(source.nvcc_version)
    for tools in found:
        if release_of(tools.version) == release:
            return tools

    details = sorted({f"{tools.bin} has another release, {tools.version}" for tools in found})
    from .._toolchain.toolkit_choice import install_command  # slow to import

    summary = f"it needs the compiler of CUDA {release}, which isn't here"
    raise BuildError(summary, *details, fix=install_command(Version.parse(release)))


def _directories(
    source: Source, near: list[str], settings: Settings, environment: Environment
) -> Iterator[str]:
    """Yield each directory in which nvcc may be, the most expected first."""
    for variable in TOOLKIT_VARIABLES:
        value = environment.get(variable)
        if value:
            yield os.path.dirname(value) if variable == "CUDACXX" else os.path.join(value, "bin")
    sites = [str(parent) for path in near if path for parent in Path(path).parents]
    if settings.cache_dir:
        sites += glob.glob(os.path.join(glob.escape(settings.cache_dir), FETCHED_DIRECTORY, "*"))
    # The build's machine may be another, where any user could make a directory of that name.
    sites = list(filter(_is_trusted, sites))
    if _is_trusted(source.nvcc_directory) and settings.system_toolkits:
        yield source.nvcc_directory
    for nvcc, _ in nvcc_candidates(environment, None, settings.system_toolkits, sites):
        yield os.path.dirname(os.path.realpath(nvcc))


def _is_trusted(directory: str) -> bool:
    """Return whether a directory is ours or root's, and closed to others, as /tmp is not."""
    try:
        status = os.stat(directory)
    except OSError:
        return False
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o002


def _tools_in(directory: str) -> Tools | None:
    """Describe the toolkit whose ptxas is in a directory, or return None if it lacks a tool."""
    ptxas = os.path.join(directory, "ptxas")
    nvvm = os.path.join(os.path.dirname(os.path.realpath(directory)), "nvvm")
    needed = (ptxas, os.path.join(directory, "fatbinary"), os.path.join(nvvm, "bin", "cicc"))
    if not all(os.access(path, os.X_OK) for path in needed):
        return None
    done = subprocess.run([ptxas, "--version"], capture_output=True, text=True, check=False)
    version = version_in(done.stdout)
    return Tools(version, directory, nvvm) if version else None
