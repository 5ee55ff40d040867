"""Install the sample as a scikit-build-core project, with and without our compiler proxies.

Both get the same toolkit and architectures. cmake, ninja and scikit-build-core must be installed.
The script also times a call of `cuda-build-ext compile` that hits the cache.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median

import cuda_build_ext
from cuda_build_ext._build.context import current_context
from cuda_build_ext._proxies import BYPASS_VARIABLE

SOURCES = Path(__file__).parent.parent / "sample_ext/csrc"
TOOL = [sys.executable, "-m", "cuda_build_ext"]
_PYPROJECT = """\
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"

[project]
name = "benchmark"
version = "1"
"""
_CMAKE = """\
cmake_minimum_required(VERSION 3.18)
project(benchmark LANGUAGES CXX CUDA)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Torch REQUIRED PATHS "{torch}")
add_compile_options(-std=c++{standard})

function(extension name)
  python_add_library(${{name}} MODULE WITH_SOABI ${{ARGN}})
  target_compile_definitions(${{name}} PRIVATE TORCH_EXTENSION_NAME=${{name}})
  target_link_libraries(${{name}} PRIVATE torch "{torch}/lib/libtorch_python.so")
  install(TARGETS ${{name}} DESTINATION .)
endfunction()
{extensions}
"""
_EXTENSIONS = """\
extension(rotary csrc/rotary.cpp csrc/rotary_cuda.cu)
extension(causal_attention csrc/causal_attention.cu)"""


def write_project(directory: Path, *, is_tiny: bool) -> None:
    torch = current_context(quiet=True).torch
    shutil.copytree(SOURCES, directory / "csrc")
    (directory / "tiny.cu").write_text("__global__ void tiny() {}\n")
    (directory / "pyproject.toml").write_text(_PYPROJECT)
    extensions = "extension(tiny tiny.cu)" if is_tiny else _EXTENSIONS
    text = _CMAKE.format(standard=torch.cxx_standard, torch=torch.root, extensions=extensions)
    (directory / "CMakeLists.txt").write_text(text)


def timed(argv: list[str], directory: Path, variables: dict[str, str]) -> tuple[float, float]:
    """Run a command, and return its wall and CPU seconds."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(argv, cwd=directory, env=variables, capture_output=True, text=True)
    wall, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(argv)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def without_proxies(arch: str, variables: dict[str, str]) -> dict[str, str]:
    """Return variables with the toolkit of `run`, under which every call goes to the compiler.

    nvcc must then be told what we work out: the math headers, and the standard that torch needs,
    which CMake overrides with an older one.
    """
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    argv = [*TOOL, "run", "--arch", arch, "--", sys.executable, "-c", dump]
    of_run = json.loads(subprocess.check_output(argv, env=variables, stderr=subprocess.DEVNULL))
    names = ("PATH", "CUDA_HOME", "CUDA_PATH", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST")
    directories = cuda_build_ext.include_paths("cuda", torch_include_dirs=False)
    return {
        **variables,
        **{name: of_run[name] for name in names},
        BYPASS_VARIABLE: "1",
        "CPLUS_INCLUDE_PATH": os.pathsep.join(directories[1:]),
        "NVCC_APPEND_FLAGS": f"-std=c++{current_context(quiet=True).torch.cxx_standard}",
    }


def measure(top: Path, options: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Time each case once, from an empty cache."""
    project = top / "project"
    write_project(project, is_tiny=options.tiny)
    variables = {**os.environ, "CUDA_BUILD_EXT_CACHE_DIR": str(top / "cache")}
    times = {}

    def case(name: str, argv: list[str], environment: dict[str, str]) -> None:
        shutil.rmtree(top / "site", ignore_errors=True)
        times[name] = timed(argv, project, environment)
        print(f"{name:<24}{times[name][0]:7.2f} s{times[name][1]:8.2f} CPU s", flush=True)

    where = ["--no-deps", "--no-index", "--target", str(top / "site"), "."]
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", *where]
    case("pip", pip, without_proxies(options.arch, variables))
    ours = [*TOOL, "install", "--arch", options.arch, *where]
    case("install, cold", ours, variables)
    case("install, again", ours, variables)

    source = "tiny.cu" if options.tiny else "csrc/rotary_cuda.cu"
    directories = [*cuda_build_ext.include_paths("cuda"), sysconfig.get_path("include")]
    call = [*TOOL, "compile", "--", cuda_build_ext.find_toolkit().nvcc, "-c", source, "-MD"]
    call += [f"-I{directory}" for directory in directories]
    variables["TORCH_CUDA_ARCH_LIST"] = options.arch
    timed(call, project, variables)
    case("compile, a hit", call, variables)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only check that this script works")
    options = parser.parse_args()
    runs = []
    for _ in range(options.repeat):
        with tempfile.TemporaryDirectory() as top:
            runs.append(measure(Path(top), options))
    walls = {name: median(times[name][0] for times in runs) for name in runs[0]}
    print("medians:", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in walls.items()))
    print(f"a cold install is {walls['pip'] / walls['install, cold']:.1f} times faster")


if __name__ == "__main__":
    main()
