"""Find the libraries in NVIDIA's wheels that are no part of a toolkit, such as cuDNN and NCCL."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence

from .._model.toolchain import LibraryWheel

# torch's own headers include theirs, so a source may need them without linking to them.
_WITH_TORCH = ("cudnn", "nccl", "cusparselt", "nvshmem")
_OUTSIDE_NAMESPACE = ("cusparselt", "cutensor")  # some releases aren't under `nvidia`


def wheels_for(
    libraries: Collection[str],
    sites: Sequence[str],
    cuda_major: int,
    framework_site: str | None,
    own_folders: Sequence[str],
) -> list[LibraryWheel]:
    """Pick the wheels that have these libraries, and those that came with the framework.

    The framework's site-packages goes first, as its copies are those that get loaded. A wheel is
    passed over if `own_folders` have a library that it would be picked for.
    """
    picked: list[LibraryWheel] = []
    missing = set(libraries)
    for site in dict.fromkeys(filter(None, (framework_site, *sites))):
        for wheel in _installed(site, cuda_major):
            wanted = missing.intersection(wheel.files)
            if site == framework_site and os.path.basename(wheel.folder) in _WITH_TORCH:
                wanted = wanted or set(wheel.files)
            if wanted and not any(has_library(own_folders, name) for name in wanted):
                picked.append(wheel)
                missing -= wanted
    return picked


def has_library(folders: Sequence[str], name: str) -> bool:
    """Whether `-lNAME` would find a file in these folders."""
    files = (f"{folder}/lib{name}{suffix}" for folder in folders for suffix in (".so", ".a"))
    return any(map(os.path.isfile, files))


def _installed(site: str, cuda_major: int) -> Iterator[LibraryWheel]:
    """Yield the wheels in one site-packages folder, less those for another major of CUDA."""
    patterns = (f"{glob.escape(site)}/{name}/lib" for name in ("nvidia/*", *_OUTSIDE_NAMESPACE))
    for lib in (found for pattern in patterns for found in sorted(glob.glob(pattern))):
        folder = os.path.dirname(lib)
        majors = _majors(site, os.path.basename(folder))
        if os.path.isdir(lib) and (cuda_major in majors or not majors):
            yield LibraryWheel(site, os.path.relpath(folder, site), _library_files(lib))


def _majors(site: str, folder: str) -> set[int]:
    """Read a wheel's CUDA majors from its folder's name, `cu13`, or its own, `nvidia-npp-cu12`."""
    pattern = rf"(?:(?:nvidia_)?{re.escape(folder)}_)?cu(\d+)(?:-.*\.dist-info)?"
    matches = (re.fullmatch(pattern, name) for name in (folder, *os.listdir(site)))
    return {int(found[1]) for found in matches if found}


def _library_files(folder: str) -> dict[str, str]:
    """Map each library's name to its file: a shared one if there is one, with the shortest name."""
    files: dict[str, str] = {}
    for file in sorted(os.listdir(folder), key=lambda file: (file.endswith(".a"), len(file), file)):
        if found := re.fullmatch(r"lib(.+?)\.(?:a|so[.\d]*)", file):
            files.setdefault(found[1], file)
    return files
