"""What CMake, make and a patched builder compile through our proxies runs on the GPU."""

import os

import pytest
from build_systems import PROGRAMS, Installed

pytestmark = pytest.mark.gpu
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
PROGRAM = """
import torch, demo
x = torch.arange(3.0, device="cuda")
torch.ops.demo.add_one_and_double(x)
print(x.tolist())
"""


@pytest.mark.parametrize("kind", PROGRAMS)
def test_an_install_with_no_option_runs(kind, tmp_path):
    project = Installed(tmp_path / "project", tmp_path / "cache").of_kind(kind)
    assert len(project.install(project.root, CUDA_VISIBLE_DEVICES=VISIBLE).compiled) == 3
    assert project.python(PROGRAM, CUDA_VISIBLE_DEVICES=VISIBLE).endswith("[2.0, 4.0, 6.0]\n")


def test_a_patched_builder_defers_kernels_that_then_run(tmp_path):
    project = Installed(tmp_path / "project", tmp_path / "cache").of_kind("patched_ninja")
    output = project.install("--lazy", project.root, CUDA_VISIBLE_DEVICES=VISIBLE)
    assert output.events.count("deferred") == 2
    assert project.python(PROGRAM, CUDA_VISIBLE_DEVICES=VISIBLE).endswith("[2.0, 4.0, 6.0]\n")
