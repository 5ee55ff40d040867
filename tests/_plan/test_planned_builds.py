"""Real builds of the flags, names and paths that break other builders."""

import ctypes

import pytest
from projects import Project, architectures_in, call, function, kernel, run

from cuda_build_ext import _pipeline
from cuda_build_ext._build.context import current_context
from cuda_build_ext._request import BuildRequest, ExtensionSpec

pytestmark = pytest.mark.integration


def test_an_old_standard_is_raised_for_both_compilers(project):
    flags = {"cxx": ["-std=gnu++17"], "nvcc": ["--std", "c++17", "-Xcompiler", "-std=c++17,-O1"]}
    project.write("a.cu", kernel("__cplusplus"))
    project.write("b.cpp", function("__cplusplus", "other"))
    project.setup(f"CUDAExtension('ext', ['a.cu', 'b.cpp'], extra_compile_args={flags})").build()
    assert (project.value(), call(project.library(), "other")) == (202002, 202002)


def test_a_project_can_undo_torchs_defines(project):
    check = (
        "#if defined __CUDA_NO_HALF_OPERATORS__ || !defined __CUDA_NO_HALF2_OPERATORS__\n"
        "#error\n"
        "#endif\n"
    )
    flags = {"nvcc": ["-U__CUDA_NO_HALF_OPERATORS__"]}
    project.cuda(check + kernel(), extra_compile_args=flags).build()
    assert project.value() == 1


def test_sources_with_one_stem(project):
    sources = {"x.cu": 1, "x.cpp": 20, "a/x.cu": 300, "b/x.cu": 4000}
    for name, number in sources.items():
        hidden = "namespace { __global__ void k() {} }\n" if name.endswith(".cu") else ""
        project.write(name, hidden + function(number, f"f{number}"))
    declared = "".join(f'extern "C" int f{number}();\n' for number in sources.values())
    project.write("main.cpp", declared + function("f1() + f20() + f300() + f4000()"))
    project.setup(f"CUDAExtension('ext', {[*sources, 'main.cpp']})").build()
    assert project.value() == 4321


def test_one_source_in_two_extensions(project):
    project.write("a.cu", kernel(host="N"))
    project.setup(*(f"CUDAExtension('e{n}', ['a.cu'], define_macros=[('N', {n})])" for n in (1, 2)))
    project.build("-j2")
    assert (project.value("e1"), project.value("e2")) == (1, 2)


@pytest.mark.parametrize("odd", ["a b:c é", "$HOME `touch hit` $(touch hit) 'q' \"r\", #s\\t"])
def test_odd_paths_stay_text(odd, tmp_path, either_way):
    project = Project(tmp_path / odd, tmp_path / f"cache {odd}")
    outside = tmp_path / f"include {odd}"
    outside.mkdir()
    (outside / "far.h").write_text("#define FAR 2\n")
    project.write(f"{odd}/near.h", "#define NEAR 30\n")
    headers = '#include "near.h"\n#include <far.h>\n'
    project.write(
        f"{odd}/{odd}.cu", headers + 'extern "C" int other();\n' + kernel("NEAR + FAR + other()")
    )
    project.write(f"{odd}/{odd}.cpp", headers + function("100 * FAR", "other"))
    sources = [f"{odd}/{odd}.cu", f"{odd}/{odd}.cpp"]
    project.setup(f"CUDAExtension('ext', {sources!r}, include_dirs=[{str(outside)!r}])")
    project.build(TMPDIR=outside, **either_way)
    assert project.value() == 232
    (outside / "far.h").write_text("#define FAR 3\n")
    project.build(**either_way)
    assert project.value() == 333
    assert not list(tmp_path.rglob("hit"))


