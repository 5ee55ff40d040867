"""Build the same projects with torch's builder and with ours, in turn, and compare.

docs/benchmarks.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from inputs import CONTROLS, INPUTS, Input

import cuda_build_ext

BUILDERS = {"torch": "torch.utils.cpp_extension", "ours": "cuda_build_ext"}
TARGETS = {1: "9.0", 2: "8.0;9.0", 6: "7.5;8.0;8.6;9.0;10.0;12.0"}
_SETUP = """\
from setuptools import setup
from {module} import BuildExtension, CppExtension, CUDAExtension

setup(
    name="benchmark",
    packages=[],
    ext_modules=[
        (CUDAExtension if any(each.endswith(".cu") for each in sources) else CppExtension)(
            name, sources, extra_compile_args={{"cxx": {cxx!r}, "nvcc": {nvcc!r}}}
        )
        for name, sources in {extensions!r}.items()
    ],
    cmdclass={{"build_ext": BuildExtension}},
)
"""
Row = dict[str, Any]


def environment(cache: Path, targets: int) -> dict[str, str]:
    """torch's builder needs telling where the toolkit and the math headers are. Both get that."""
    folders = cuda_build_ext.include_paths("cuda", torch_include_dirs=False)
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CUDA_HOME": cuda_build_ext.find_toolkit().root,
        "CPLUS_INCLUDE_PATH": os.pathsep.join(folders[1:]),
        "TORCH_CUDA_ARCH_LIST": TARGETS[targets],
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "CUDA_BUILD_EXT_CACHE_DIR": str(cache),
    }


def write_project(project: Input, builder: str, folder: Path, downloads: Path) -> None:
    project.write_sources(folder, downloads)
    setup = _SETUP.format(
        module=BUILDERS[builder],
        cxx=project.cxx_flags,
        nvcc=[*project.nvcc_flags, "--threads", "4"],
        extensions=project.extensions,
    )
    (folder / "setup.py").write_text(setup)


def measure(folder: Path, variables: dict[str, str]) -> Row:
    log = folder / "build.log"
    started = time.monotonic()
    with log.open("wb") as file:
        argv = [sys.executable, "setup.py", "build_ext"]
        process = subprocess.Popen(argv, cwd=folder, env=variables, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - started
    output = log.read_text(errors="replace")
    if status != 0:
        raise SystemExit(f"the build in {folder} failed:\n{output[-3000:]}")
    return {
        "wall": wall,
        "cpu": usage.ru_utime + usage.ru_stime,
        "memory": usage.ru_maxrss / 1024**2,  # of the largest process, in GiB
        "summary": next((line for line in output.splitlines() if "from the cache" in line), ""),
    }


def run_cases(name: str, targets: int, builder: str, options: argparse.Namespace) -> Iterator[Row]:
    project = {**INPUTS, **CONTROLS}[name]
    with tempfile.TemporaryDirectory() as top:
        folder, variables = Path(top, "first"), environment(Path(top, "cache"), targets)
        write_project(project, builder, folder, options.downloads)
        cold = measure(folder, variables)
        yield {"case": "cold", **cold}
        if name in CONTROLS or targets not in options.rebuilds:
            return
        if builder == "ours":
            write_project(project, builder, Path(top, "second"), options.downloads)
            yield {"case": "another folder", **measure(Path(top, "second"), variables)}
        else:  # it has no cache, so another folder is a cold build
            yield {"case": "another folder", **cold}
        project.edit_kernel(folder)
        yield {"case": "kernel edited", **measure(folder, variables)}


def report(rows: list[Row]) -> None:
    by_key = {(row["case"], row["targets"], row["input"], row["builder"]): row for row in rows}
    print("| Case | Targets | Input | Wall s | Ratio | CPU s | Ratio | Largest step GiB | Ratio |")
    print("|---" * 9 + "|")
    for case, targets in dict.fromkeys(key[:2] for key in by_key):
        ratios = []
        for name in (*INPUTS, *CONTROLS):
            theirs, ours = (by_key.get((case, targets, name, builder)) for builder in BUILDERS)
            if theirs and ours:
                pairs = [(theirs[what], ours[what]) for what in ("wall", "cpu", "memory")]
                cells = " | ".join(f"{a:.1f} / {b:.1f} | {a / b:.1f}" for a, b in pairs)
                print(f"| {case} | {targets} | {name} | {cells} |")
                ratios += [[a / b for a, b in pairs]] if name in INPUTS else []
        if ratios:
            means = " | ".join(
                f" | **{geometric_mean(each):.1f}**" for each in zip(*ratios, strict=True)
            )
            print(f"| {case} | {targets} | **geometric mean** | {means} |")
    print("\nEach pair is torch / ours.")


def main() -> None:
    names = [*INPUTS, *CONTROLS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="*", choices=names, default=names)
    parser.add_argument("--targets", nargs="+", type=int, choices=TARGETS, default=[1, 6])
    parser.add_argument(
        "--rebuilds",
        nargs="*",
        type=int,
        default=[1],
        help="target counts at which to time rebuilds",
    )
    parser.add_argument("--builders", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--downloads", type=Path, default=Path("build/downloads"))
    parser.add_argument("--results", type=Path, help="add to this file, and report all that it has")
    options = parser.parse_args()
    saved = options.results and options.results.exists()
    rows: list[Row] = json.loads(options.results.read_text()) if saved else []
    for targets in options.targets:
        for name in options.inputs:
            for builder in options.builders:
                for row in run_cases(name, targets, builder, options):
                    rows.append({"input": name, "targets": targets, "builder": builder, **row})
                    print(rows[-1], file=sys.stderr, flush=True)
                    if options.results:
                        options.results.write_text(json.dumps(rows, indent=1))
    report(rows)


if __name__ == "__main__":
    main()
