"""Time many `load_inline` programs from an empty cache, and measure the peak memory.

Ours are compiled by `build_many`, and torch's by a pool with a process for each core. The time is
that of a whole new process, which also loads every module. Each builder prints its line as it ends.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from build_time import BUILDERS, environment
from jit_programs import Program, programs

_SAMPLE_INTERVAL = 0.5  # seconds


def build_with_ours(count: int) -> None:
    from cuda_build_ext import BuildError, build_many

    given = list(programs(count))
    for position, outcome in build_many([program.arguments for program in given]):
        if isinstance(outcome, BuildError):
            raise outcome
        assert callable(getattr(outcome.load(), given[position].name))


def build_small_ones(count: int) -> None:
    """Build programs that include no header, and load none: a loaded one stays in memory."""
    from cuda_build_ext import BuildError, build_many

    small = ({"cpp_sources": f"int value() {{ return {number}; }}"} for number in range(count))
    for _, outcome in build_many(small, name="small", no_implicit_headers=True):
        if isinstance(outcome, BuildError):
            raise outcome


def build_with_torch(count: int) -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_load_with_torch, programs(count)))


def _load_with_torch(program: Program) -> None:
    from torch.utils.cpp_extension import load_inline

    assert callable(getattr(load_inline(**program.arguments), program.name))


PARTS = {"torch": build_with_torch, "ours": build_with_ours, "small": build_small_ones}


def measure(part: str, count: int) -> str:
    """Run one part in a new process, and return its row of the table."""
    with tempfile.TemporaryDirectory() as top:
        variables = environment(Path(top, "cache"), 1)
        variables["TORCH_EXTENSIONS_DIR"] = os.path.join(top, "torch")
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # as with any installed package
        argv = [sys.executable, __file__, "--child", "--parts", part, "--programs", str(count)]
        started, cpu_before = time.monotonic(), sum(os.times()[2:4])
        process = psutil.Popen(argv, env=variables)
        peak_of_all = peak_of_caller = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_of_caller = max(peak_of_caller, process.memory_info().rss)
                peak_of_all = max(peak_of_all, _resident(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(_SAMPLE_INTERVAL)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, argv)
        seconds, cpu = time.monotonic() - started, sum(os.times()[2:4]) - cpu_before
    cells = [part, count, f"{seconds:.1f}", f"{cpu:.0f}", peak_of_all >> 20, peak_of_caller >> 20]
    return f"| {' | '.join(map(str, cells))} |"


def _resident(process: psutil.Process) -> int:
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(BUILDERS))
    parser.add_argument("--programs", nargs="+", type=int, default=[64], help="how many")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        PARTS[options.parts[0]](options.programs[0])
        return
    print("| Part | Programs | Seconds | CPU seconds | Peak MiB | Of the calling process |")
    print("|---" * 6 + "|", flush=True)
    for part in options.parts:
        for count in options.programs:
            print(measure(part, count), flush=True)


if __name__ == "__main__":
    main()
