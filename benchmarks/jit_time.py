"""Time `load_inline` with each builder in turn. Each load runs in a new process."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from build_time import BUILDERS, environment
from jit_programs import Program

MODULES = {**BUILDERS, "tvm-ffi": "tvm_ffi.cpp"}
_SCRIPT = """
import sys, time, torch
module, name, cpp, cuda = sys.argv[1:]
started = time.perf_counter()
load_inline = __import__(module, fromlist=["load_inline"]).load_inline
loaded = load_inline(name, cpp_sources=cpp, cuda_sources=cuda, functions=[name])
assert callable(getattr(loaded, name))
print(time.perf_counter() - started)
"""
_KERNEL = """
__global__ void kernel(float* x, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = {value};
}}
{prototype} {{
  kernel<<<(x.numel() + 255) / 256, 256>>>(static_cast<float*>(x.data_ptr()), x.numel());
}}"""


def small(builder: str, name: str, value: str, more: str = "") -> Program:
    """Return the same small kernel for any builder. `more` adds to its launcher's parameters."""
    tensor = "tvm::ffi::TensorView" if builder == "tvm-ffi" else "torch::Tensor"
    prototype = f"void {name}({tensor} x{more})"
    return Program(name, f"{prototype};", _KERNEL.format(value=value, prototype=prototype))


def seconds(builder: str, top: Path, program: Program) -> float:
    variables = environment(top / "cache", 1)
    variables.update(TORCH_EXTENSIONS_DIR=str(top / "torch"), TVM_FFI_CACHE_DIR=str(top / "tvm"))
    variables["TVM_FFI_CUDA_ARCH_LIST"] = variables["TORCH_CUDA_ARCH_LIST"]
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # as with any installed package
    argv = [sys.executable, "-c", _SCRIPT, MODULES[builder], *program]
    return float(subprocess.check_output(argv, env=variables, cwd=top).splitlines()[-1])


def cases(builder: str, top: Path) -> Iterator[tuple[str, float]]:
    load, program = partial(seconds, builder, top), partial(small, builder)
    yield "Cold", load(program("shift", "x[i] + 2"))
    yield "A second kernel", load(program("scale", "x[i] * 2"))
    # With no idle core, the second build is the one that records the prefixes.
    yield "A third kernel", load(program("square", "x[i] * x[i]"))
    edited = program("square", "x[i] * x[i] * 3")
    yield "Its body edited", load(edited)
    yield "Warm, median of 7", median(load(edited) for _ in range(7))
    yield "Another signature", load(program("halve", "x[i] / 2", ", double unused"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builders", nargs="+", choices=MODULES, default=list(BUILDERS))
    parser.add_argument("--cases", type=int, help="stop after this many of the six")
    options = parser.parse_args()
    print("| Builder | Case | Seconds |\n|---|---|---|")
    for builder in options.builders:
        with tempfile.TemporaryDirectory() as top:
            for case, taken in islice(cases(builder, Path(top)), options.cases):
                print(f"| {builder} | {case} | {taken:.3f} |", flush=True)


if __name__ == "__main__":
    main()
