"""cudafe++ reads a source's CUDA declarations alone, and the program stays plain nvcc's."""

import re

import pytest
from mini_torch import Mini
from projects import PACKAGES, call, function, kernel

from cuda_build_ext import BuildError

HEADER = (PACKAGES / "split/mini.h").read_text()
FORMS = (PACKAGES / "split/forms.cu").read_text()
VERIFIED = "both ways give the same machine code"
slow = pytest.mark.slow
WHOLE = "cudafe++ reads the host code too"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(["-O3", "-g", "-lineinfo"], marks=pytest.mark.slow),
        pytest.param(["--default-stream=per-thread", "--extended-lambda"], marks=pytest.mark.slow),
    ],
)
def test_each_form_is_split_and_gives_nvccs_code(flags, project):
    output = Mini(project, HEADER).build(FORMS, nvcc_flags=flags, verify=True)
    assert "cuda-only.ii" in output
    assert not re.findall(rf".*(?:{re.escape(WHOLE)}|the plain way).*", output)
    assert VERIFIED in output
    assert call(project.root / "ext.so") == 45


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "#pragma pack(push, 1)\nstruct P { char c; int i; };\n#pragma pack(pop)\n",
            "it has #pragma pack",
        ),
        pytest.param("__managed__ int m; int f() { return m; }", "managed variable", marks=slow),
        pytest.param(
            "template <class F> __global__ void k(F f) { f(); }"
            "void f(int* p) { k<<<1, 1>>>([=] __device__ () { *p = 1; }); }",
            "extended lambda",
            marks=slow,
        ),
        pytest.param("int f() { return (\n__builtin_LINE()); }", "a line number", marks=slow),
        pytest.param(
            'const char* f() { return R"(\n#pragma unroll\n)"; }', "a raw string", marks=slow
        ),
        pytest.param("void f(void (**k)()) { k[0]<<<1, 1>>>(); }", "not of the form", marks=slow),
    ],
)
def test_what_only_cudafe_can_translate_goes_to_it(source, reason, project):
    mini = Mini(project, HEADER)
    output = mini.build(source + kernel(), nvcc_flags=["--extended-lambda"], verify=True)
    assert reason in output.partition(WHOLE)[2]
    assert VERIFIED in output


@pytest.mark.parametrize(
    "source",
    [
        "__device__ int d() { return 1; }\nint f() { return d(); }",
        "struct S { __device__ int d() { return 1; } };\nint f() { return S().d(); }",
        pytest.param("\nint f(int* p) { return atomicAdd(p, 1); }", marks=slow),
        pytest.param("\nint f(int x) { return __popc(x); }", marks=slow),
        pytest.param(
            "__device__ __forceinline__ int d() { return 1; }\nint f() { return d(); }", marks=slow
        ),
        pytest.param(
            "struct S { __device__ int d(); }; __device__ int S::d() { return 1; }\n"
            "int f() { return S().d(); }",
            marks=slow,
        ),
        pytest.param(
            "template <class T> __device__ T d() { return 1; }\nint f() { return d<int>(); }",
            marks=slow,
        ),
    ],
)
def test_host_code_that_calls_a_device_function_gets_nvccs_error(source, project):
    with pytest.raises(BuildError, match=r"a\.cu\(3\): error: calling a __device__ function"):
        Mini(project, HEADER).build(source, nvcc_flags=["-O2"])


@pytest.mark.parametrize("header", ["stdio.h", pytest.param("pthread.h", marks=slow)])
def test_a_header_of_libc_may_come_before_the_standard_librarys(header, project):
    source = f"#include <{header}>\n#include <iostream>\n{kernel()}"
    output = Mini(project, HEADER).build(source, verify=True)
    assert "cuda-only.ii" in output and WHOLE not in output
    assert VERIFIED in output


def test_a_device_definition_that_a_prototype_gives_the_host_keeps_its_body(project):
    source = (
        "inline __host__ __device__ int f(int); inline __device__ int f(int x) { return x + 1; }"
    )
    Mini(project, HEADER).build(source + function("f(4)"))
    assert call(project.root / "ext.so") == 5


def test_host_code_that_reads_a_device_variable_gets_nvccs_warning(project):
    output = Mini(project, HEADER).build("__device__ int v = 3;" + function("v"))
    assert 'variable "v" cannot be directly read in a host function' in output


EDITED = "__global__ void k(int* p) {{ {} }}\n{}"


def test_a_longer_kernel_keeps_the_host_half(project):
    mini, host = Mini(project, HEADER), function("at::Tensor().size()")
    mini.build(EDITED.format("*p = 1;", host))
    longer = EDITED.format("\nint accessor = at::Width<int>::value;\n\n*p = accessor;", host)
    output = mini.build(longer)
    assert "reused host.s" in output and "cudafe++" not in output
    reused = (project.root / "ext.so").read_bytes()
    mini.build(longer, cache=False)
    assert (project.root / "ext.so").read_bytes() == reused


def test_a_kernels_edit_that_changes_the_stubs_compiles_the_host_half(project):
    mini, variable = Mini(project, HEADER), "template <class T> __device__ T variable;\n"
    mini.build(variable + EDITED.format("*p = 1;", function("3")))
    edited = variable + EDITED.format("*p = variable<int>++;", function("3"))
    assert "reused host.s" not in mini.build(edited)
    built = (project.root / "ext.so").read_bytes()
    mini.build(edited, cache=False)
    assert (project.root / "ext.so").read_bytes() == built


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("namespace at { inline int here(int n = __builtin_LINE()) { return n; } }", "at::here()"),
        pytest.param("", "__LINE__", marks=slow),
    ],
)
def test_a_longer_kernel_moves_the_hosts_line_numbers(header, line, project):
    for added in (0, 2):
        Mini(project, header).build(EDITED.format("\n" * added, function(line)))
        (project.root / "ext.so").rename(project.root / f"{added}.so")
        assert call(project.root / f"{added}.so") == 3 + added


@slow
def test_a_warning_moves_with_its_line(project):
    host = "int f(int a, unsigned b) { return a < b; }"
    for added in (0, 2):
        source = EDITED.format("\n" * added, host)
        output = Mini(project, "").build(source, nvcc_flags=["-Xcompiler=-Wsign-compare"])
        assert f"a.cu:{3 + added}:" in output
