"""How the fast path bears on a JIT load."""

import contextlib
import shutil

import pytest
from loads import KERNEL, Script, module
from projects import REPOSITORY, Output, toolkit

from cuda_build_ext import build_many

pytestmark = pytest.mark.integration

TORCH_HEADER = "#include <c10/macros/Macros.h>"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "project", tmp_path / "cache")


def test_verify_is_not_answered_by_a_library_that_was_not_verified(script):
    script.write("a.cpp", module(1, TORCH_HEADER))
    output = script.build(
        """
        load("m", "a.cpp")
        os.environ["CUDA_BUILD_EXT_VERIFY"] = "1"
        load("m", "a.cpp")
        """
    )
    assert ["verified" in source.events for source in output.sources] == [False, True]


def test_a_fix_to_the_fast_path_compiles_a_cached_library_again(script, tmp_path):
    script.write("a.cpp", module(1, TORCH_HEADER))
    shutil.copytree(REPOSITORY / "cuda_build_ext", tmp_path / "site/cuda_build_ext")
    output = script.build(
        """
        check(1, "a.cpp")
        shell("echo '# fixed' >> ../site/cuda_build_ext/_fastpath/strategy.py")
        check(1, "a.cpp")
        """,
        PYTHONPATH=tmp_path / "site",
    )
    assert output.by("fast") == ["a.cpp", "a.cpp"]


def test_a_batch_does_its_header_work_once_whatever_its_directories(monkeypatch, tmp_path):
    report = tmp_path / "report.jsonl"
    monkeypatch.setenv("CUDA_BUILD_EXT_REPORT", str(report))
    monkeypatch.setenv("MAX_JOBS", "4")

    def programs():
        for number in range(3):
            (tmp_path / str(number)).mkdir()
            (tmp_path / str(number) / "model.py").touch()
            source = f"{TORCH_HEADER}\nint value = {number};"
            yield {"cpp_sources": source, "build_directory": tmp_path / str(number)}

    outcomes = dict(build_many(programs(), name="m", no_implicit_headers=True))
    assert len({result.path for result in outcomes.values()}) == 3
    sources = Output.from_report("", report).sources
    for event in ("reused prefix host", "reused index"):
        assert sorted(event in source.events for source in sources) == [False, True, True]


def test_a_program_that_hangs_still_hands_on_its_header_work(monkeypatch, tmp_path):
    report = tmp_path / "report.jsonl"
    monkeypatch.setenv("CUDA_BUILD_EXT_REPORT", str(report))
    monkeypatch.setenv("MAX_JOBS", "2")
    endless = """constexpr int spin() {
        for (int i = 0; i < 200000; ++i) for (int j = 0; j < 200000; ++j) {}
        return 1;
    }
    static_assert(spin());"""
    programs = [{"cpp_sources": f"{TORCH_HEADER}\n{code}"} for code in (endless, "int quick;")]
    flags = ["-fconstexpr-ops-limit=1000000000000"]
    outcomes = build_many(programs, name="m", extra_cflags=flags, no_implicit_headers=True)
    with contextlib.closing(outcomes):
        assert next(outcomes)[0] == 1
    (source,) = Output.from_report("", report).sources
    assert "reused prefix host" in source.events


@pytest.mark.needs("ccache")
def test_a_compiler_cache_in_pytorch_nvcc_leaves_the_fast_path_on(script, tmp_path):
    script.write("a.cu", module(1, f"{TORCH_HEADER}\n{KERNEL}"))
    output = script.build(
        'load("m", "a.cu")', PYTORCH_NVCC=f"ccache {toolkit().nvcc}", CCACHE_DIR=tmp_path / "ccache"
    )
    assert output.of("a.cu").strategy == "fast"
