"""The directory of links that looks like a full toolkit. No compiler runs."""

import os
from dataclasses import replace
from pathlib import Path

import fakes
import pytest

from cuda_build_ext._environment import Environment
from cuda_build_ext._proxies import link_to_compiler
from cuda_build_ext._toolchain import toolkits, view_paths
from cuda_build_ext._toolchain.locations import find_executables
from cuda_build_ext._toolchain.toolkit_view import ViewContents


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.fixture
def contents(tmp_path):
    """Fetched compiler wheels, and a torch whose libraries lie in other wheels."""
    compiler, beside = tmp_path / "compiler", tmp_path / "beside"
    touch(compiler, "bin/nvcc", "bin/ptxas", "bin/python", "include/cuda.h", "lib/libcudart.so.13")
    touch(beside, "include/cublas.h", "include/cuda.h", "lib/libcublas.so.13", "libcuda.so")
    directories = {"include_dirs": (f"{compiler}/include",), "library_dirs": (f"{compiler}/lib",)}
    toolkit = replace(
        fakes.toolkit("13.0", **directories), root=str(compiler), nvcc=f"{compiler}/bin/nvcc"
    )
    torch = replace(
        fakes.torch(),
        cuda_include_dirs=(f"{beside}/include",),
        cuda_library_dirs=(f"{beside}/lib",),
    )
    made = ViewContents(toolkit, torch)
    made.scripts["bin/nvcc"] = "#!/bin/sh\n"
    made.links[link_to_compiler("bin/nvcc")] = toolkit.nvcc
    return made


@pytest.fixture
def view(contents, tmp_path):
    return contents.write(str(tmp_path / "cache"), lambda: str(tmp_path / "beside"))


def test_a_view_over_wheels_has_what_they_lack(view, tmp_path):
    def real(name):
        return str(Path(view, name).resolve(strict=True).relative_to(tmp_path))

    assert real("lib64/libcudart.so") == real("lib/libcudart.so") == "compiler/lib/libcudart.so.13"
    assert real("lib64/libcublas.so") == "beside/lib/libcublas.so.13"
    assert real("include/cublas.h") == "beside/include/cublas.h"
    assert real("include/cuda.h") == "compiler/include/cuda.h"
    assert real("real-bin/nvcc") == "compiler/bin/nvcc"
    assert Path(view, "lib64/stubs/libcuda.so").is_file()
    assert sorted(os.listdir(f"{view}/bin")) == [".nvcc.real", "nvcc", "ptxas"]


@pytest.mark.parametrize(("own_header", "source"), [("cuda.h", "beside"), ("cublas_v2.h", "own")])
def test_a_toolkit_gets_only_missing_math_libraries_from_torch(own_header, source, tmp_path):
    own, beside = tmp_path / "own", tmp_path / "beside"
    touch(own, "bin/nvcc", f"include/{own_header}", "lib/libcudart.so", "lib/stubs/libcuda.so")
    touch(beside, "include/cublas_v2.h", "lib/libcublas.so.13", "lib/libcudart.so.13")
    directories = {"include_dirs": (f"{own}/include",), "library_dirs": (f"{own}/lib",)}
    toolkit = replace(fakes.toolkit("13.0", **directories), root=str(own), nvcc=f"{own}/bin/nvcc")
    torch = replace(
        fakes.torch(),
        cuda_include_dirs=(f"{beside}/include",),
        cuda_library_dirs=(f"{beside}/lib",),
    )
    view = Path(ViewContents(toolkit, torch).write(str(tmp_path / "cache"), pytest.fail))
    assert (view / "include/cublas_v2.h").resolve() == tmp_path / source / "include/cublas_v2.h"
    assert (view / "lib64/libcublas.so").exists() == (source == "beside")
    assert (view / "lib64/libcudart.so").resolve() == own / "lib/libcudart.so"
    assert not (view / "real-bin").exists()


def test_a_view_is_made_once_and_another_gets_another_name(view, contents, tmp_path):
    assert contents.write(str(tmp_path / "cache"), pytest.fail) == view
    contents.links["lib64/libnew.so"] = "libnew.so.1"
    assert contents.name != os.path.basename(view)


def test_include_directories_become_the_real_ones(view, tmp_path):
    own, beside = f"{tmp_path}/compiler/include", f"{tmp_path}/beside/include"
    flags = [
        f"-I{view}/include",
        "-isystem",
        f"{view}/targets/x86_64-linux/include/",
        f"-DX={view}/include",
        "-I/x",
    ]
    assert view_paths.with_real_include_dirs(flags) == (
        *(f"-I{own}", "-isystem", beside),
        *("-isystem", own, "-isystem", beside),
        *flags[3:],
    )


@pytest.mark.parametrize(
    "spelling",
    [
        "-Wl,-rpath,{}",
        "-Wl,--enable-new-dtags,-R{}",
        "-Wl,-rpath=/a:{}:/b",
        "-Wl,-rpath -Wl,{}",
        "-Xlinker -rpath -Xlinker {}",
        "-Xlinker=-rpath={}",
    ],
)
def test_the_loader_is_sent_to_the_real_libraries(spelling, view, tmp_path):
    real = [f"{tmp_path}/compiler/lib", f"{tmp_path}/beside/lib"]
    search = f"-L{view}/lib64"
    flags = [search, *spelling.format(f"{view}/lib64").split(), search]
    assert view_paths.real_run_paths(flags) == real
    expected = (search, *spelling.format(":".join(real)).split(), search)
    assert view_paths.with_real_run_paths(flags) == expected


def test_our_own_builds_see_through_a_view(view, tmp_path):
    nvcc = f"{tmp_path}/compiler/bin/nvcc"
    environment = Environment({"PATH": f"{view}/bin:/nowhere", "CUDA_HOME": view})
    assert find_executables("nvcc", environment) == [nvcc]
    assert toolkits.chosen_by_user(environment, fakes.Transcript()) is None
    assert environment.for_compilers()["PATH"] == "/nowhere"
    assert view_paths.without_view(view) == f"{tmp_path}/compiler"
    assert view_paths.without_view(f"{view}/bin/nvcc") == nvcc
