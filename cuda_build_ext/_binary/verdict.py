"""Decide whether an artifact loads under this Python and torch, and runs on the given GPUs."""

from __future__ import annotations

import os
import platform
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace

from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from .._errors import BuildError
from .._toolchain.architectures import can_run
from .._toolchain.gpus import Gpu
from .._toolchain.toolkit_choice import reinstall_with_cuda
from .._toolchain.torch_install import Framework
from .artifact import Artifact, Library
from .elf import read_elf
from .fatbin import Image, cuda_of_ptx
from .hints import REINSTALL, diagnose
from .loader import Binary, Loader, Scope, explain_undefined, run_paths, undefined_symbols_error
from .windows_loader import dll_problem

_TORCH_LIBRARY = re.compile(r"lib(?:c10|torch)\w*\.so")


def load_problems(artifact: Artifact, torch: Framework | None, loader: Loader) -> list[BuildError]:
    """Return the first reason why the artifact can't be imported here, in a list of one or none.

    One is enough, since any others usually follow from it.
    """
    _, torch_mismatch = artifact.select(torch)
    problem = _tag_problem(artifact)
    if problem is None and torch_mismatch:
        problem = BuildError(torch_mismatch, fix=REINSTALL)
    if problem is not None:
        return [problem]

    is_windows = sys.platform == "win32"
    for path, library in artifact.libraries.items():
        if library.is_for_windows != is_windows:
            system = "Windows" if library.is_for_windows else "Linux"
            return [BuildError(f"{os.path.basename(path)} is for {system}", fix=REINSTALL)]
    if is_windows:
        return _windows_problems(artifact, torch, loader)

    site = os.path.dirname(torch.root) if torch else sysconfig.get_path("platlib")
    # A wheel's paths are relative to site-packages, and the others are absolute.
    binaries = [
        Binary(os.path.join(site, path), library.file)
        for path, library in artifact.libraries.items()
        if library.file
    ]
    bundled = {binary.name: binary for binary in binaries}
    for binary, library in zip(binaries, artifact.libraries.values(), strict=True):
        scope = Scope(binary, loader, bundled)
        problem = (
            _platform_problem(binary.name, library, torch)
            or _dependency_problem(library, scope)
            or _symbol_problem(scope, artifact)
        )
        if problem is not None:
            return [problem]
    return []


def _windows_problems(
    artifact: Artifact, torch: Framework | None, loader: Loader
) -> list[BuildError]:
    bundled = {os.path.basename(path).lower() for path in artifact.libraries}
    for path, library in artifact.libraries.items():
        name = os.path.basename(path)
        problem = _platform_problem(name, library, torch) or dll_problem(
            name, library.imports, bundled, torch, loader.environment
        )
        if problem is not None:
            return [problem]
    return []


def _tag_problem(artifact: Artifact) -> BuildError | None:
    """Check a wheel's tags against this Python."""
    if not artifact.is_wheel:
        return None
    try:
        *_, tags = parse_wheel_filename(os.path.basename(artifact.name))
    except InvalidWheelFilename:  # then there are no tags to check
        return None
    if not tags.isdisjoint(sys_tags()):
        return None
    summary = f"it is for {min(map(str, tags))}, and this Python is {next(sys_tags())}"
    return BuildError(summary, fix=REINSTALL)


def _platform_problem(name: str, library: Library, torch: Framework | None) -> BuildError | None:
    """Check that a library is for this processor and Python, and has torch if it needs that."""
    if library.machine != platform.machine():
        return BuildError(f"{name} is for {library.machine} processors", fix=REINSTALL)
    python = re.search(r"\.(cpython-\w+)-", name)
    if python and f".{python[1]}-" not in sysconfig.get_config_var("EXT_SUFFIX"):
        return BuildError(f"{name} is for another Python: {python[1]}", fix=REINSTALL)
    if torch is None and any(map(_TORCH_LIBRARY.fullmatch, library.needed)):
        return BuildError(f"{name} needs torch, which is not installed", fix="pip install torch")
    return None


