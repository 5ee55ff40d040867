"""Sources written for an older torch, CUDA or C++. Each one's `value()` is 7 if it keeps its meaning."""

import json
import re
import sys

import pytest
from installers import Demo, read, source_copy
from projects import clean_environment, function, run

from cuda_build_ext._repairs.matching import repairs_for
from cuda_build_ext._repairs.table import REPAIRS

ON = {"CUDA_BUILD_EXT_REPAIR": "1"}
slow = pytest.mark.slow


def aged(project, *sources, **arguments):
    project.copy_in("aged")
    return project.setup(f"CUDAExtension('ext', {list(sources)}, **{arguments!r})")


def repaired(output):
    causes = re.findall(r"repaired \S+: (.*); the lasting fix: ", output)
    return {name for name, repair in REPAIRS.items() if repair.cause in causes}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("includes.cpp", "include-cstdint include-array include-numeric"),
        ("literals.cpp", "lerp char8_t"),
        ("lerp.cu", "lerp"),
        ("half.cu", "half-operators"),
        ("atomic.cu", "atomic-add cudaThreadSynchronize"),
        ("nvtx.cpp", "nvtx-headers nvtx-library"),
        ("launch.cu instance.cu", "template-kernels"),
        ("cub.cu", "cub-operators cub-intrinsics cub-iterators cub-utilities"),
        pytest.param("thrust.cu", "thrust-functional include-thrust/sort.h", marks=slow),
        pytest.param("checks.cpp", "AT_CHECK CHECK_EQ AT_INDEX_ERROR", marks=slow),
        pytest.param("dispatch.cpp", "dispatch-type", marks=slow),
        pytest.param("thc.cu", "thc-headers thc-ceil-div", marks=slow),
    ],
)
def test_a_repair_keeps_the_meaning_and_is_remembered(sources, expected, project):
    aged(project, *sources.split(), libraries=["nvToolsExt"] * ("nvtx" in sources))
    before = {path: path.read_bytes() for path in project.root.iterdir()}
    output = project.build(**ON)
    assert repaired(output) == set(expected.split()), output
    assert "undefined" not in output and "not caching" not in output
    assert project.value() == 7
    assert {path: path.read_bytes() for path in before} == before

    again = project.build(**ON)
    assert repaired(again) == repaired(output)
    assert " 0 compiled" in again and "-shared" not in again


@pytest.mark.gpu
def test_thc_on_the_gpu(project):
    aged(project, "thc.cu").build(TORCH_CUDA_ARCH_LIST="native", CUDA_VISIBLE_DEVICES=None, **ON)
    code = f"import ctypes, torch; print(ctypes.CDLL({str(project.library())!r}).on_gpu())"
    assert (
        run([sys.executable, "-c", code], env=clean_environment(CUDA_VISIBLE_DEVICES=None)).split()[
            -1
        ]
        == "30"
    )


def test_with_repairs_off_the_error_gives_the_edit_and_the_setting(project):
    aged(project, "includes.cpp").build(**ON)
    for variables, fix in (
        ({}, "or set repair = true"),
        ({**ON, "CUDA_BUILD_EXT_STRICT": "1"}, "or turn strict off"),
    ):
        output = project.build(ok=False, **variables)
        assert f"fix:  add #include <cstdint>; {fix}" in output


def test_a_mended_header_is_not_repaired_any_longer(project):
    project.write("a.h", "using Count = uint8_t;")
    project.cpp('#include "a.h"\n' + function("sizeof(Count)"))
    assert repaired(project.build(**ON)) == {"include-cstdint"}
    assert project.value() == 1
    project.write("a.h", "struct uint8_t { char own[3]; }; using Count = uint8_t;")
    assert repaired(project.build(**ON)) == set()
    assert project.value() == 3


def test_an_error_that_outlasts_the_repairs_is_shown_with_them(project):
    output = project.cpp("uint8_t count;\nint broken = ;").build(ok=False, **ON)
    assert "a.cpp:2:" in output and "with these repairs: include-cstdint" in output


def test_a_later_error_alone_calls_for_no_repair(project):
    output = project.cpp("int broken = ;\nuint8_t count;").build(ok=False, **ON)
    assert "a.cpp:1:" in output and "repair" not in output.partition("error: compiling")[2]


def test_the_headers_work_from_a_folder_that_nvcc_would_mangle(project, tmp_path):
    odd = source_copy(tmp_path / "a,b $c")
    output = aged(project, "lerp.cu").build(PYTHONPATH=odd, **ON)
    assert repaired(output) == {"lerp"}
    (odd / "cuda_build_ext/_repairs/include/forced/repairs/lerp.h").write_text("#error this copy")
    assert "this copy" in project.build(ok=False, PYTHONPATH=odd, **ON)


def test_the_build_record_and_inspect_list_the_repairs(tmp_path):
    demo = Demo(tmp_path / "demo", tmp_path / "cache").declare(settings="repair = true")
    demo.write("csrc/detail/value.h", "#define VALUE 1\nstd::mutex lock;")
    wheel = demo.wheel()
    assert json.loads(read(wheel, "cuda-build-ext.json"))["repairs"] == ["include-mutex"]
    shown = run([sys.executable, "-m", "cuda_build_ext", "inspect", wheel])
    assert "built with repairs: include-mutex" in shown


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("texture<float, 1> table;", "CUDA 12 removed texture references"),
        ("__global__ void k(int* x) { *x = __shfl_down(*x, 1); }", "__shfl_down_sync(mask"),
        ("int f(cudaDeviceProp p) { return p.clockRate; }", "cudaDevAttrClockRate"),
        ("void f(THCudaTensor* t);", "THC's tensors"),
        ("#include <cstddef>\nusing namespace std; typedef char byte; byte b;", "write :: before"),
    ],
    ids=["texture", "shuffle", "property", "tensor", "byte"],
)
def test_what_no_repair_can_mend_gets_its_edit(source, advice, project):
    assert advice in project.cuda(source).build(ok=False, **ON)


def test_a_header_that_an_sdist_lacks(project):
    assert (
        "sdist"
        not in project.cpp('#include "own.h"')
        .build(ok=False)
        .partition("error: comp")[2]
        .partition("log:")[0]
    )
    project.write("PKG-INFO", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    assert "left own.h out of it" in project.build(ok=False)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("a.cpp:1:1: error: unknown type name 'uint32_t'", "include-cstdint"),
        ("a.cpp:1:1: error: no member named 'sort' in namespace 'std'", "include-algorithm"),
        (
            "a.cpp:1:1: error: \u2018at::cuda\u2019 has not been declared\n  1 | at::cuda::CUDAGuard g(0);",
            "include-c10/cuda/CUDAGuard.h",
        ),
        ("a.cpp:1:10: fatal error: 'THC/THC.h' file not found", "thc-headers"),
        ('a.cu(1): error: identifier "sort" is undefined', None),
        ("a.cpp:1:1: warning: 'uint32_t' was not declared", None),
    ],
)
def test_other_compilers_words(error, expected):
    for_first = repairs_for(error, at_link=False)[0]
    assert [repair.name for repair in for_first] == [expected] * bool(expected)


@slow
def test_every_header_that_a_repair_adds_exists(project):
    headers = dict.fromkeys(
        h for name, r in REPAIRS.items() if name.startswith("include-") for h in r.includes
    )
    tests = (f"#if !__has_include(<{h}>)\n#error {h}\n#endif\n" for h in headers)
    assert len(headers) > 50
    project.cuda("".join(tests)).build()
