"""Real builds of sources that were written for an older torch, CUDA or C++.

A source in the package `aged` has a `value()` of 7 if its repair has kept its meaning.
"""

import ctypes
import json
import re
import shutil
import sys

import pytest
from installers import Demo, kept_directory, read, source_copy
from projects import Project, call, clean_environment, cuobjdump, function, run

from cuda_build_ext._build.repairs.table import REPAIRS

pytestmark = pytest.mark.integration

ON = {"CUDA_BUILD_EXT_REPAIR": "1"}
slow = pytest.mark.slow


def outdated(project, *sources, **arguments):
    project.copy_in("aged")
    return project.setup(f"CUDAExtension('ext', {list(sources)}, **{arguments!r})")


def repaired(output):
    """Return the names of the repairs that a build's one extension needed."""
    (binary,) = output.binaries
    return set(binary.repairs)


def value_of_jit_load(project, call_text, **variables):
    """Evaluate a call of `load` or `load_inline` in a new process, and return its `value()`."""
    code = f"import ctypes, cuda_build_ext\nprint(ctypes.CDLL(cuda_build_ext.{call_text}).value())"
    environment = project.environment(**variables, **ON)
    return int(run([sys.executable, "-c", code], cwd=project.root, env=environment).split()[-1])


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
        pytest.param("blas.cpp", "thc-headers th-blas", marks=slow),
        pytest.param("own_nvtx.cu", "nvtx-of-cccl", marks=slow),
    ],
)
def test_a_repair_keeps_the_meaning_and_is_remembered(sources, expected, project):
    libraries = ["nvToolsExt"] if sources == "nvtx.cpp" else []
    outdated(project, *sources.split(), libraries=libraries)
    before = {path: path.read_bytes() for path in project.root.iterdir()}
    output = project.build(**ON)
    assert repaired(output) == set(expected.split()), output
    assert "undefined" not in output
    for name in expected.split():
        assert f"{REPAIRS[name].cause}; the lasting fix: {REPAIRS[name].edit}" in output
    assert project.value() == 7
    assert {path: path.read_bytes() for path in before} == before

    again = project.build(**ON)
    assert repaired(again) == repaired(output)
    assert (again.compiled, again.linked) == ([], [])


def cccl_headers(wheel, tmp_path_factory):
    def install(directory):
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", directory, wheel])

    directory = kept_directory(wheel.replace("==", "-"), tmp_path_factory, install)
    (version,) = directory.rglob("cub/version.cuh")
    return version.parent.parent


@pytest.fixture(scope="session")
def cub_2(tmp_path_factory):
    """The headers of CUB and Thrust 2.7, from before their old names were deprecated."""
    return cccl_headers("nvidia-cuda-cccl-cu12==12.8.90", tmp_path_factory)


@pytest.fixture(params=["installed", pytest.param("13.3.5.0.6", marks=slow)])
def cccl_3_directories(request, tmp_path_factory):
    if request.param == "installed":
        return []
    return [str(cccl_headers(f"nvidia-cuda-cccl=={request.param}", tmp_path_factory))]


def instructions(library):
    """Return the PTX of a library's kernels, without the headers and the variables before them."""
    ptx = cuobjdump("-ptx", library)
    return [body.splitlines() for body in re.findall(r"(?ms)^\.visible \.entry .*?^}", ptx)]


@pytest.mark.parametrize(
    ("source", "expected", "kernels"),
    [
        ("cub_values.cu", "cub-operators cub-intrinsics cub-utilities", 1),
        ("iterator_values.cu", "cub-iterators thrust-functional", 0),
    ],
)
@pytest.mark.slow
def test_a_repair_gives_what_cccl_2_gives(
    source, expected, kernels, project, cub_2, cccl_3_directories, tmp_path
):
    variables = {**ON, "TORCH_CUDA_ARCH_LIST": "8.0+PTX"}
    old = outdated(Project(tmp_path / "old", project.cache), source, include_dirs=[str(cub_2)])
    assert repaired(old.build(**variables)) == set()
    outdated(project, source, include_dirs=cccl_3_directories)
    assert repaired(project.build(**variables)) == set(expected.split())

    def host_results(built):
        return call(built.library(), "report", ctypes.c_char_p).splitlines()

    def device_code(built):
        return [kernel for kernel in instructions(built.library()) if "on_device" in kernel[0]]

    assert host_results(project) == host_results(old)
    assert len(host_results(project)) > 100
    assert device_code(project) == device_code(old)
    assert len(device_code(project)) == kernels


