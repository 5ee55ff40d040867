"""What `install` says of real builds into a `--target` directory, and how it exits."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from projects import kernel, run, toolkit

pytestmark = [pytest.mark.integration, pytest.mark.slow]

INSTALL = [sys.executable, "-m", "cuda_build_ext", "install", "--no-deps", "--target=../site", "."]
SETUP = """\
import glob, setuptools
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("ext", glob.glob("*.cu"))
setuptools.setup(name="demo", py_modules=[], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""


def environment(project, **variables):
    return project.environment(CUDA_BUILD_EXT_VERBOSE=None, **variables)


def install(project, *arguments, ok=True):
    return run([*INSTALL, *arguments], ok=ok, cwd=project.root, env=environment(project))


def test_a_binary_that_does_not_follow_the_list_fails_the_command(project):
    project.write("demo/a.cu", kernel())
    nvcc = [toolkit().nvcc, "-shared", "-Xcompiler=-fPIC", "-cudart=none"]
    run(
        [*nvcc, "-gencode=arch=compute_86,code=sm_86", "a.cu", "-o", "a.so"],
        cwd=project.root / "demo",
    )
    arguments = "name='demo', packages=['demo'], package_data={'demo': ['*.so']}"
    project.write("setup.py", f"import setuptools\nsetuptools.setup({arguments})")
    output = install(project, "--arch=12.0", ok=False)
    assert "demo 0.0.0, built:\n  a.so: 8.6\n" in output
    assert (
        "error: the architecture (12.0), in a.so" in output and "didn't follow the list" in output
    )


def test_warnings_go_to_the_log_and_an_error_is_shown_once(project):
    project.write("setup.py", SETUP)
    project.write("a.cu", "__global__ void k() { int never_read; }")
    output = install(project)
    log = re.search(r"with 1 compiler warning, is in (.*)", output)[1]
    assert "never_read" not in output and "never_read" in Path(log).read_text()
    project.write("a.cu", "__global__ void k() { undeclared(); }")
    output = install(project, ok=False)
    assert output.count("compiling a.cu for ext failed") == 1 and '"undeclared"' in output
    assert "running build_ext" not in output and "--no-deps" not in output


@pytest.mark.needs("make")
def test_the_error_of_a_make_that_setup_py_ignores_comes_first(project):
    project.write("Makefile", "all:\n\tg++ -c helper.cpp\n")
    project.write("helper.cpp", "int x = the_first_mistake;")
    project.write("a.cu", "int y = its_consequence;")
    project.write("setup.py", f"import os\nos.system('make')\n{SETUP}")
    output = install(project, ok=False)
    assert 0 < output.find("the_first_mistake") < output.find("its_consequence")


def test_the_warning_of_a_long_build_comes_before_anything_is_compiled(project):
    project.write("setup.py", SETUP)
    for number in range(40):
        project.write(f"{number}.cu", f"__global__ void k{number}() {{}}")
    variables = environment(project, MAX_JOBS=1)
    with subprocess.Popen(
        INSTALL, cwd=project.root, env=variables, stderr=subprocess.PIPE, text=True
    ) as process:
        first = next(line for line in process.stderr if re.search("long|compiled|error", line))
        process.terminate()
        process.communicate()
    assert "This build will be long" in first and "--lazy" in first


def test_scikit_build_core_gets_the_cmake_that_it_asks_for(project):
    project.write(
        "pyproject.toml",
        '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
        '[project]\nname = "demo"\nversion = "1"\n[tool.scikit-build]\ncmake.version = "==3.31.6"\n',
    )
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.20)\nproject(demo LANGUAGES NONE)\n"
        "file(WRITE version.txt ${CMAKE_VERSION})\ninstall(FILES version.txt DESTINATION .)\n",
    )
    output = install(project)
    assert "fetching cmake==3.31.6 for the build alone" in output
    assert (project.root.parent / "site/version.txt").read_text() == "3.31.6"
