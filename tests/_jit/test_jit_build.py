"""`build` and `build_inline`, which compile and load nothing. They run in this process."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from loads import KERNEL, module
from projects import architectures_in, run

from cuda_build_ext import BuildError, CompileError, MachineError, build, build_inline

pytestmark = pytest.mark.integration

KERNELS = """
template <int N> __global__ void stage(float* x) {
  __shared__ float tile[N];
  int   unused;
  tile[threadIdx.x] = *x;
  __syncthreads();
  *x = tile[1];
}
template __global__ void stage<64>(float*);
extern "C" int cuInit(unsigned);
int start() { return cuInit(0); }
"""


def test_a_result_has_its_facts_with_no_driver_and_again_from_the_cache(monkeypatch, tmp_path):
    def built():
        arguments = {"extra_ldflags": ["-lcuda"], "no_implicit_headers": True}
        return build_inline("driver", module(1), KERNELS, archs=["8.0"], **arguments)

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    first = built()
    assert architectures_in(first.path) == {"sm_80"} and first.archs == "8.0"
    assert first.path not in Path("/proc/self/maps").read_text()
    assert not first.cached and first.seconds > 0
    ((name, arch, registers, shared_memory, *spills),) = first.kernels
    assert (name, arch, shared_memory) == ("void stage<64>(float*)", "sm_80", 256)
    assert registers > 0 and spills == [0, 0, 0]
    assert first.diagnostics[0][:4] == ("cuda.cu", 4, 9, "warning")

    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("CUDA_BUILD_EXT_REPORT", str(tmp_path / "report.jsonl"))
    again = pickle.loads(pickle.dumps(built()))
    assert again.cached and again.path == first.path
    assert (again.kernels, again.diagnostics) == (first.kernels, first.diagnostics)
    report = json.loads((tmp_path / "report.jsonl").read_text())
    strategies = {each["source"]: each["strategy"] for each in report["sources"]}
    assert strategies == {"main.cpp": "cache", "cuda.cu": "cache"}
    if "libcuda.so.1" not in run(["/sbin/ldconfig", "-p"]):
        with pytest.raises(ImportError, match=r"(?s)libcuda\.so\.1.*fix:.*build_inline"):
            again.load()


def test_building_does_not_import_torch_and_shares_the_cache_with_loading(script):
    script.write("a.cpp", module(3))
    code = (
        "import cuda_build_ext as c, sys; c.build('m', 'a.cpp'); assert 'torch' not in sys.modules"
    )
    run([sys.executable, "-c", code], cwd=script.root, env=script.environment())
    script.run('check(3, "a.cpp", is_warm=True)')


def test_an_error_in_a_file_has_its_full_path(tmp_path):
    source = tmp_path / "a.cpp"
    source.write_text("int f();\nint g() { return oops; }\n")
    with pytest.raises(CompileError) as caught:
        build("m", source)
    assert caught.value.diagnostics[0][:4] == (str(source), 2, 18, "error")


def test_an_undefined_symbol_is_among_the_diagnostics():
    result = build_inline("m", module("never()", "int never();"), no_implicit_headers=True)
    assert list(map(str, result.diagnostics)) == ["warning: undefined symbol: never()"]


def test_the_sources_that_line_numbers_and_listings_name_last(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    arguments = {"extra_cuda_cflags": ["-lineinfo"], "archs": "8.0", "no_implicit_headers": True}
    result = build_inline("m", "", KERNEL, **arguments)
    (source,) = tmp_path.glob("cache/v1/sources/*/cuda.cu")
    assert os.fsencode(source.parent) in Path(result.path).read_bytes()
    shutil.rmtree(source.parent)  # as a prune may
    assert build_inline("m", "", KERNEL, **arguments).cached
    assert source.read_text() == f"{KERNEL}\n"

    monkeypatch.setenv("CUDA_BUILD_EXT_PTX", "cuda.cu")
    build_inline("m", "", KERNEL, **arguments)
    assert f'"{source}"' in Path("build/device-code/cuda.cu.sm_80.ptx").read_text()


def test_a_miss_that_may_not_or_cannot_be_compiled_names_what_differs(monkeypatch, tmp_path):
    source = tmp_path / "a.cpp"
    source.write_text(module(1))
    path = build("m", source, ["-O1"]).path
    monkeypatch.setenv("CUDA_BUILD_EXT_COMPILE", "never")
    assert build("m", source, ["-O1"]).path == path
    with pytest.raises(BuildError, match=r"COMPILE=never\n.*extra_cflags was -O1, and is -O2\n"):
        build("m", source, ["-O2"])
    with pytest.raises(BuildError, match="has no build of other"):
        build("other", source, ["-O1"])

    monkeypatch.delenv("CUDA_BUILD_EXT_COMPILE")
    monkeypatch.setenv("PATH", "/nowhere")
    source.write_text(module(2))
    with pytest.raises(MachineError, match=f"the cached build differs: {source} changed"):
        build("m", source, ["-O1"])


@pytest.mark.slow
def test_an_error_has_the_line_of_the_callers_string(shared_cache, monkeypatch):
    from cuda_build_ext import compile_inline

    monkeypatch.setenv("CUDA_BUILD_EXT_CACHE_DIR", str(shared_cache))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    with pytest.raises(CompileError, match=r"cuda\.cu\(2\): error") as caught:
        compile_inline("m", "int f();\n__global__ void k() {   oops = 1; }", functions="f")
    assert caught.value.diagnostics[0][:4] == ("cuda.cu", 2, 25, "error")
    assert "cuda.cu(2): error" in Path(caught.value.log).read_text()