@slow
def test_cubs_iterators_suit_todays_algorithms(project):
    outdated(project, "algorithms.cu").build(**ON)
    kernels = re.findall(r"Function (\w+)", cuobjdump("-res-usage", project.library()))
    # Only thrust::reduce adds in double.
    assert any(re.search("4plusI[dv]E", k) and "TransformInputIterator" in k for k in kernels)


def test_only_the_call_for_double_goes_to_the_projects_atomic_add(project, tmp_path):
    variables = {**ON, "TORCH_CUDA_ARCH_LIST": "8.0+PTX"}
    by_hand = Project(tmp_path / "by-hand", project.cache)
    outdated(by_hand, "atomic_overloads.cu", define_macros=[("RENAMED", None)])
    assert repaired(by_hand.build(**variables)) == set()
    assert repaired(outdated(project, "atomic_overloads.cu").build(**variables)) == {"atomic-add"}
    ours = instructions(project.library())
    assert ours == instructions(by_hand.library())
    assert len(ours) == 2


COUNTS_ASSERTS = 'static int count;\nextern "C" int value() { assert(++count); return count; }\n'


# The top of a source, and how many times `assert` then evaluates its argument.
ASSERTS_AFTER = {
    "#define NDEBUG\n#include <new>": 0,
    "/* a\n licence */ # define \\\n NDEBUG // why": 0,
    "#ifndef NDEBUG\n#define NDEBUG\n#endif\n#include <new>": 0,
    "#if 0\n#define NDEBUG\n#endif\n#include <new>": 1,
    "#define NDEBUG\n#undef NDEBUG\n#include <new>": 1,
    "// #define NDEBUG\n#include <new>": 1,
    "#include <climits>\n#if CHAR_BIT == 8\n#define NDEBUG\n#include <new>\n#endif": 0,
    '#include "config.h"\n#include <new>': 0,
    "#include <on_the_path.h>\n#include <new>": 0,
    "#include <on_the_system_path.h>\n#include <new>": 0,
    '#if 0\n#include "config.h"\n#else\n#include "config.h"\n#endif\n#include <new>': 0,
    '#if 0\n#include "config.h"\n#endif\n#include "config.h"\n#include <new>': 0,
    '#include "config.h"\n#undef NDEBUG\n#include <on_the_path.h>\n#include <new>': 1,
    'extern "C" {\n#include <cfloat>\n}\n#define NDEBUG\n#include <new>': 0,
    "#define NAME <climits>\n#include NAME\n#define NDEBUG\n#include <new>": 0,
    '#define NAME "config.h"\n#include NAME\n#include <new>': 0,
    "#include IN_THE_FLAGS  // a.h\n#include <new>": 0,
    '#if 1\n#define NAME "config.h"\n#else\n#define NAME <new>\n#endif\n#include NAME\n#include <new>': 0,
    '#if 1\n#define NAME "own.h"\n#else\n#define NAME "config.h"\n#endif\n#include NAME\n#include <new>': 1,
    '#undef IN_THE_FLAGS\n#define IN_THE_FLAGS "own.h"\n#include IN_THE_FLAGS\n#include <new>': 1,
    "#include <new>\n#define NDEBUG": 1,
    "#ifdef SEEN\n#error read twice\n#endif\n#define SEEN\n#include <new>": 1,
}


def test_an_added_header_sees_the_macros_before_it(project):
    project.write("config.h", "#ifndef G\n#define G\nusing Own = int;\n#define NDEBUG\n#endif\n")
    project.write("include/on_the_path.h", '#pragma once\n#include "../config.h"\n')
    project.write("system/on_the_system_path.h", '#include "../config.h"\n')
    project.write("own.h", "using Own = int;\n")
    arguments = ["-UNDEBUG", "-isystem", "system", '-DIN_THE_FLAGS="config.h"']
    flags = {"include_dirs": ["include"], "extra_compile_args": arguments}
    tops = {f"case{number}": top for number, top in enumerate(ASSERTS_AFTER)}
    for name, top in tops.items():
        uses_config = "Own own;" if ".h" in top else ""
        project.write(f"{name}.cpp", f"{top}\n{uses_config}{COUNTS_ASSERTS}")
    project.setup(*(f"CppExtension({name!r}, ['{name}.cpp'], **{flags!r})" for name in tops))
    output = project.build(**ON)
    assert [source.repairs for source in output.sources] == [["include-cassert"]] * len(tops)
    assert {top: project.value(name) for name, top in tops.items()} == ASSERTS_AFTER


