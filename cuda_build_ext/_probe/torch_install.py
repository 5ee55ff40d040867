"""Read what a build needs to know about torch from its files. Importing it takes seconds."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

from .._config.environment import Environment
from .._model.arch import Arch, canonical
from .._model.errors import BuildError
from .._model.release import Release
from .._model.toolchain import Framework
from .process import read_text, run_capture
from .torch_layout import layout_of

USUAL_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)
_ASK_FOR_ABI = """
import json, sys
sys.path.insert(0, sys.argv[1])
import torch
defines = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"]
for part in sys.argv[2:]:
    if value := getattr(torch._C, f"_PYBIND11_{part}", None):
        defines.append(f'-DPYBIND11_{part}="{value}"')
print(json.dumps(defines))
"""


def torch_folder() -> Path | None:
    """Return the folder of the torch that this Python would import, if there is one."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    folder = Path(spec.origin).absolute().parent if spec and spec.origin else None
    return folder if folder and _version_file(folder).is_file() else None


def _version_file(folder: Path) -> Path:
    """torch's build generates this file, so an editable install may keep it with the libraries."""
    usual = folder / "version.py"
    return usual if usual.is_file() else layout_of(folder).package / "version.py"


def nvcc_flags() -> tuple[str, ...]:
    """Return torch's nvcc flags, as edited by a project that wants `half`'s operators back."""
    builder = sys.modules.get("torch.utils.cpp_extension")
    return tuple(getattr(builder, "COMMON_NVCC_FLAGS", USUAL_NVCC_FLAGS))


def read(folder: Path, environment: Environment, cache_folder: str | None = None) -> Framework:
    """Describe the torch in `folder`. `cache_folder` keeps what only a running torch can tell."""
    layout, version_file = layout_of(folder), _version_file(folder)
    about = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", read_text(version_file), re.M))
    if "__version__" not in about:
        raise BuildError(f"{version_file} names no version", fix="reinstall torch")
    cuda = Release.parse(about["cuda"]) if about.get("cuda") else None
    builder = read_text(folder / "utils/cpp_extension.py")
    oldest_python = re.search(r'^min_supported_cpython = "(\w+)"', builder, re.MULTILINE)
    wheels = _nvidia_wheels(layout.package, cuda)
    return Framework(
        name="torch",
        version=about["__version__"],
        root=str(layout.package),
        cuda=cuda,
        cxx_standard=_cxx_standard(layout.package, builder),
        include_dirs=layout.include_dirs,
        library_dirs=(str(layout.library_dir),),
        defines=_abi_defines(folder, builder, environment, cache_folder),
        nvcc_flags=nvcc_flags(),
        archs=_built_for(layout.headers),
        cuda_include_dirs=tuple(filter(os.path.isdir, (str(top / "include") for top in wheels))),
        cuda_library_dirs=tuple(filter(os.path.isdir, (str(top / "lib") for top in wheels))),
        revision=about.get("git_version", ""),
        is_rocm=bool(about.get("hip")),
        oldest_python=oldest_python[1] if oldest_python else "0x03090000",
        tree_shaken_headers=str(layout.headers),
        own_subfolders=layout.own_subfolders,
    )


def _cxx_standard(folder: Path, builder: str) -> int:
    """Return the C++ standard that torch's builder names most often, or else its CMake file."""
    cmake = read_text(folder / "share/cmake/Torch/TorchConfig.cmake")
    named = re.findall(r"-std=c\+\+(\d\d)\b", builder) or re.findall(
        r"(?:CXX_STANDARD |cxx_std_)(\d\d)", cmake
    )
    return int(max(named, key=named.count, default=17))


def _built_for(headers: Path) -> tuple[Arch, ...]:
    """Read the targets that torch was compiled for."""
    config = read_text(headers / "ATen/cuda/CUDAConfig.h")
    flags = re.search(r"#define NVCC_FLAGS_EXTRA .*", config)
    numbers = re.findall(r"(?:sm|compute)_(\d{2,3})", flags[0] if flags else "")
    return canonical(map(Arch.from_number, numbers))


def _nvidia_wheels(folder: Path, cuda: Release | None) -> list[Path]:
    """List the folders of NVIDIA's wheels: one from CUDA 13, and one for each library before."""
    if cuda is None:
        return []
    shared = [f"cu{cuda.major}"]
    separate = ["cublas", "cusparse", "cusolver", "curand", "cufft", "cuda_nvrtc", "nvtx"]
    return [folder.parent / "nvidia" / name for name in (shared if cuda.major >= 13 else separate)]


def _abi_defines(
    folder: Path, builder: str, environment: Environment, cache_folder: str | None
) -> tuple[str, ...]:
    """Return the macros that select torch's C++ ABI, which older releases need.

    They differ between builds of one release, so torch is imported in a child process to ask it.
    """
    if sys.platform != "linux" or not re.search("-D_GLIBCXX_USE_CXX11_ABI|-DPYBIND11_", builder):
        return ()
    status = _version_file(folder).stat()
    identity = f"{folder} {status.st_ino} {status.st_ctime_ns}".encode(errors="surrogateescape")
    note = Path(cache_folder or os.devnull, hashlib.sha256(identity).hexdigest())
    with contextlib.suppress(OSError, ValueError, TypeError):
        return tuple(json.loads(note.read_text()))
    parts = ["COMPILER_TYPE", "STDLIB", "BUILD_ABI"] if "-DPYBIND11_" in builder else []
    argv = [sys.executable, "-c", _ASK_FOR_ABI, str(folder.parent), *parts]
    result = run_capture(argv, environment, timeout=300)
    defines = re.search(r'^\["-D.*\]$', result.text, re.MULTILINE)
    if not result.ok or defines is None:
        raise BuildError(
            f"torch in {folder} can't be imported", result.last_line, fix="reinstall torch"
        )
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(defines[0])
    return tuple(json.loads(defines[0]))
