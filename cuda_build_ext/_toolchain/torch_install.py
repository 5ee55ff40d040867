"""Read what a build needs to know about torch from its files. Importing it takes seconds."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._environment import Environment
from .._errors import BuildError
from .._files import write_atomically
from .._process import read_text, run_capture
from .._version import Version
from .architectures import Arch, canonical


@dataclass(frozen=True)
class Framework:
    """The installation of torch or TensorFlow that an extension is built against."""

    name: str
    version: str
    root: str
    cuda: Version | None
    cxx_standard: int
    include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()  # the C++ ABI that its binaries have
    nvcc_flags: tuple[str, ...] = ()
    archs: tuple[Arch, ...] = ()
    # NVIDIA's wheels that were installed with it. They fill the gaps of a bare toolkit.
    cuda_include_dirs: tuple[str, ...] = ()
    cuda_library_dirs: tuple[str, ...] = ()
    revision: str = ""
    takes_any_cuda: bool = False  # an extension can bring a CUDA runtime of its own
    hip: str | None = None  # for a ROCm build, the major and minor version of its HIP
    oldest_python: str = ""  # as a value for Py_LIMITED_API
    # The directory whose headers the fast path may tree-shake.
    tree_shaken_headers: str = ""
    # If other packages install into that directory too, only these subdirectories are its own.
    own_subdirectories: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def is_rocm(self) -> bool:
        return self.hip is not None

    @property
    def short_version(self) -> Version:
        """Its major and minor version, such as 2.14."""
        return Version(*map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def is_release(self) -> bool:
        """Whether it is a final release, and so no nightly, alpha or release candidate.

        A local label doesn't count: `2.14.1+git3a0f1c2` is a release.
        """
        public = self.version.partition("+")[0]
        return re.fullmatch(r"\d+(\.\d+)*(\.post\d+)?", public) is not None

    @property
    def own_header_dirs(self) -> tuple[str, ...]:
        """The directories that hold its headers and no other package's."""
        top = self.tree_shaken_headers
        if not self.own_subdirectories:
            return self.include_dirs
        inside = (os.path.join(top, name) for name in self.own_subdirectories)
        return (*inside, *(directory for directory in self.include_dirs if directory != top))

    @property
    def has_cxx11_abi(self) -> bool:
        """Whether its binaries use the C++11 ABI of libstdc++."""
        return "-D_GLIBCXX_USE_CXX11_ABI=0" not in self.defines


USUAL_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)
_STRING_ASSIGNMENT = re.compile(r"^(\w+)[^=\n]*= ['\"](.*)['\"]", re.MULTILINE)
_ABI_SCRIPT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import torch
defines = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"]
for part in sys.argv[2:]:
    if value := getattr(torch._C, f"_PYBIND11_{part}", None):
        defines.append(f'-DPYBIND11_{part}="{value}"')
print(json.dumps(defines))
"""


def torch_directory() -> Path | None:
    """Return the directory of the torch that this Python would import, if there is one."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    if spec is None or not spec.origin:
        return None
    directory = Path(spec.origin).absolute().parent
    return directory if _version_file(directory).is_file() else None


def _version_file(directory: Path) -> Path:
    """Find version.py. It is generated, so an editable install may keep it with the libraries."""
    usual = directory / "version.py"
    return usual if usual.is_file() else layout_of(directory).package / "version.py"


def nvcc_flags() -> tuple[str, ...]:
    """Return torch's nvcc flags, as edited by a project that wants `half`'s operators back."""
    builder = sys.modules.get("torch.utils.cpp_extension")
    return tuple(getattr(builder, "COMMON_NVCC_FLAGS", USUAL_NVCC_FLAGS))


def read(
    directory: Path, environment: Environment, cache_directory: str | None = None
) -> Framework:
    """Describe the torch in `directory`.

    The facts that only a running torch can tell are cached in `cache_directory`.
    """
    layout, version_file = layout_of(directory), _version_file(directory)
    about = dict(_STRING_ASSIGNMENT.findall(read_text(version_file)))
    if "__version__" not in about:
        raise BuildError(f"{version_file} names no version", fix="reinstall torch")
    cuda = Version.parse(about["cuda"]) if about.get("cuda") else None
    builder = read_text(directory / "utils/cpp_extension.py")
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
        defines=_abi_defines(directory, builder, environment, cache_directory),
        nvcc_flags=nvcc_flags(),
        archs=_built_for(layout.headers),
        cuda_include_dirs=_subdirectories(wheels, "include"),
        cuda_library_dirs=_subdirectories(wheels, "lib"),
        revision=about.get("git_version", ""),
        hip=".".join(about.get("hip", "").split(".")[:2]) or None,
        oldest_python=oldest_python[1] if oldest_python else "0x03090000",
        tree_shaken_headers=str(layout.headers),
        own_subdirectories=layout.own_subdirectories,
    )


