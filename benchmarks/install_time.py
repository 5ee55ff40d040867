"""Time cold installs of five small public sdists, by pip with torch's builder and by `install`.

This downloads them from PyPI and runs their setup.py files. docs/internals/benchmarks.md has the
results.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import downloads
from build_time import environment
from public_projects import PIP, PROJECTS, TOOL, architectures_in

# torch 2.11's builder takes each as it is. From torch 2.13 it fails on the last two, for C++17.
SMALL = (
    "torchsort==0.1.10",
    "inplace-abn==1.1.0",
    "torch-linear-assignment==0.1.0rc0",
    "chamferdist==1.0.3",
    "spatial-correlation-sampler==0.5.0",
)
BUILDERS = {
    "torch": [*PIP, "install", "--no-cache-dir", "--no-build-isolation"],
    "ours": [*TOOL, "install"],
}
_COMPILE_TIME = re.compile(r"\d+ compiled, 0 from the cache, in ([\d.]+) s")


@dataclass(frozen=True)
class Timing:
    """The seconds of one install."""

    wall: float
    cpu: float
    outside: float | None  # of the compile, which only our builder reports


def timed(argv: list[str], variables: dict[str, str], directory: Path) -> tuple[float, float, str]:
    """Run a command, and return its wall time, its CPU time and its output. Exit if it fails."""
    log = directory / "log"
    started = time.monotonic()
    with log.open("wb") as file:
        process = subprocess.Popen(argv, cwd=directory, env=variables, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    wall, output = time.monotonic() - started, log.read_text(errors="replace")
    if status != 0:
        raise SystemExit(f"{' '.join(argv)} failed:\n{output[-3000:]}")
    return wall, usage.ru_utime + usage.ru_stime, output


def install(name: str, builder: str, sdist: Path, arch: str) -> Timing:
    """Install one sdist with empty caches, and check that it has code for `arch` alone."""
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary)
        variables = {**os.environ, "CUDA_BUILD_EXT_CACHE_DIR": str(top / "cache")}
        if builder == "torch":
            variables = {**environment(top / "cache", 1), "FORCE_CUDA": "1"}
        variables.update(PROJECTS[name].variables, TORCH_CUDA_ARCH_LIST=arch)
        argv = [*BUILDERS[builder], "--no-deps", "--target", str(top / "site"), str(sdist)]
        wall, cpu, output = timed(argv, variables, top)
        built = architectures_in(top / "site")
    compiles = _COMPILE_TIME.findall(output)
    if built != [arch] or (builder == "ours" and not compiles):
        raise SystemExit(f"{builder} gave {name} code for {built}:\n{output[-3000:]}")
    return Timing(wall, cpu, wall - sum(map(float, compiles)) if compiles else None)


def import_seconds() -> float:
    """Return how long a Python takes that only imports torch, as the median of three."""
    with tempfile.TemporaryDirectory() as directory:
        argv = [sys.executable, "-c", "import torch"]
        return median(timed(argv, dict(os.environ), Path(directory))[0] for _ in range(3))


def report(timings: dict[tuple[str, str], list[Timing]], names: list[str]) -> None:
    def middle(name: str, builder: str, what: str) -> float:
        return median(getattr(timing, what) for timing in timings[name, builder])

    print("\n| Project | Whole install | Ratio | Its CPU time | Ours, outside the compile |")
    print("|---" * 5 + "|")
    ratios = []
    for name in names:
        wall, cpu = ([middle(name, one, what) for one in BUILDERS] for what in ("wall", "cpu"))
        ratios.append(wall[0] / wall[1])
        cells = f"{wall[0]:.1f}/{wall[1]:.1f} | {ratios[-1]:.1f} | {cpu[0]:.0f}/{cpu[1]:.0f}"
        print(f"| {name.replace('==', ' ')} | {cells} | {middle(name, 'ours', 'outside'):.1f} |")
    print(f"| Geometric mean | | **{geometric_mean(ratios):.1f}** | | |")
    print("\nEach pair is torch's builder / ours, in seconds, as medians.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--projects", nargs="+", choices=PROJECTS, default=list(SMALL))
    parser.add_argument("--builders", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=1, help="installs to run side by side")
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--downloads", type=Path, default=Path("build/downloads"))
    options = parser.parse_args()
    names = options.projects
    sdists = {name: downloads.sdist(*name.split("=="), options.downloads) for name in names}
    print(f"import torch takes {import_seconds():.1f} s", flush=True)

    timings: dict[tuple[str, str], list[Timing]] = {}
    pool = ThreadPoolExecutor(options.at_once)
    # The builders take turns, so that a change in the machine's speed affects both.
    jobs = {
        pool.submit(install, name, builder, sdists[name], options.arch): (name, builder)
        for _, builder, name in product(range(options.runs), options.builders, names)
    }
    try:
        for job in as_completed(jobs):
            timings.setdefault(jobs[job], []).append(job.result())
            print(*jobs[job], job.result(), flush=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if set(options.builders) == set(BUILDERS):
        report(timings, names)


if __name__ == "__main__":
    main()
