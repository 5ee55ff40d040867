"""Repairs for what torch, CUDA and glibc have changed, each beside the release before the change."""

import ctypes
import re
import sys
import zipfile
from pathlib import Path

import pytest
from installers import install_toolkit, kept_directory
from projects import Project, call, function, run, section, toolkit

from cuda_build_ext._build.repairs import driver_typedefs
from cuda_build_ext._build.repairs.matching import repairs_for

ON = {"CUDA_BUILD_EXT_REPAIR": "1"}
integration, slow = pytest.mark.integration, pytest.mark.slow


def repaired(output):
    (binary,) = output.binaries
    return set(binary.repairs)


def report(project):
    return call(project.library(), "report", ctypes.c_char_p).decode().splitlines()


@pytest.fixture(scope="session")
def torch_2_1(tmp_path_factory):
    """The headers of torch 2.1. Its wheel for macOS has the same ones, at a tenth of the size."""

    def fetch(directory):
        platform = ["--only-binary=:all:", "--platform=macosx_11_0_arm64", "--python-version=3.11"]
        download = [sys.executable, "-m", "pip", "download", "--no-deps", *platform]
        run([*download, "--dest", directory, "torch==2.1.2"])
        (wheel,) = directory.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            wanted = (name for name in archive.namelist() if re.search(r"/c10/|/linalg\.h", name))
            archive.extractall(directory, wanted)
        wheel.unlink()

    return kept_directory("torch-2.1-headers", tmp_path_factory, fetch) / "torch/include"


@slow
def test_c10_guts_gives_what_torch_2_1_gives(project, torch_2_1, tmp_path):
    old = Project(tmp_path / "old", project.cache).copy_in("aged")
    old.setup(f"CppExtension('ext', ['guts_values.cpp'], include_dirs=[{str(torch_2_1)!r}])")
    assert repaired(old.build(**ON)) == set()
    project.copy_in("aged").setup("CppExtension('ext', ['guts_values.cpp'])")
    assert {"guts-to_string", "guts-conjunction"} <= repaired(project.build(**ON))
    assert report(project) == report(old)
    assert len(report(project)) == 15


@slow
def test_torch_linalg_gives_what_torch_2_1_gives(project, torch_2_1):
    macro = ("OLD_HEADER", f'"{torch_2_1}/torch/csrc/api/include/torch/linalg.h"')
    arguments = {"define_macros": [macro], "extra_compile_args": ["-O0", "-g0"]}
    project.copy_in("aged").setup(f"CppExtension('ext', ['linalg_values.cpp'], **{arguments!r})")
    assert repaired(project.build(**ON)) == {"removed-headers", "torch-linalg"}
    assert report(project) == ["74 compared"]


@pytest.mark.parametrize(
    "error",
    [
        "a.cpp:4:17: error: 'torch::linalg' has not been declared\n"
        "  4 |   return torch::linalg::norm(x, 2, std::nullopt, false, std::nullopt);",
        "a.cpp:1:24: error: 'linalg' is not a namespace-name\n  1 | using namespace torch::linalg;",
        'a.cu(4): error: name followed by "::" must be a class or namespace name\n'
        "    return torch::linalg::inv(x);",
        "a.cpp:4:17: error: no member named 'linalg' in namespace 'torch'",
        "a.cpp:1:10: fatal error: torch/linalg.h: No such file or directory",
    ],
)
def test_torch_linalg_alone_fits_each_compilers_wording(error):
    for_first_error, _ = repairs_for(error, at_link=False)
    assert [repair.name for repair in for_first_error] == ["torch-linalg"]


# The driver's function types.


