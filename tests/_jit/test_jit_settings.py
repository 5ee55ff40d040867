"""A load carries out the settings and variables that it is given, whatever the cache holds."""

import fakes
import pytest
from loads import KERNEL, module
from projects import toolkit

pytestmark = pytest.mark.integration


def test_a_setting_that_changes_the_binary_is_not_answered_by_a_warm_load(script):
    script.write("a.cu", module(1, "__global__ void k(int* out) { *out = 1; }"))
    script.run(
        """
        libraries = {load("m", "a.cu").__file__}
        for variable in ("CUDA_BUILD_EXT_COMPRESS", "CUDA_BUILD_EXT_LINEINFO"):
            os.environ[variable] = "1"
            libraries.add(load("m", "a.cu").__file__)
            del os.environ[variable]
        assert len(libraries) == 3
        """
    )


def test_a_library_that_needed_a_repair_is_not_loaded_with_repairs_off(script):
    script.write("a.cpp", module(3, "#include <nvToolsExt.h>"))
    script.run(
        """
        import pytest
        os.environ["CUDA_BUILD_EXT_REPAIR"] = "1"
        assert load("m", "a.cpp", with_cuda=True).value == 3
        os.environ["CUDA_BUILD_EXT_REPAIR"] = "0"
        with pytest.raises(CompileError, match="nvToolsExt.h"):
            load("m", "a.cpp", with_cuda=True)
        """
    )


@pytest.mark.slow
def test_reports_are_made_for_a_library_that_is_cached(script):
    script.write("csrc/a.cu", module(1, KERNEL))
    script.write("other.cpp", module(2))
    output = script.run(
        f"""
        def inline():
            return load_inline("i", "", {module(1, KERNEL)!r}, no_implicit_headers=True)
        first = load("m", "csrc/a.cu")
        inline()
        say("with reports")
        os.environ.update(CUDA_BUILD_EXT_RESOURCES="1", CUDA_BUILD_EXT_SASS="csrc/a.cu")
        os.environ.update(CUDA_BUILD_EXT_PTX="a.cu:cuda.cu", CUDA_BUILD_EXT_TIMELINE="t.json")
        assert load("m", "csrc/a.cu") is load("m", "csrc/a.cu") is first
        say("other loads")
        assert (inline().value, load("other", "other.cpp").value) == (1, 2)
        """
    )
    assert output.split("with reports")[1].split("other loads")[0].count("spill stores") == 1
    for listing in ("csrc/build/device-code/a.cu.sm_80.ptx", "build/device-code/cuda.cu.sm_80.ptx"):
        assert ".entry kernel()" in (script.root / listing).read_text()
    assert "EXIT" in (script.root / "csrc/build/device-code/a.cu.sm_80.sass").read_text()
    assert (script.root / "t.json").exists()


def test_verify_fails_where_torchs_loader_compiles(script):
    script.write("a.cpp", module(1))
    code = 'torch.version.hip = "7.0"; load("m", "a.cpp")'
    output = script.run(code, ok=False, CUDA_BUILD_EXT_VERIFY=1)
    assert "verify has nothing to compare: torch's loader compiles here" in output
    assert "export CUDA_BUILD_EXT_VERIFY=0" in output


def test_verify_fails_where_pytorch_nvcc_compiles(script):
    script.write("a.cu", module(1, KERNEL))
    wrapper = fakes.script(script.root / "wrapper", f'exec {toolkit().nvcc} "$@"')
    output = script.run(
        'load("m", "a.cu")', ok=False, PYTORCH_NVCC=wrapper, CUDA_BUILD_EXT_VERIFY=1
    )
    assert "verify has nothing to compare: with PYTORCH_NVCC" in output


@pytest.mark.slow
def test_pytorch_nvcc_compiles_the_cuda_sources(script):
    script.write("a.cu", module("N", f"#ifndef N\n#define N 1\n#endif\n{KERNEL}"))
    fakes.script(script.root / "wrapper", f'exec {toolkit().nvcc} -DN=2 "$@"')
    script.run(
        f"""
        import pathlib, pytest
        def value(command):
            os.environ["PYTORCH_NVCC"] = command
            return load("m", "a.cu").value
        assert value("") == 1
        assert value("./wrapper") == 2
        assert value("{toolkit().nvcc} -DN=3") == 3
        assert value("nice ./wrapper") == 2
        wrapper = pathlib.Path("wrapper")
        wrapper.write_text(wrapper.read_text().replace("N=2", "N=4"))
        assert value("nice ./wrapper") == 4
        with pytest.raises(SettingError, match="PYTORCH_NVCC names missing"):
            value("missing")
        """
    )


@pytest.mark.needs("ccache")
def test_a_compiler_cache_in_pytorch_nvcc_becomes_the_launcher(script, tmp_path):
    script.write("a.cu", module(1, KERNEL))
    script.write("b.cpp", "int other;\n")  # ccache never gets a plain nvcc command
    output = script.build(
        'assert load("m", ["a.cu", "b.cpp"]).value == 1',
        PYTORCH_NVCC=f"ccache {toolkit().nvcc}",
        CCACHE_DIR=tmp_path / "ccache",
    )
    assert output.compiled == ["a.cu", "b.cpp"]
    assert any(path.is_file() for path in (tmp_path / "ccache").rglob("*"))
