"""Deferred kernels on a real GPU: each way to launch or query one, and their use under torch."""

import os
import shutil
import subprocess
import sys

import pytest
from projects import PACKAGES, REPOSITORY, run

pytestmark = pytest.mark.gpu
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
WAYS = """chevrons launch_kernel cooperative launch_with_config attributes names_and_handles occupancy
graph_nodes capture_and_streams lambda_and_cub variables""".split()
CALL = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
sys.exit(" ".join(name for name in ["start", *sys.argv[2:]] if getattr(library, name)()) or 0)
"""


def on_the_gpu(project, **variables):
    return project.environment(CUDA_VISIBLE_DEVICES=VISIBLE, TORCH_CUDA_ARCH_LIST=None, **variables)


def build_ways(project, *flags):
    """Build ways.cu lazily, and return the command that calls its functions."""
    project.write("a.cu", (PACKAGES / "deferred/ways.cu").read_text())
    arguments = {"nvcc": ["--extended-lambda", *flags]}
    project.setup(f"Extension('ext', ['a.cu'], extra_compile_args={arguments})")
    output = project.build(
        CUDA_BUILD_EXT_LAZY=1, CUDA_VISIBLE_DEVICES=VISIBLE, TORCH_CUDA_ARCH_LIST=None
    )
    assert "deferred" in output.of("a.cu").events
    return [sys.executable, "-c", CALL, str(project.library())]


@pytest.mark.parametrize("flags", [[], ["--default-stream=per-thread"]], ids=str)
def test_each_way_to_launch_or_query_a_kernel(project, flags):
    call = build_ways(project, *flags)
    output = run([*call, *WAYS, "not_intercepted"], env=on_the_gpu(project))
    assert output.count("compiling store of a.cu") == 14


@pytest.mark.needs("compute-sanitizer")
def test_four_processes_share_one_compile_and_the_sanitizer_is_clean(project):
    call, environment = build_ways(project), on_the_gpu(project)
    processes = [
        subprocess.Popen([*call, "chevrons"], env=environment, stderr=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    printed = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * 4
    assert printed.count("on first use") == 1

    output = run(["compute-sanitizer", "--error-exitcode=1", *call, *WAYS], env=environment)
    assert "ERROR SUMMARY: 0 errors" in output


UNDER_TORCH = """
import torch, sample_ext
from sample_ext import reference

def inputs(dtype):
    return [torch.randn(2, 2, 48, 32, device="cuda", dtype=dtype) / 4 for _ in range(3)]

def check(found, given):
    expected = reference.causal_product(*(each.double() for each in given))
    torch.testing.assert_close(found.double(), expected, atol=0.05, rtol=0.05)

given = inputs(torch.float32)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    found = sample_ext.causal_product(*given)
graph.replay()
check(found, given)

given = inputs(torch.float64)
check(torch.compile(lambda *each: sample_ext.causal_product(*each) * 1)(*given), given)
"""


def test_the_samples_with_first_uses_in_a_graph_and_under_torch_compile(project, tmp_path):
    sample = shutil.copytree(REPOSITORY / "sample_ext", tmp_path / "sample")
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    run([*install, "--target", site, sample], env=on_the_gpu(project, CUDA_BUILD_EXT_LAZY=1))
    tests = shutil.move(sample / "tests", tmp_path / "tests")
    shutil.rmtree(sample)

    environment = on_the_gpu(project, PYTHONPATH=site)
    output = run([sys.executable, "-c", UNDER_TORCH], env=environment, cwd=site)
    assert output.count("on first use") >= 2
    output = run([sys.executable, "-m", "pytest", "-q", tests], env=environment, cwd=site)
    assert " passed" in output
    assert "skipped" not in output