def test_an_added_header_sees_no_macro_that_comes_after_its_first_use(project):
    source = f"#include <new>\n{COUNTS_ASSERTS}#define NDEBUG\n#include <climits>\n"
    project.cpp(source, extra_compile_args=["-UNDEBUG"]).build(**ON)
    assert project.value() == 1


def test_an_added_header_is_not_broken_by_the_sources_later_macros(project):
    source = "#include <new>\n#define size 3\n#include <climits>\n"
    project.cpp(source + function("std::vector<int>(size, 7)[2]")).build(**ON)
    assert project.value() == 7


def test_a_header_is_added_from_the_projects_own_copy_of_a_library(project, cub_2):
    source = "#include <thrust/detail/config.h>\n#include <new>\n"
    source += function("thrust::make_pair(3, 7).second")
    output = project.cuda(source, include_dirs=[str(cub_2)]).build(**ON)
    assert repaired(output) == {"include-thrust/pair.h"}
    assert project.value() == 7


@slow
def test_one_of_torchs_headers_is_added_after_the_sources_macros(project):
    source = "#define STRIP_ERROR_MESSAGES\n#include <cstring>\n"
    source += """extern "C" int value() {
      if (false) C10_CUDA_CHECK(cudaSuccess);
      try { TORCH_CHECK(false, "secret"); }
      catch (const std::exception& error) { return std::strstr(error.what(), "secret") ? 0 : 7; }
    }"""
    output = project.cuda(source).build(**ON)
    assert "include-c10/cuda/CUDAException.h" in repaired(output)
    assert project.value() == 7


def test_a_projects_own_cub_macro_wins(project):
    source = "#include <cub/version.cuh>\n" + function("CUB_MIN(1, 2) + CUB_MAX(1, 2)")
    project.cuda(source, extra_compile_args=["-DCUB_MIN(...)=5"]).build(**ON)
    assert project.value() == 7


def test_an_inline_source_configures_an_added_header(project):
    source = f"#define NDEBUG\n#include <new>\n{COUNTS_ASSERTS}"
    load = f"load_inline('jit', {source!r}, is_python_module=False, no_implicit_headers=True)"
    assert value_of_jit_load(project, load) == 0


@pytest.mark.parametrize("cache", ["1", "0"])
@pytest.mark.slow
def test_a_cuda_source_configures_an_added_header_and_an_edit_counts(cache, project, tmp_path):
    # The cache's name is one that nvcc would mangle.
    variables = {**ON, "CUDA_BUILD_EXT_CACHE": cache, "CUDA_BUILD_EXT_CACHE_DIR": tmp_path / "a,b"}
    uses_thrust = "thrust::pair<int, int> pair;\n" + function("THRUST_DEVICE_SYSTEM")
    project.cuda(f'#include "config.h"\n#include <new>\n{uses_thrust}')
    for system, number in (("CPP", 4), ("CUDA", 1)):
        config = (
            "#ifndef THRUST_DEVICE_SYSTEM\n"
            f"#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_{system}\n"
            "#endif\n"
            "#include <thrust/version.h>\n"
        )
        project.write("config.h", config)
        assert repaired(project.build(**variables)) == {"include-thrust/pair.h"}
        assert project.value() == number
    if cache == "1":
        assert project.build(**variables).cached == ["a.cu"]