@integration
def test_a_driver_type_with_no_version_is_the_versioned_one(project):
    source = "#include <cudaTypedefs.h>\n#include <type_traits>\n#define TYPE(name) PFN_##name\n"
    same = "std::is_same_v<TYPE(cuTensorMapEncodeTiled), PFN_cuTensorMapEncodeTiled_v12000>"
    project.write("a.cu", source + function(f"6 + {same}"))
    project.write("b.cpp", source + function(f"6 + {same}", "on_host"))
    output = project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'])").build(**ON)
    assert [source.repairs for source in output.sources] == [["driver-typedefs"]] * 2
    assert (project.value(), call(project.library(), "on_host")) == (7, 7)


def test_a_driver_function_that_cuda_13_changed_gets_no_type():
    typedefs = (
        "typedef CUresult (CUDAAPI *PFN_cuSame_v2000)(int);\n"
        "typedef CUresult (CUDAAPI *PFN_cuChanged_v2000)(int);\n"
        "typedef CUresult (CUDAAPI *PFN_cuChanged_v13000)(long);\n"
    )
    macros = driver_typedefs.macros_for(typedefs)
    assert re.findall("#define (.*)", macros) == ["PFN_cuSame PFN_cuSame_v2000"]


@slow
@pytest.mark.parametrize("flags", [[], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]])
def test_each_driver_type_is_the_one_of_cuda_12(flags, tmp_path, tmp_path_factory):
    (old_header,) = install_toolkit("12.9", tmp_path_factory).glob("targets/*/*/cudaTypedefs.h")
    new_header = Path(toolkit().include_dirs[0], "cudaTypedefs.h")
    macros = driver_typedefs.macros_for(new_header.read_text())
    names = re.findall(r"#define (\w+)", macros)

    def expanded(header, before):
        (tmp_path / "a.c").write_text(f'{before}#include "{header}"\n@ {"@".join(names)}')
        text = run(["gcc", "-E", "-P", f"-I{header.parent}", *flags, tmp_path / "a.c"])
        return dict(zip(names, map(str.strip, text.split("@")[1:]), strict=True))

    old, new = expanded(old_header, ""), expanded(new_header, macros)
    # CUDA 12 lacks a few of the macros, and has one that names no type.
    declared = [name for name in names if f"*{old[name]})" in old_header.read_text()]
    checks = [f"static_assert(std::is_same_v<{old[name]}, {new[name]}>);" for name in declared]
    (tmp_path / "b.cpp").write_text(
        "\n".join(["#include <type_traits>", f'#include "{new_header}"', *checks])
    )
    run(["g++", "-std=c++17", "-fsyntax-only", f"-I{new_header.parent}", tmp_path / "b.cpp"])
    assert len(declared) > 400


# glibc's new math functions.

# Declares them as glibc 2.42 does, where the name is also pasted into that of a macro.
NEW_MATHCALLS = """
#include_next <bits/mathcalls.h>
#if !__MATH_DECLARING_FLOATN && !__GLIBC_PREREQ(2, 42)
#define __DECL_SIMD_rsqrt
#define __DECL_SIMD_rsqrtf
#define __DECL_SIMD_rsqrtl
__MATHCALL_VEC (rsqrt,, (_Mdouble_ __x));
#endif
"""
USES_RSQRT = """
__global__ void kernel(float* x, double* y) { *x = rsqrtf(*x) + rsqrt(x[1]), *y = rsqrt(*y); }
extern "C" int value() { return rsqrt(1 / 9.0) + rsqrtf(1 / 16.0f) + 0.5; }
"""


@integration
def test_a_newer_glibc_is_repaired_even_with_repairs_off(project):
    project.cuda(USES_RSQRT).build()
    with_old_glibc = section(project.library(), ".nv_fatbin")

    project.write("glibc/bits/mathcalls.h", NEW_MATHCALLS)
    variables = {"CPLUS_INCLUDE_PATH": project.root / "glibc"}
    output = project.build(**variables)
    assert repaired(output) == {"glibc-math"}
    assert project.value() == 7
    assert section(project.library(), ".nv_fatbin") == with_old_glibc
    assert project.build(**variables).cached == ["a.cu"]
