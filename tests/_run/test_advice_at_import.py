"""The advice for an error that ends a Python under `run`. Where it is a command, a test types it."""

import re
import shlex
import sys
import sysconfig

import pytest
from advice import fix_in, type_in
from projects import clean_environment, run

from cuda_build_ext._binary.hints import REINSTALL, REINSTALL_FOR_GPU
from cuda_build_ext._run.reinstall import spelled_out

TOOL = [sys.executable, "-m", "cuda_build_ext"]
integration, slow = pytest.mark.integration, pytest.mark.slow

MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ext"};
PyMODINIT_FUNC PyInit_ext() { return PyModule_Create(&definition); }
"""
# torch has no such function, as if it had been removed since the build.
FOR_ANOTHER_TORCH = MODULE + "namespace c10 { void gone(); }\nvoid (*used)() = c10::gone;\n"
SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
extension = CppExtension("ext", ["a.cpp"], extra_compile_args=["-std=c++14"])
setup(name="demo", version="1", py_modules=[], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""


def python(code, **arguments):
    return run([*TOOL, "run", "--", sys.executable, "-c", code], ok=False, **arguments)


def compile_library(path, source, *flags):
    include = f"-I{sysconfig.get_path('include')}"
    command = ["g++", "-shared", "-fPIC", include, "-xc++", "-", "-xnone", "-o", path, *flags]
    run(command, input=source)
    return path


@slow
@pytest.mark.parametrize("place", ["site", "project"])
def test_a_binary_for_another_torch_is_built_again(place, project, tmp_path):
    # torch's own builder fails on this project, as the header needs a newer standard than it names.
    project.write("a.cpp", "#include <c10/util/Optional.h>\n" + MODULE)
    project.write("setup.py", SETUP)
    directory = tmp_path / place
    variables = project.environment(PYTHONPATH=directory)
    if place == "site":
        run([*TOOL, "install", "--target", directory, project.root], env=variables)
    library = directory / f"ext{sysconfig.get_config_var('EXT_SUFFIX')}"
    compile_library(library, FOR_ANOTHER_TORCH)

    fix = fix_in(python("import ext", env=variables, cwd=tmp_path))
    assert fix_in(run([*TOOL, "inspect", library], ok=False, env=variables)) == fix
    type_in(f"{fix}; python -c 'import torch, ext'", variables, cwd=tmp_path)


def test_the_command_names_the_package_and_where_it_is_installed(tmp_path):
    site = tmp_path / "my site"
    info = site / "demo-1.0+cu12.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: demo\nVersion: 1.0+cu12\n")
    (info / "RECORD").write_text("demo/ext.so,,\n")
    library = str(site / "demo/ext.so")
    target = ["--no-deps", "--upgrade", "--target", str(site)]
    assert shlex.split(spelled_out(REINSTALL, library))[2:] == [*target, "demo==1.0"]

    (info / "direct_url.json").write_text('{"url": "file:///src", "dir_info": {}}')
    command = shlex.split(spelled_out(REINSTALL_FOR_GPU, library))
    assert command[2:] == ["--arch", "native", *target, "demo @ file:///src"]
    assert spelled_out(REINSTALL, str(site / "other/demo/ext.so")) == REINSTALL


@integration
@pytest.mark.parametrize("name", ["compiler", "new compiler"])
def test_the_newer_libstdcxx_of_the_compiler_is_named(name, tmp_path):
    newer = tmp_path / name
    newer.mkdir()
    (tmp_path / "versions").write_text("GLIBCXX_3.4.999 { *; };")
    flags = ["-nostdlib", "-Wl,-soname=libstdc++.so.6", f"-Wl,--version-script={tmp_path}/versions"]
    runtime = compile_library(newer / "libstdc++.so.6", "void added() {}", *flags)
    source = MODULE + "void added(); void (*used)() = added;"
    compile_library(tmp_path / "ext.so", source, "-nostdlib", runtime, f"-Wl,-rpath,{newer}")

    # torch loads the system's library first, as this does.
    code = "import ctypes; ctypes.CDLL('libstdc++.so.6'); import ext"
    fix = fix_in(python(code, cwd=tmp_path))
    assert fix_in(run([*TOOL, "inspect", tmp_path / "ext.so"], ok=False)) == fix
    type_in(f"{fix}; python -c {shlex.quote(code)}", clean_environment(), cwd=tmp_path)

    runtime.unlink()  # as for a wheel that was built elsewhere
    assert fix_in(python(code, cwd=tmp_path)) == REINSTALL


@integration
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("from torch.utils.ffi import create_extension", "torch 1.0 removed torch.utils.ffi"),
        ("from torch._six import inf", "torch 2.0 removed torch._six"),
        ("import numpy.distutils.misc_util", "numpy.distutils is gone"),
        ("import numpy; numpy.distutils", "numpy.distutils is gone"),
    ],
)
def test_a_module_that_is_gone_is_explained(code, cause, tmp_path):
    for package in ("torch/utils", "numpy"):  # these lack the modules, and are quick to import
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "torch/__init__.py").touch()
    output = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {code}")
    assert re.search(f"cause: .*{cause}.*\n  fix:  ", output)
