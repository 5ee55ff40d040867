"""Time `load_inline`, torch's and ours in turn. Each load runs in a new process."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from build_time import BUILDERS, environment

_PROGRAM = """
import sys, time, torch
module, name, operator = sys.argv[1:]
cuda = f'''
__global__ void {name}_kernel(float* x, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = x[i] {operator} 2;
}}
torch::Tensor {name}(torch::Tensor x) {{
  auto y = torch::empty_like(x).copy_(x);
  {name}_kernel<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<float>(), y.numel());
  return y;
}}'''
started = time.perf_counter()
load_inline = __import__(module, fromlist=["load_inline"]).load_inline
loaded = load_inline(name, f"torch::Tensor {name}(torch::Tensor x);", cuda, functions=[name])
assert callable(getattr(loaded, name))
print(time.perf_counter() - started)
"""


def seconds(builder: str, name: str, operator: str, top: Path) -> float:
    variables = {**environment(top / "cache", 1), "TORCH_EXTENSIONS_DIR": str(top / "extensions")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # as with any installed package
    argv = [sys.executable, "-c", _PROGRAM, BUILDERS[builder], name, operator]
    return float(subprocess.check_output(argv, env=variables, cwd=top).splitlines()[-1])


def main() -> None:
    times = {}
    for builder in BUILDERS:
        with tempfile.TemporaryDirectory() as folder:
            top = Path(folder)
            times[builder] = {
                "cold": seconds(builder, "shift", "+", top),
                "a second kernel": seconds(builder, "scale", "*", top),
                "warm, median of 7": median(seconds(builder, "shift", "+", top) for _ in range(7)),
            }
    print("| Case | torch s | Ours s | Ratio |\n|---|---|---|---|")
    for case, theirs in times["torch"].items():
        ours = times["ours"][case]
        print(f"| {case} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
