"""`install` on a machine with a GPU, and with no architecture named."""

import os
import sys

import pytest
from projects import architectures_in, call, run

pytestmark = pytest.mark.gpu
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", "0")  # a fixture hides the GPUs from each test

SOURCE = """\
__global__ void kernel(int* out) { *out = 42; }
extern "C" int value() {
  int* out;
  cudaMallocManaged(&out, sizeof(int));
  kernel<<<1, 1>>>(out);
  return cudaGetLastError() || cudaDeviceSynchronize() ? -1 : *out;
}
"""
SETUP = """\
import setuptools, torch
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

assert {question}
pins = [f"-gencode=arch=compute_{{n}},code=sm_{{n}}" for n in (75, 80, 87, 90, 100, 120)]
extension = CUDAExtension("ext", ["a.cu"], extra_compile_args={{"nvcc": pins}})
setuptools.setup(name="pins", py_modules=[], ext_modules=[extension], cmdclass={{"build_ext": BuildExtension}})
"""


@pytest.mark.parametrize(
    "question",
    ["torch.cuda.is_available()", "torch.ones(2, device='cuda').sum() == 2"],
    ids=["stand-in", "real-torch"],
)
def test_a_project_that_pins_many_architectures_is_built_for_this_gpu_alone(
    question, project, monkeypatch
):
    import torch

    project.write("a.cu", SOURCE)
    project.write("setup.py", SETUP.format(question=question))
    site = project.root.parent / "site"
    argv = [sys.executable, "-m", "cuda_build_ext", "install", "--no-deps", "--target", site, "."]
    first_gpu = VISIBLE.split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first_gpu)
    environment = project.environment(TORCH_CUDA_ARCH_LIST=None, CUDA_VISIBLE_DEVICES=first_gpu)
    output = run(argv, cwd=project.root, env=environment)
    (library,) = site.glob("ext.*so")
    number = "{}{}".format(*torch.cuda.get_device_capability(0))
    assert architectures_in(library) == {f"sm_{number}", f"ptx_{number}"}
    assert call(library) == 42 and f"and fits {torch.cuda.get_device_name(0)}" in output
