"""The fast path against plain nvcc."""

import re
import sys
from dataclasses import replace

import fakes
import pytest
from projects import PACKAGES, Project, call, cuobjdump, function, kernel, run, section

from cuda_build_ext import BuildError
from cuda_build_ext import _pipeline as pipeline
from cuda_build_ext._context import current_context
from cuda_build_ext._fastpath import eligibility
from cuda_build_ext._model.spec import BuildRequest, ExtensionSpec

KERNELS = PACKAGES / "kernels/kernels.cu"
VERIFIED = "both ways give the same machine code"


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=pytest.mark.slow),
        ["-O3", "--use_fast_math", "-lineinfo", "-g", "-Xptxas=-v"],
    ],
)
def test_the_steps_give_nvccs_code(flags, project):
    project.cuda(KERNELS.read_text(), extra_compile_args=["--extended-lambda", *flags])
    output = project.build(CUDA_BUILD_EXT_VERIFY=1, TORCH_CUDA_ARCH_LIST="8.0;9.0a+PTX")
    assert VERIFIED in output
    assert project.value() == 1


def test_the_host_registers_every_kernel_that_the_device_has(project):
    project.cuda(KERNELS.read_text(), extra_compile_args=["--extended-lambda"])
    assert "(front end)" in project.build()
    entries = re.findall(r"Function (\S+):", cuobjdump("-res-usage", project.library()))
    registered = re.findall(rb"_Z\w*_kernel\w*", section(project.library(), ".rodata"))
    assert len(entries) == 6
    assert set(entries) == {each.decode() for each in registered}


def test_a_kernel_edit_keeps_the_host_half_and_a_new_target_keeps_the_others(project):
    project.cuda(kernel(device=1)).build()
    assert "reused host.s" in project.cuda(kernel(device=2)).build()
    output = project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0")
    assert re.findall(r"reused \S*(\d\d)\.ptx", output) == ["80"]
    reused = project.library().read_bytes()
    project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0", CUDA_BUILD_EXT_CACHE=0)
    assert project.library().read_bytes() == reused


def test_a_host_half_that_knows_its_lines_is_not_kept_when_they_move(project):
    for blank_lines in (0, 3):
        project.cuda(kernel("__builtin_LINE()", "\n" * blank_lines + "1")).build()
        assert project.value() == 2 + blank_lines


@pytest.mark.parametrize("flag", ["-G", "-Xcompiler=-fno-ident"])
def test_an_unchecked_flag_means_plain_nvcc(flag, project):
    output = project.cuda(extra_compile_args=[flag]).build()
    assert "no fast path for a.cu: it has not been checked with" in output
    assert project.value() == 1


class Mini:
    """Builds against a miniature framework, whose headers take no time to compile."""

    def __init__(self, project, header):
        self.project = project
        project.write("framework/mini.h", f"namespace c10 {{ struct Unused {{}}; }}\n{header}\n")

    def build(self, source, name="a.cu", **settings):
        self.project.write(name, f"#include <mini.h>\n{source}")
        headers = str(self.project.root / "framework")
        context = current_context(settings)
        self.transcript = fakes.Transcript()
        framework = replace(context.framework, include_dirs=(headers,), shortenable_headers=headers)
        context = replace(context, reporter=self.transcript, framework=framework)
        binary = ExtensionSpec(
            "ext", "ext.so", (name,), base_flags=("-fPIC",), nvcc_flags=("-arch=sm_80",)
        )
        pipeline.build(BuildRequest(str(self.project.root), (binary,)), context)
        return self.transcript.text


# Shortening leaves Node incomplete, and only this template's instantiation needs its body.
NEEDS_A_LATER_CLASS = """
namespace at {
struct Node;
template <class T, class N = Node> int measure() { return sizeof(N); }
template <class T> int size_of() { return measure<T>(); }
struct Node { char bytes[7]; };
}
"""


@pytest.mark.parametrize("name", ["a.cu", "a.cpp"])
def test_a_failed_shortening_falls_back_and_is_remembered(name, project):
    mini = Mini(project, NEEDS_A_LATER_CLASS)
    assert "compiling it the plain way" in mini.build(function("at::size_of<int>()"), name)
    assert call(project.root / "ext.so") == 7
    output = mini.build(function("at::size_of<int>() + 1"), name)
    assert "it failed for this file before" in output
    assert call(project.root / "ext.so") == 8


