"""Kernels that were compiled apart from the GPU run on it, and so does a package in a notebook."""

import os
import shutil
import sys

import pytest
from notebooks import run_cells
from projects import REPOSITORY, clean_environment, run

pytestmark = pytest.mark.gpu
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
COUNT = 32

BUILD = """
import sys
from cuda_build_ext import build_many
from jit_programs import programs

given = list(programs(int(sys.argv[1])))
for position, result in build_many([each.arguments for each in given], archs=sys.argv[2]):
    assert result.kernels, result
    result.save(f"../saved/{given[position].name}")
assert "torch" not in sys.modules
"""
CHECK = """
import shutil, sys
from cuda_build_ext import open_result
from jit_programs import programs

assert not any(map(shutil.which, ("nvcc", "g++", "c++")))
for program in programs(int(sys.argv[1])):
    program.check(open_result(program.name).load())
    print("checked", program.name)
"""


def python(code, *arguments, directory, **variables):
    path = os.pathsep.join([str(REPOSITORY / "benchmarks"), os.environ.get("PYTHONPATH", "")])
    environment = clean_environment(
        PYTHONPATH=path, CUDA_BUILD_EXT_CACHE_DIR=directory / "cache", **variables
    )
    return run([sys.executable, "-c", code, *arguments], cwd=directory, env=environment)


def test_programs_that_are_built_with_no_gpu_run_where_there_is_no_compiler(tmp_path):
    builder, saved = tmp_path / "builder", tmp_path / "saved"
    builder.mkdir()
    saved.mkdir()
    ask = "import torch; print('%d.%d' % torch.cuda.get_device_capability())"
    arch = python(ask, directory=builder, CUDA_VISIBLE_DEVICES=VISIBLE).split()[-1]
    python(BUILD, COUNT, arch, directory=builder, CUDA_VISIBLE_DEVICES="")
    shutil.rmtree(builder)
    output = python(CHECK, COUNT, directory=saved, CUDA_VISIBLE_DEVICES=VISIBLE, PATH="/nowhere")
    assert output.count("checked ") == COUNT


def test_a_saved_result_for_another_gpu_is_refused(tmp_path):
    code = """if True:
        import pytest, torch
        from cuda_build_ext import BuildError, build_inline, open_result
        other = "8.0" if torch.cuda.get_device_capability()[0] != 8 else "9.0"
        source = "__global__ void kernel() {}"
        build_inline("m", "", source, no_implicit_headers=True, archs=other).save("saved")
        with pytest.raises(BuildError, match="can't run on"):
            open_result("saved").load()
    """
    python(code, directory=tmp_path, CUDA_VISIBLE_DEVICES=VISIBLE)


def test_accelerated_scan_in_a_notebook(tmp_path):
    """Needs: pip install ipykernel; pip install --no-deps accelerated-scan==0.3.1"""
    cells = [
        "import torch, cuda_build_ext\ncuda_build_ext.activate()",
        "from accelerated_scan import ref, warp",
        "torch.manual_seed(0)\ngates, tokens = torch.rand(2, 3, 5, 1024, device='cuda')\n"
        "torch.testing.assert_close(warp.scan(gates, tokens), ref.scan(gates, tokens))",
    ]
    variables = clean_environment(
        CUDA_VISIBLE_DEVICES=VISIBLE, CUDA_BUILD_EXT_CACHE_DIR=tmp_path / "cache"
    )
    _, compiling, _ = run_cells(cells, tmp_path, variables)
    assert "\rcompiling warpscan [" in compiling and "compiled cuda.cu for warpscan" in compiling
