"""Which setup.py gets stand-ins for torch under `install`, and that they answer as torch does."""

import json
import os
import sys

import pytest
from projects import clean_environment, run

from cuda_build_ext._run.torch_uses import needs_real_torch

VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")  # a fixture hides the GPUs from each test

BUILDER = "torch.utils.cpp_extension"


@pytest.mark.parametrize(
    "code",
    [
        "import setuptools",
        "import torch",
        f"from {BUILDER} import BuildExtension as B, CUDA_HOME\nB.with_options()",
        "from torch.utils import cpp_extension\ncpp_extension.CppExtension('a', [])",
        f"def f():\n    import {BUILDER} as builder\n    return builder.BuildExtension",
        f"import {BUILDER}\nclass Mine({BUILDER}.BuildExtension):\n    def __init__(self): super().__init__()",
        "import torch\nif torch.cuda.is_available(): torch.__version__.split('.'), torch.version.cuda",
    ],
)
def test_a_simple_setup_py_does_without_torch(code, tmp_path):
    (tmp_path / "setup.py").write_text(code)
    assert not needs_real_torch(tmp_path / "setup.py")


@pytest.mark.parametrize(
    "code",
    [
        "import torch\ntorch.cuda.get_device_capability()",
        "import torch\nhasattr(torch, 'xpu')",
        "import torch\ngetattr(torch.version, 'hip')",
        "import torch.nn",
        "from torch import *",
        f"from {BUILDER} import include_paths",
        f"import {BUILDER} as builder\nbuilder.CUDA_HOME = '/cuda'",
        f"import {BUILDER} as builder\ndel builder.CUDA_HOME",
        f"import {BUILDER} as builder\nbuilder.COMMON_NVCC_FLAGS.clear()",
        f"from {BUILDER} import BuildExtension\nclass Mine(BuildExtension):\n    def run(self): self._check_abi()",
        "import sys, torch\nsys.modules['torch']",
        "import torch as t\nimport torch.cuda as t",
        "from helper import flags",
        "print 'not Python 3'",
    ],
)
def test_any_other_gets_the_real_one(code, tmp_path):
    (tmp_path / "setup.py").write_text(code)
    (tmp_path / "helper.py").touch()
    assert needs_real_torch(tmp_path / "setup.py")


SETUP = """\
import json, sys
from pathlib import Path
from cuda_build_ext._run import torch_stand_in

torch_stand_in.offer_to(Path(__file__).absolute())
import torch.version
from torch.utils import cpp_extension
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension

def facts(torch, builder):
    names = [getattr(builder, name) for name in ("BuildExtension", "CppExtension", "CUDAExtension")]
    values = [torch.version.cuda, torch.version.hip, torch.cuda.is_available(), builder.CUDA_HOME]
    return [f"{torch.__version__}", *values, *map(id, names)]

version = torch.__version__
early, was_imported = facts(torch, cpp_extension), "torch" in sys.modules
assert version > "2.2" and version > (2, 2)  # as strings, 2.14 comes before 2.2
cpp_extension.mine = 1
real = sys.modules["torch"], sys.modules["torch.utils.cpp_extension"]
assert torch.Tensor is real[0].Tensor and real[1].mine == 1
print(json.dumps([was_imported, early, facts(*real)]))
"""


def compare_with_torch(directory, **variables):
    """Return the stand-ins' answers, after checking that torch gives the same under `run`."""
    (directory / "setup.py").write_text(SETUP)
    argv = [sys.executable, "-m", "cuda_build_ext", "run", "--", sys.executable, "setup.py"]
    output = run(argv, cwd=directory, env=clean_environment(FORCE_CUDA="0", **variables))
    was_imported, from_stand_ins, from_torch = json.loads(output.splitlines()[-1])
    assert from_stand_ins == from_torch and not was_imported
    return from_torch


@pytest.mark.integration
def test_the_stand_ins_answer_as_torch_does_and_leave_the_rest_to_it(tmp_path):
    assert compare_with_torch(tmp_path)[3] is False


@pytest.mark.gpu
def test_the_stand_ins_see_a_gpu_as_torch_does(tmp_path):
    assert compare_with_torch(tmp_path, CUDA_VISIBLE_DEVICES=VISIBLE)[3] is True