def _cxx_standard(directory: Path, builder: str) -> int:
    """Return the C++ standard that torch's builder names most often, or else its CMake file."""
    named = re.findall(r"-std=c\+\+(\d\d)\b", builder)
    if not named:
        cmake = read_text(directory / "share/cmake/Torch/TorchConfig.cmake")
        named = re.findall(r"(?:CXX_STANDARD |cxx_std_)(\d\d)", cmake)
    return int(max(named, key=named.count, default=17))


def _built_for(headers: Path) -> tuple[Arch, ...]:
    """Read the architectures that torch was compiled for."""
    config = read_text(headers / "ATen/cuda/CUDAConfig.h")
    flags = re.search(r"#define NVCC_FLAGS_EXTRA .*", config)
    numbers = re.findall(r"(?:sm|compute)_(\d{2,3})", flags[0] if flags else "")
    return canonical(map(Arch.from_number, numbers))


def _nvidia_wheels(directory: Path, cuda: Version | None) -> list[Path]:
    """List the directories in which NVIDIA's wheels for this CUDA would lie beside torch."""
    if cuda is None:
        return []
    if cuda.major >= 13:  # from then on, the wheels share one directory
        names = [f"cu{cuda.major}"]
    else:
        names = ["cublas", "cusparse", "cusolver", "curand", "cufft", "cuda_nvrtc", "nvtx"]
    return [directory.parent / "nvidia" / name for name in names]


def _subdirectories(parents: list[Path], name: str) -> tuple[str, ...]:
    """Return the subdirectory with this name of each parent that has one."""
    return tuple(str(parent / name) for parent in parents if os.path.isdir(parent / name))


def _abi_defines(
    directory: Path, builder: str, environment: Environment, cache_directory: str | None
) -> tuple[str, ...]:
    """Return the macros that select torch's C++ ABI, which older versions need.

    They differ between builds of one version, so torch is imported in a child process to ask it.
    """
    if sys.platform != "linux" or not re.search("-D_GLIBCXX_USE_CXX11_ABI|-DPYBIND11_", builder):
        return ()
    status = _version_file(directory).stat()
    identity = f"{directory} {status.st_ino} {status.st_ctime_ns}".encode(errors="surrogateescape")
    cached = Path(cache_directory or os.devnull, hashlib.sha256(identity).hexdigest())
    with contextlib.suppress(OSError, ValueError, TypeError):
        return tuple(json.loads(cached.read_text()))
    parts = ["COMPILER_TYPE", "STDLIB", "BUILD_ABI"] if "-DPYBIND11_" in builder else []
    argv = [sys.executable, "-c", _ABI_SCRIPT, str(directory.parent), *parts]
    result = run_capture(argv, environment, timeout=300)
    defines = re.search(r'^\["-D.*\]$', result.text, re.MULTILINE)
    if not result.ok or defines is None:
        raise BuildError(
            f"torch in {directory} can't be imported", result.last_line, fix="reinstall torch"
        )
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, defines[0].encode())
    return tuple(json.loads(defines[0]))


# torch puts these subdirectories into an include directory that it shares with other packages.
_OWN_SUBDIRECTORIES = ("ATen", "c10", "caffe2", "torch")
_API = "torch/csrc/api/include"


class Layout(NamedTuple):
    """Where one torch's built files are."""

    package: Path  # the `torch` directory that has `lib`
    headers: Path  # the directory that has `ATen`

    @property
    def include_dirs(self) -> tuple[str, ...]:
        directories = (self.headers, self.headers / _API, self.package / "include")
        return tuple(dict.fromkeys(map(str, directories)))

    @property
    def library_dir(self) -> Path:
        return self.package / "lib"

    @property
    def own_subdirectories(self) -> tuple[str, ...]:
        """The subdirectories of `headers` that are torch's. It is empty if all of them are."""
        return () if self.headers == self.package / "include" else _OWN_SUBDIRECTORIES


def layout_of(directory: Path) -> Layout:
    """Locate the built files of the torch whose Python code is in `directory`."""
    package = _built_package(directory)
    return Layout(package, _headers(package))


def _built_package(directory: Path) -> Path:
    """Return the `torch` directory that has the libraries.

    An editable install may run its code from the checkout, and put the rest in site-packages.
    """
    if _has_libraries(directory):
        return directory
    # pip's isolation takes site-packages off sys.path, and sysconfig still names it.
    for site in (*sys.path, sysconfig.get_path("platlib")):
        built = Path(site, "torch").absolute()
        # With an __init__.py, it would be another torch.
        if _has_libraries(built) and not (built / "__init__.py").exists():
            return built
    return directory


def _has_libraries(package: Path) -> bool:
    return any((package / "lib").glob("*c10.*"))


def _headers(package: Path) -> Path:
    """Return the directory that has torch's headers.

    conda-forge moves them to PREFIX/include, and some of its builds leave links behind.
    """
    own, real = package / "include", Path(os.path.realpath(package))
    # A package lies in PREFIX/lib/python3.N/site-packages.
    for prefix in (*package.parents[3:4], *real.parents[3:4]):
        shared = prefix / "include"
        if (shared / "ATen").is_dir():
            if not (own / "ATen").is_dir() or (own / "ATen").samefile(shared / "ATen"):
                return shared
    return own
