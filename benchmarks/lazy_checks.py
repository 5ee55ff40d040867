"""What lazy_time.py runs on the GPU, and by itself, the cost of a launch.

    lazy_checks.py use PROJECT              time the first forward and backward pass
    lazy_checks.py test PROJECT SOURCES     run a sample of the project's tests
    lazy_checks.py launch                   time a launch, in a lazy build and an ordinary one

It is also the pytest plugin that takes the sample.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

SAMPLE_SIZE = 120
TESTS = {
    "flash-attn": "tests/test_flash_attn.py::test_flash_attn_qkvpacked",
    "causal-conv1d": "tests/test_causal_conv1d.py",
}


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """Keep a seeded sample of the tests."""
    items[:] = random.Random(0).sample(list(filter(_may_be_sampled, items)), SAMPLE_SIZE)


def _may_be_sampled(item: Any) -> bool:
    values = getattr(getattr(item, "callspec", None), "params", {})
    if "flash" in item.nodeid:  # each further head size, type or option needs more kernels
        is_usual = values["d"] in (59, 64) and "bfloat" not in str(values["dtype"])
        return is_usual and not (values["alibi"] or values["local"])
    is_skipped = not values.get("channel_last", True) and (
        values.get("has_initial_states") or values.get("return_final_states")
    )
    return not is_skipped and "race_condition" not in item.name  # that one takes minutes


def selective_scan() -> ModuleType:
    """Import mamba's CUDA operator without the package's other layers, which need TileLang."""
    spec = importlib.util.find_spec("mamba_ssm")
    assert spec is not None
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module("mamba_ssm.ops.selective_scan_interface")


def scan_inputs(length: int, dtype: Any, has_z: bool, is_variable: bool) -> list[Any]:
    import torch

    def tensor(*shape: int, dtype: Any = dtype) -> Any:
        return torch.rand(*shape, device="cuda", dtype=dtype)

    b_and_c = [
        tensor(2, 8, length) if is_variable else tensor(4, 8, dtype=torch.float32) for _ in "BC"
    ]
    state = [-0.5 * tensor(4, 8, dtype=torch.float32), *b_and_c, tensor(4, dtype=torch.float32)]
    inputs = [tensor(2, 4, length) - 0.5, tensor(2, 4, length) / 2, *state]
    if has_z:
        inputs.append(tensor(2, 4, length))
    return [each.requires_grad_() for each in inputs]


def test_mamba() -> None:
    """Compare the operator and its gradients with the project's reference.

    The tests in its sdist are all of its Triton kernels, and none of its extension.
    """
    import torch

    scan = selective_scan()
    torch.manual_seed(0)
    lengths = (16, 32, 64, 100, 128, 200, 256, 300, 512)
    types = (torch.float32, torch.float16, torch.bfloat16)
    cases = list(itertools.product(lengths, types, (False, True), (False, True)))
    for case in cases:
        inputs = scan_inputs(*case)
        results = []
        for function in (scan.selective_scan_fn, scan.selective_scan_ref):
            output = function(*inputs)
            results.append([output, *torch.autograd.grad(output.float().sum(), inputs)])
        tolerance = 1e-3 if case[1] == torch.float32 else 5e-2
        for found, expected in zip(*results, strict=True):
            error = (found.float() - expected.float()).norm() / expected.float().norm()
            assert error < tolerance, (case, error)
    print(f"mamba-ssm: {len(cases)} cases agree with selective_scan_ref")


def test(name: str, sources: str) -> None:
    if name == "mamba-ssm":
        test_mamba()
        return
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    variables = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "--tb=short", "-p", "xdist", "-p", "lazy_checks", "-n", "8"]
    options += ["--import-mode=importlib", "-W", "ignore", f"{sources}/{TESTS[name]}"]
    subprocess.run([sys.executable, "-m", "pytest", *options], env=variables, check=True)


def use(name: str) -> None:
    import torch

    def tensor(*shape: int) -> Any:
        return torch.randn(*shape, device="cuda", dtype=torch.float16, requires_grad=True)

    if name == "flash-attn":
        from flash_attn import flash_attn_func as function

        inputs, options = [tensor(8, 1024, 16, 64) for _ in "qkv"], {"causal": True}
    elif name == "causal-conv1d":
        from causal_conv1d import causal_conv1d_fn as function

        inputs, options = [tensor(8, 64, 1024), tensor(64, 4)], {}
    else:
        function = selective_scan().selective_scan_fn
        inputs, options = scan_inputs(1024, torch.float16, True, True), {}
    (inputs[0] * 2).sum().backward()  # starts CUDA and autograd
    torch.cuda.synchronize()
    started = time.monotonic()
    output = function(*inputs, **options)
    torch.cuda.synchronize()
    forward = time.monotonic() - started
    output.sum().backward()
    torch.cuda.synchronize()
    print(f"{name}: forward {forward:.2f} s, with backward {time.monotonic() - started:.2f} s")


LAUNCHES = """
#include <chrono>
__global__ void tiny(int* out) { if (out) *out = 1; }
extern "C" double microseconds() {
  auto started = std::chrono::steady_clock::now();
  for (int i = 0; i < 500; i++) tiny<<<1, 1>>>(nullptr);
  std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - started;
  return cudaDeviceSynchronize() == cudaSuccess ? time.count() / 500 : -1;
}
"""
SETUP = """
import setuptools, cuda_build_ext
extension = setuptools.Extension("launches", ["launches.cu"])
setuptools.setup(ext_modules=[extension], cmdclass={"build_ext": cuda_build_ext.BuildExtension})
"""


def launch() -> None:
    """Time the host's side of the smallest launch, taking turns between the two builds."""
    functions = []
    for lazy in "01":
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "launches.cu").write_text(LAUNCHES)
            Path(directory, "setup.py").write_text(SETUP)
            argv = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
            variables = {**os.environ, "CUDA_BUILD_EXT_LAZY": lazy}
            subprocess.run(argv, cwd=directory, env=variables, check=True)
            function = ctypes.CDLL(str(next(Path(directory).glob("*.so")))).microseconds
            function.restype = ctypes.c_double
            assert function() > 0
            functions.append(function)
    rounds = [[function() for function in functions] for _ in range(400)]
    ordinary, deferred = map(statistics.median, zip(*rounds, strict=True))
    print(f"a launch: {ordinary:.3f} us, and {deferred:.3f} us when lazy")


if __name__ == "__main__":
    {"use": use, "test": test, "launch": launch}[sys.argv[1]](*sys.argv[2:])
