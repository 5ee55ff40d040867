"""Real builds by the fast path give plain nvcc's program, and reuse what they can."""

import re
import sys

import pytest
from mini_torch import Mini
from outcomes import not_tree_shaken, sources_with
from projects import PACKAGES, Project, call, cuobjdump, function, kernel, load_copy, run, section

pytestmark = pytest.mark.integration

KERNELS = PACKAGES / "kernels/kernels.cu"


@pytest.mark.quick
def test_a_source_builds_although_what_it_does_not_use_could_not_compile(project):
    header = "namespace at { inline int used() { return 7; } inline int unused() { return oops; } }"
    output = Mini(project, header).build(function("at::used()"), "a.cpp")
    assert output.by("fast") == ["a.cpp"]
    assert call(project.root / "ext.so") == 7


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
    assert sources_with("verified", output) == ["a.cu"]
    assert project.value() == 1


def test_the_host_registers_every_kernel_that_the_device_has(project):
    project.cuda(KERNELS.read_text(), extra_compile_args=["--extended-lambda"])
    assert project.build().by("fast") == ["a.cu"]
    entries = re.findall(r"Function (\S+):", cuobjdump("-res-usage", project.library()))
    registered = re.findall(rb"_Z\w*_kernel\w*", section(project.library(), ".rodata"))
    assert len(entries) == 6
    assert set(entries) == {each.decode() for each in registered}


def test_a_kernel_edit_reuses_the_host_half_and_a_new_architecture_reuses_the_others(project):
    project.cuda(kernel(device=1)).build()
    assert "reused host.s" in project.cuda(kernel(device=2)).build().events
    output = project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0")
    assert re.findall(r"reused \S*(\d\d)\.ptx", "\n".join(output.events)) == ["80"]
    reused = project.library().read_bytes()
    project.build(TORCH_CUDA_ARCH_LIST="8.0;9.0", CUDA_BUILD_EXT_CACHE=0)
    assert project.library().read_bytes() == reused


def test_a_host_half_that_knows_its_lines_is_not_reused_when_they_move(project):
    for blank_lines in (0, 3):
        project.cuda(kernel("__builtin_LINE()", "\n" * blank_lines + "1")).build()
        assert project.value() == 2 + blank_lines


@pytest.mark.parametrize(("flag", "verify"), [("-dc", "1"), ("-rdc=true", "0")])
def test_relocatable_device_code_takes_the_fast_path(flag, verify, project):
    private = "static __device__ int own = 1; static __global__ void hidden() { ++own; }\n"
    project.write("a.cu", private + "__device__ int twice(int);" + kernel(device="twice(own)"))
    project.write("b.cu", private + "__device__ int twice(int x) { return 2 * x + own; }")
    flags = {"nvcc": [flag]}
    project.setup(f"CUDAExtension('ext', ['a.cu', 'b.cu'], dlink=True, extra_compile_args={flags})")
    output = project.build(CUDA_BUILD_EXT_VERIFY=verify)
    assert output.by("fast") == ["a.cu", "b.cu"]
    assert "Function _Z5twicei" in cuobjdump("-res-usage", project.library())
    assert project.value() == 1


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
    assert sources_with("verified", output) == ["a.cu"]
    assert call(project.root / "ext.so") == 10


def build_tripwires(tmp_path, cache, **variables):
    """Build an extension that relies on much of torch that it never names, and check its behaviour."""
    project = Project(tmp_path / "project", cache).copy_in("tripwires")
    output = project.build(**variables)
    assert run([sys.executable, "behaviour.py"], cwd=project.root).endswith("as expected\n")
    return output


@pytest.mark.slow
def test_python_sees_the_same_conversions_exceptions_and_warnings(tmp_path, shared_cache):
    output = build_tripwires(tmp_path, shared_cache)
    assert output.by("fast") == ["binding.cpp", "launch.cu"]
    assert not_tree_shaken(output) == []


@pytest.mark.slow
def test_the_tripwires_compile_to_the_same_code_both_ways(tmp_path):
    output = build_tripwires(tmp_path, tmp_path / "cache", CUDA_BUILD_EXT_VERIFY=1)
    assert sources_with("verified", output) == ["binding.cpp", "launch.cu"]


@pytest.mark.slow
def test_torchs_own_traps_and_mainstream_apis(project):
    """Each source has a function of its own name, which gives 1 when compiled the plain way."""
    project.copy_in("tree_shaking")
    output = project.build(CUDA_BUILD_EXT_VERIFY=1, CPLUS_INCLUDE_PATH=project.root / "system")
    names = [path.stem for path in project.root.glob("*.cpp")]
    assert sources_with("verified", output) == sorted(f"{name}.cpp" for name in names)
    assert not_tree_shaken(output) == ["type_id.cpp"]
    names.remove("own_symbol_defined")
    library = load_copy(project.library())  # once, as torch aborts if operators are defined twice
    assert {name: getattr(library, name)() for name in names} == dict.fromkeys(names, 1)


# Its PTX is large enough for ptxas to get threads.
HEAVY = """
template <int N> __global__ void k(float* p) {
#pragma unroll
  for (int i = 0; i < 40; ++i) p[i] = sinf(p[i + N]);
}
template <int N> void launch() { k<N><<<1, 1>>>(nullptr); if constexpr (N > 0) launch<N - 1>(); }
template void launch<3>();
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "is_threaded"),
    [({}, True), ({"SOURCE_DATE_EPOCH": 1}, False), ({"CUDA_BUILD_EXT_VERIFY": 1}, True)],
)
def test_ptxas_gets_threads_for_heavy_code_unless_bytes_must_repeat(
    variables, is_threaded, project
):
    output = project.cuda(HEAVY + function(1)).build(NVCC_THREADS=2, **variables)
    assert ("--split-compile=2" in output) is is_threaded
    assert cuobjdump("-res-usage", project.library()).count("Function _Z1k") == 4