def test_a_body_that_is_left_out_in_error_is_caught_before_import(project):
    header = """
    namespace at {
    struct Node;
    struct T { static int f(const Node* = nullptr); static int g() { return f(); } };
    struct Node {};
    inline int T::f(const Node*) { return 9; }
    }"""
    output = Mini(project, header).build(function("at::T::g()"), "a.cpp")
    assert "torch's libraries don't define _ZN2at1T1f" in output
    assert call(project.root / "ext.so") == 9


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.cu", "\n__global__ void k() { int i = indx; }"),
        ("a.cu", "\n__global__ void k() { int i = 0 }"),
        ("a.cu", "\nvoid f() { at::tpyo(); }"),
        ("a.cpp", "\nvoid f() { at::size_of<int>(1, oops); }"),
        ("a.cpp", '\n#include "gone.h"'),
    ],
)
def test_a_typo_costs_no_second_compile(name, source, project):
    mini = Mini(project, "namespace at { template <class T> int size_of(); }")
    with pytest.raises(BuildError, match=rf"{name}[(:]3\b"):
        mini.build(source, name)
    assert "the plain way" not in mini.transcript.text


def test_verify_fails_when_the_programs_differ(project):
    # A conversion to any class at all is the gap that docs/fast-path.md names.
    header = """
    namespace at {
    struct Any { template <class T> operator T() const { return T{}; } };
    struct Secret {};
    inline int f(...) { return 0; }
    inline int f(Secret) { return 1; }
    inline int g() { return f(Any()); }
    }"""
    with pytest.raises(BuildError, match=r"the host code of .*_ZN2at1gEv"):
        Mini(project, header).build(function("at::g()"), "a.cpp", verify=True)


def test_a_device_pass_keeps_each_body_that_it_needs(project):
    project.write(
        "framework/launch.cuh",
        "namespace at {\ntemplate <class T> __global__ void k() {}\ninline void launch() { k<int><<<1, 1>>>(); }\n}",
    )
    header = """
    #include "launch.cuh"
    namespace at {
    __host__ __device__ int inherits();
    inline int inherits() { return 2; }
    constexpr int folded() { return 3; }
    inline auto deduced() { return 4; }
    template <class F> struct Runs { static void run() { F::go(); } };
    struct Host { Host() : n(5) { ++n; } int get() const noexcept { return n; } int n; };
    }"""
    source = """
    template <class T> __global__ void mine(int* out) { *out = at::inherits() + at::folded(); }
    template <class T> struct Go { static void go() { mine<T><<<1, 1>>>(nullptr); } };
    void launches() { at::launch(); at::Runs<Go<int>>::run(); }
    """ + function("at::Host().get() + at::deduced()")
    output = Mini(project, header).build(source, verify=True)
    assert VERIFIED in output
    assert "the plain way" not in output
    assert call(project.root / "ext.so") == 10


def test_an_unchecked_release_means_plain_nvcc(project, monkeypatch):
    monkeypatch.setattr(eligibility, "CHECKED_RELEASES", frozenset())
    assert "has not been checked with nvcc" in Mini(project, "").build(kernel())


def build_tripwires(tmp_path, cache, **variables):
    project = Project(tmp_path / "project", cache).copy_in("tripwires")
    output = project.build(**variables)
    assert run([sys.executable, "behaviour.py"], cwd=project.root).endswith("as expected\n")
    return output


def test_python_sees_the_same_conversions_exceptions_and_warnings(tmp_path, shared_cache):
    output = build_tripwires(tmp_path, shared_cache)
    assert not re.search("the plain way|not shortened|no fast path", output)


@pytest.mark.slow
def test_the_tripwires_compile_to_the_same_code_both_ways(tmp_path):
    assert (
        build_tripwires(tmp_path, tmp_path / "cache", CUDA_BUILD_EXT_VERIFY=1).count(VERIFIED) == 2
    )
