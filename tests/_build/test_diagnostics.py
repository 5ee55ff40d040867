"""Reading what compilers print: the first error, its known cause, and the repairs that fit it."""

import pytest

from cuda_build_ext._binary.hints import diagnose
from cuda_build_ext._build.diagnostics import MissingHeader, distinct, first_error, missing_header
from cuda_build_ext._build.repairs.matching import repairs_for


def test_warnings_and_quoted_source_are_not_taken_for_the_error():
    output = (
        'a.cu(1): warning #177-D: variable "error: x" was declared\n'
        '  puts("error: no");\n'
        "\n"
        "In file included from a.cpp:7:\n"
        "b.h:2:3: error: real\n"
        "    2 | code\n"
        "      | ^\n"
        "b.h:9:1: error: later\n"
    )
    assert first_error(output) == [
        "b.h:2:3: error: real",
        "    2 | code",
        "      | ^",
        "In file included from a.cpp:7:",
    ]


def test_a_linkers_reason_is_shown_in_place_of_the_compilers_last_line():
    output = "ld: warning: odd\nld:v.map:1: syntax error\ncollect2: error: ld returned 1\n"
    assert first_error(output) == ["ld:v.map:1: syntax error"]


def test_a_missing_header_is_named_with_its_includer():
    output = 'a.cpp:1:10: fatal error: own.h: No such file or directory\n    1 | #include "own.h"\n'
    assert missing_header(output) == MissingHeader("own.h", "a.cpp", is_quoted=True)
    assert missing_header("a.cpp:1:1: error: something else\n") is None


def test_a_warning_that_each_pass_prints_is_shown_once():
    seen = set()
    assert distinct(["first\n\nsecond\n", "first\n"], seen) == "first\n\nsecond\n"
    assert distinct(["second\n\nthird\n"], seen) == "third\n"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("x.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "another torch or C++ ABI"),
        ("undefined symbol: _ZN2at4_ops5zeros4callENSt7__cxx1112basic_string", "another torch"),
        ("libc10.so: cannot open shared object file: No such file or directory", "before torch"),
        ("libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by x.so)", "conda's"),
        ("CUDA error: no kernel image is available for execution on the device", "cover this GPU"),
        ("the provided PTX was compiled with an unsupported toolchain.", "newer than the driver"),
        ("a.cpp:1:10: fatal error: 'Eigen/Core' file not found", "headers of Eigen"),
        ('a.cu(2): error: identifier "PFN_cuCtxCreate" is undefined', "only with a version"),
        (
            "a.cpp:9:8: error: no match for 'operator[]'\n"
            "  9 | state_[c10::guts::to_string(p.unsafeGetTensorImpl())];",
            "by its address",
        ),
    ],
)
def test_a_known_message_gets_its_cause(message, cause):
    assert cause in diagnose(message).cause


@pytest.mark.parametrize(
    "message", ["undefined symbol: my_own_function", 'a.cu(3): error: identifier "x" is undefined']
)
def test_no_cause_is_guessed_for_a_projects_own_mistake(message):
    assert diagnose(message) is None


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("a.cpp:1:1: error: unknown type name 'uint32_t'", ["include-cstdint"]),
        ("a.cpp:1:1: error: no member named 'sort' in namespace 'std'", ["include-algorithm"]),
        (
            "a.cpp:1:1: error: \u2018at::cuda\u2019 has not been declared\n"
            "  1 | at::cuda::CUDAGuard g(0);",
            ["include-c10/cuda/CUDAGuard.h"],
        ),
        ("a.cpp:1:10: fatal error: 'THC/THC.h' file not found", ["thc-headers"]),
        ('a.cu(1): error: identifier "sort" is undefined', []),
        ("a.cpp:1:1: warning: 'uint32_t' was not declared", []),
    ],
)
def test_repairs_fit_each_compilers_wording(error, expected):
    for_first_error, _ = repairs_for(error, at_link=False)
    assert [repair.name for repair in for_first_error] == expected
