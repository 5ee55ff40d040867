"""The architectures that a build chooses or adds run on the GPU. No source has torch's headers."""

import os
import sys

import pytest
from installers import Demo, unpacked
from projects import PACKAGES, architectures_in, clean_environment, run

pytestmark = pytest.mark.gpu
ON_THE_GPU = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),
    "TORCH_CUDA_ARCH_LIST": None,
}
LAUNCH_EACH = """
import importlib, torch, attention
gpu = torch.cuda.get_device_capability()
supported = {"_sm90": gpu == (9, 0), "_sm89": gpu >= (8, 9), "_sm80": gpu >= (8, 0)}
results = {"_sm90": 91, "_sm89": 0x38, "_sm80": 32}  # 0x38 is 1.0 in FP8
for name, is_supported in supported.items():
    assert attention.runs_on(name, gpu) == is_supported, name
    if is_supported:
        x = torch.ones(32, device="cuda")
        importlib.import_module(f"attention.{name}").launch(x.data_ptr())
        assert x.tolist() == [results[name]] * 32, (name, x)
assert attention.kernels().__spec__.name.endswith(next(filter(supported.get, supported)))
"""
PINNED_LOAD = """
import os, sys, torch, cuda_build_ext
os.environ["TORCH_CUDA_ARCH_LIST"] = ""
flags = ["-gencode", "arch=compute_70,code=sm_70", "-gencode", "arch=compute_80,code=sm_80"]
module = cuda_build_ext.load("m", [sys.argv[1]], extra_cuda_cflags=flags)
print(module.__file__)
if sys.argv[2] == "launch":
    x = torch.ones(32, device="cuda")
    module.launch(x.data_ptr())
    assert x.tolist() == [32] * 32, x
"""


@pytest.mark.parametrize("unused", ["pyproject.toml", "setup.py"])
def test_a_library_for_several_architectures(unused, tmp_path, shared_cache):
    project = Demo(tmp_path / "attention", shared_cache).copy_in("attention")
    (project.root / unused).unlink()
    site = unpacked(project.wheel(**ON_THE_GPU), tmp_path / "site")
    run([sys.executable, "-c", LAUNCH_EACH], env=clean_environment(PYTHONPATH=site, **ON_THE_GPU))


def test_a_load_that_pins_older_architectures(tmp_path):
    argv = [sys.executable, "-c", PINNED_LOAD, PACKAGES / "attention/csrc/sm80.cu"]
    cache = {"CUDA_BUILD_EXT_CACHE_DIR": tmp_path / "cache"}
    # A build from a machine with no GPU is in the cache, and must not be taken unless it runs.
    without_gpu = run([*argv, "build"], env=clean_environment(**cache)).splitlines()[-1]
    assert "sm_90" not in architectures_in(without_gpu)
    run([*argv, "launch"], env=clean_environment(**cache, **ON_THE_GPU))