@pytest.mark.parametrize("is_upgraded_in_place", [True, False])
@pytest.mark.slow
def test_what_another_release_cached_with_a_wrong_repair_is_not_used(
    is_upgraded_in_place, project, tmp_path
):
    """If that release is still installed elsewhere, the headers that it read haven't changed."""
    release = source_copy(tmp_path / "release")
    header = release / "cuda_build_ext/_build/repairs/include/forced/repairs/thc_ceil_div.h"
    right = header.read_text()
    project.cpp(function("THCCeilDiv(7, 2)"))

    def values(**variables):
        project.build(**variables, **ON)
        load = "load('jit', ['a.cpp'], is_python_module=False)"
        return project.value(), value_of_jit_load(project, load, **variables)

    header.write_text(right.replace(" + divisor - 1", ""))
    assert values(PYTHONPATH=release) == (3, 3)
    if is_upgraded_in_place:
        header.write_text(right)
        assert values(PYTHONPATH=release) == (4, 4)
    else:
        assert values() == (4, 4)


@pytest.mark.gpu
def test_thc_on_the_gpu(project):
    outdated(project, "thc.cu").build(
        TORCH_CUDA_ARCH_LIST="native", CUDA_VISIBLE_DEVICES=None, **ON
    )
    code = f"import ctypes, torch; print(ctypes.CDLL({str(project.library())!r}).on_gpu())"
    output = run([sys.executable, "-c", code], env=clean_environment(CUDA_VISIBLE_DEVICES=None))
    assert output.split()[-1] == "30"


def test_with_repairs_off_the_error_gives_the_edit_and_the_setting(project):
    outdated(project, "includes.cpp").build(**ON)
    for variables, fix in (
        ({}, "or set repair = true"),
        ({**ON, "CUDA_BUILD_EXT_STRICT": "1"}, "or turn strict off"),
    ):
        output = project.build(ok=False, **variables)
        assert f"fix:  add #include <cstdint>; {fix}" in output


def test_a_fixed_header_is_not_repaired_any_longer(project):
    project.write("a.h", "using Count = uint8_t;")
    project.cpp('#include "a.h"\n' + function("sizeof(Count)"))
    assert repaired(project.build(**ON)) == {"include-cstdint"}
    assert project.value() == 1
    project.write("a.h", "struct uint8_t { char own[3]; }; using Count = uint8_t;")
    assert repaired(project.build(**ON)) == set()
    assert project.value() == 3


def test_an_error_that_outlasts_the_repairs_is_shown_with_them(project):
    output = project.cpp("uint8_t count;\nint broken = ;").build(ok=False, **ON)
    assert "a.cpp:2:" in output
    assert "with these repairs: include-cstdint" in output


def test_a_missing_function_that_is_no_template_is_not_taken_for_a_kernel(project):
    source = '__attribute__((visibility("hidden"))) int missing();\n' + function("missing()")
    output = project.cuda(source).build(ok=False)
    assert "missing()" in output
    assert "template kernel" not in output


def test_the_headers_work_from_a_directory_that_nvcc_would_mangle(project, tmp_path):
    odd = source_copy(tmp_path / "a,b $c")
    output = outdated(project, "lerp.cu").build(PYTHONPATH=odd, **ON)
    assert repaired(output) == {"lerp"}
    (odd / "cuda_build_ext/_build/repairs/include/forced/repairs/lerp.h").write_text(
        "#error this copy"
    )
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
def test_what_no_repair_can_fix_gets_its_edit(source, advice, project):
    assert advice in project.cuda(source).build(ok=False, **ON)


@slow
def test_an_old_copy_of_cub_gets_an_edit_that_works(project):
    project.write(
        "cub/cub.cuh", "namespace cub { cudaError_t Debug(cudaError_t, const char*, int); }"
    )
    source = (
        '#include <cub/util_debug.cuh>\n#include "cub/cub.cuh"\n'
        'void f() { cub::Debug(cudaSuccess, "a.cu", 1); }'
    )
    output = project.cuda(source).build(ok=False, **ON)
    new, old = re.search(r"write (.*) in place of (.*), and delete that copy", output).groups()
    shutil.rmtree(project.root / "cub")
    assert project.cuda(source.replace(old, new)).build(**ON).compiled


@slow
def test_every_header_that_a_repair_adds_exists(project):
    headers = [
        repair.includes[0] for name, repair in REPAIRS.items() if name.startswith("include-")
    ]
    tests = (f"#if !__has_include(<{name}>)\n#error {name}\n#endif\n" for name in headers)
    assert len(headers) > 50
    project.cuda("".join(tests)).build()