def _dependency_problem(library: Library, scope: Scope) -> BuildError | None:
    """Check that each needed library is found, and has the symbol versions that are needed."""
    directories = run_paths(scope.binary)
    for needed in library.needed:
        if needed in scope.bundled:
            continue
        path = scope.loader.find(needed, directories)
        if path is None:
            return _missing_library_error(scope.binary.name, needed)
        versions = library.versions_needed.get(needed)
        if versions:
            lacking = set(versions) - read_elf(path).versions_defined()
            if lacking:
                message = f"{path}: version `{max(lacking)}' not found"
                return _with_hint(f"{message} (required by {scope.binary.path})", REINSTALL)
    return None


def _missing_library_error(name: str, needed: str) -> BuildError:
    if _TORCH_LIBRARY.fullmatch(needed):
        return BuildError(
            f"{name} needs {needed}, which this torch lacks",
            fix=reinstall_with_cuda("torch"),
        )
    is_driver = needed.startswith("libcuda.so")
    fix = "install NVIDIA's driver" if is_driver else "add its directory to LD_LIBRARY_PATH"
    return _with_hint(f"{name}: {needed}: cannot open shared object file", fix)


def _symbol_problem(scope: Scope, artifact: Artifact) -> BuildError | None:
    """Check that something defines each of a library's symbols, as a build does."""
    name = scope.binary.name
    symbols = scope.undefined()
    # A library that another one needs may also use the symbols of that one, and of its libraries.
    for path, library in artifact.libraries.items():
        if symbols and name in library.needed:
            dependent = scope.bundled[os.path.basename(path)]
            loaded = [other for _, other in replace(scope, binary=dependent).libraries() if other]
            for other in (dependent, *loaded):
                symbols = [symbol for symbol in symbols if not other.file.defines(symbol)]
    if not symbols:
        return None
    siblings = [other for other in scope.bundled.values() if other is not scope.binary]
    return undefined_symbols_error(name, explain_undefined(scope, symbols, siblings), len(symbols))


def run_problems(
    artifact: Artifact, gpus: Sequence[Gpu], torch: Framework | None
) -> list[BuildError]:
    """Return a problem for each kind of GPU on which some of the kernels can't run."""
    problems = (_run_problem(artifact, gpu, torch) for gpu in dict.fromkeys(gpus))
    return [problem for problem in problems if problem is not None]


def _run_problem(artifact: Artifact, gpu: Gpu, torch: Framework | None) -> BuildError | None:
    """Return an error about the first library with kernels that can't run on this GPU."""
    for path, library in artifact.libraries.items():
        sources = sources_with_kernels(library)
        errors = list(filter(None, (launch_error(images, gpu, torch) for images in sources)))
        if errors:
            where = os.path.basename(path)
            if len(errors) < len(sources):
                where = f"{len(errors)} of the {len(sources)} sources of {where}"
            return _with_hint(f"{gpu.name} ({gpu.arch}), in {where}: {errors[0]}", REINSTALL)
    return None


def sources_with_kernels(library: Library) -> list[Sequence[Image]]:
    """Return the images of each of a library's sources that may have a device function."""
    return list(filter(_has_kernels, library.images))


def _has_kernels(images: Sequence[Image]) -> bool:
    """Return False if a source's machine code shows that it has no device function."""
    machine_code = [image for image in images if not image.arch.ptx]
    return not (machine_code and all(image.is_empty for image in machine_code))


def launch_error(images: Sequence[Image], gpu: Gpu, torch: Framework | None) -> str | None:
    """Say why none of a source's images runs on this GPU, in the words of CUDA's own error."""
    torch_cuda = torch.cuda if torch else None
    cuda = max(filter(None, (gpu.driver_cuda, torch_cuda)), default=None)
    fitting = [image for image in images if can_run(image.arch, gpu.arch, cuda)]
    if not fitting:
        return "no kernel image is available"
    needs = [cuda_of_ptx(image.ptx_version) for image in fitting if image.ptx_version]
    has_only_ptx = len(needs) == len(fitting)
    if has_only_ptx and gpu.driver_cuda and min(needs) > gpu.driver_cuda:
        return (
            "the PTX was compiled with an unsupported toolchain "
            f"(CUDA {min(needs)}, and the driver has {gpu.driver_cuda})"
        )
    return None


def _with_hint(message: str, usual_fix: str) -> BuildError:
    """Return an error with the hint for this message, or else with the usual fix."""
    found = diagnose(message)
    if found is None:
        return BuildError(message, fix=usual_fix)
    return BuildError(message, f"cause: {found.cause}", fix=found.fix)