def test_defines_stay_text(project, either_way):
    macro = r'''"a b, 'c' $HOME `id` \\ \" é"'''
    project.cuda(
        'extern "C" const char* value() { return MACRO "|" SPACED "|" DOLLAR; }',
        define_macros=[("MACRO", macro)],
        extra_compile_args=['-DSPACED="a b"', '-DDOLLAR="$HOME"'],
    ).build(**either_way)
    text = call(project.library(), returns=ctypes.c_char_p).decode()
    assert text == r"""a b, 'c' $HOME `id` \ " é|a b|$HOME"""


def test_pythons_debug_flag_is_left_out_unless_asked_for(project):
    def has_debug_info():
        return b".debug_info" in project.library().read_bytes()

    project.cpp(function(1)).build()
    assert not has_debug_info()
    project.build("--debug")
    assert has_debug_info()
    project.build(CFLAGS="-g")
    assert has_debug_info()


def test_the_usual_variables_reach_the_tools(project):
    project.cpp(function("A + B"))
    project.build(CFLAGS="-DA=1", CXXFLAGS="-DB=20", LDFLAGS="-Wl,-soname,libnamed.so")
    assert project.value() == 21
    assert b"libnamed.so" in project.library().read_bytes()


@pytest.mark.parametrize("name", ["a.CU", "a.CuH", "a.cu.cc"])
@pytest.mark.slow
def test_each_suffix_of_a_cuda_source(name, project, either_way):
    project.write(name, kernel(host=7))
    output = project.setup(f"CUDAExtension('ext', [{name!r}])").build(**either_way)
    assert (project.value(), architectures_in(project.library())) == (7, {"sm_80"})
    is_fast = either_way["CUDA_BUILD_EXT_FAST"] == "1"
    assert output.of(name).strategy == ("fast" if is_fast else "plain")


def test_cxxflags_reach_the_link(project):
    project.write("a.cpp", "#include <omp.h>\n" + function("omp_get_max_threads()"))
    project.setup("Extension('ext', ['a.cpp'])").build(CXXFLAGS="-fopenmp")
    assert "libgomp" in run(["readelf", "-d", project.library()])


def test_a_library_that_is_named_with_its_directory(project):
    project.write("sub/x.c", "int x() { return 8; }\n")
    run(["gcc", "-fPIC", "-c", "x.c"], cwd=project.root / "sub")
    run(["ar", "rc", "libx.a", "x.o"], cwd=project.root / "sub")
    project.cpp('extern "C" int x();\n' + function("x()"), libraries=["sub/x", "sub/gone"])
    assert "skipping the library sub/gone" in project.build()
    assert project.value() == 8


def build_spec(project, **fields):
    """Build ext.so from a spec, for the fields that no setup.py can set."""
    spec = ExtensionSpec("ext", "ext.so", base_flags=("-fPIC",), **fields)
    _pipeline.build(BuildRequest(str(project.root), (spec,)), current_context({"archs": "8.0"}))


@pytest.mark.parametrize("source", ["a.cpp", "a.cu"])
def test_system_includes_lose_to_the_projects_flags_and_give_no_warning(source, project):
    project.write("own/fmt/core.h", "#define OWN 4\n")
    project.write("late/noisy.h", "inline int noisy() { int unused; return 30; }\n")
    headers = "#include <cstdlib>\n#include <fmt/core.h>\n#include <noisy.h>\n"
    project.write(source, headers + function("OWN + noisy()"))
    build_spec(
        project,
        sources=(source,),
        system_includes=True,
        system_include_dirs=("late", "/usr/include/"),
        cxx_flags=("-Iown", "-Wall", "-Werror"),
        nvcc_flags=("-Iown", "-Werror=all-warnings"),
    )
    assert project.value() == 34


def test_c_sources_link_with_the_cxx_driver_if_the_language_says_so(project):
    project.write("a.c", "void* _Znwm(unsigned long);\nint value() { return _Znwm(1) != 0; }\n")
    build_spec(project, sources=("a.c",), language="c++", uses_framework=False)
    assert b"libstdc++.so" in project.library().read_bytes()
