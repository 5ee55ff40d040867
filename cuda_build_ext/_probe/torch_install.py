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
    return folder if folder and (folder / "version.py").is_file() else None


def nvcc_flags() -> tuple[str, ...]:
    """Return torch's nvcc flags, as edited by a project that wants `half`'s operators back."""
    builder = sys.modules.get("torch.utils.cpp_extension")
    return tuple(getattr(builder, "COMMON_NVCC_FLAGS", USUAL_NVCC_FLAGS))


def include_dirs(folder: Path) -> tuple[str, ...]:
    return str(folder / "include"), str(folder / "include/torch/csrc/api/include")


def read(folder: Path, environment: Environment, cache_folder: str | None = None) -> Framework:
    """Describe the torch in `folder`. `cache_folder` keeps what only a running torch can tell."""
    version_file = read_text(folder / "version.py")
    about = dict(re.findall(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", version_file, re.M))
    if "__version__" not in about:
        raise BuildError(f"{folder / 'version.py'} names no version", fix="reinstall torch")
    cuda = Release.parse(about["cuda"]) if about.get("cuda") else None
    builder = read_text(folder / "utils/cpp_extension.py")
    oldest_python = re.search(r'^min_supported_cpython = "(\w+)"', builder, re.MULTILINE)
    wheels = _nvidia_wheels(folder, cuda)
    return Framework(
        name="torch",
        version=about["__version__"],
        root=str(folder),
        cuda=cuda,
        cxx_standard=_cxx_standard(folder, builder),
        include_dirs=include_dirs(folder),
        library_dirs=(str(folder / "lib"),),
        defines=_abi_defines(folder, builder, environment, cache_folder),
        nvcc_flags=nvcc_flags(),
        archs=_built_for(folder),
        cuda_include_dirs=tuple(filter(os.path.isdir, (str(top / "include") for top in wheels))),
        cuda_library_dirs=tuple(filter(os.path.isdir, (str(top / "lib") for top in wheels))),
        revision=about.get("git_version", ""),
        is_rocm=bool(about.get("hip")),
        oldest_python=oldest_python[1] if oldest_python else "0x03090000",
        tree_shaken_headers=str(folder / "include"),
    )


def _cxx_standard(folder: Path, builder: str) -> int:
    """Return the C++ standard that torch's builder names most often, or else its CMake file."""
    cmake = read_text(folder / "share/cmake/Torch/TorchConfig.cmake")
    named = re.findall(r"-std=c\+\+(\d\d)\b", builder) or re.findall(
        r"(?:CXX_STANDARD |cxx_std_)(\d\d)", cmake
    )
    return int(max(named, key=named.count, default=17))


def _built_for(folder: Path) -> tuple[Arch, ...]:
    """Read the targets that torch was compiled for."""
    config = read_text(folder / "include/ATen/cuda/CUDAConfig.h")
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
    status = (folder / "version.py").stat()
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
