"""`cuda-build-ext compile`, and the proxies of `run`, with real compilers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fakes
import pytest
from build_systems import only_wheels
from projects import (
    HAS_FAST_PATH,
    REPOSITORY,
    Output,
    architectures_in,
    call,
    function,
    kernel,
    run,
    toolkit,
)

from cuda_build_ext._binary.build_record import LAZY_SECTION
from cuda_build_ext._cache.include_scan import parse_depfile

pytestmark = pytest.mark.integration
slow = pytest.mark.slow

TOOL = [sys.executable, "-m", "cuda_build_ext"]


def tool(project, *arguments, ok=True, directory=".", **variables):
    """Run cuda-build-ext in a directory of the project, and return its `Output`."""
    report = project.root / "report.jsonl"
    variables = {"CUDA_BUILD_EXT_REPORT": report, "CUDA_BUILD_EXT_VERBOSE": None, **variables}
    environment = project.environment(**variables)
    text = run([*TOOL, *arguments], ok=ok, cwd=project.root / directory, env=environment)
    assert "Traceback" not in text, text
    return Output.from_report(text, report)


def cxx(project, *arguments, **variables):
    return tool(project, "compile", "--", "g++", "-fPIC", "-c", *arguments, **variables)


def value_of(path):
    """Link an object, and return the result of its `value()`."""
    run(["g++", "-shared", path, "-o", f"{path}.so"])
    return call(f"{path}.so")


@pytest.mark.quick
def test_an_object_and_its_depfile_follow_each_edit(project):
    project.write("src/a b.cpp", '#include <cstddef>\n#include "n.h"\n' + function("N"))
    project.write("second/n.h", "#define N 1\n")
    project.write("build/flags.rsp", '-I../first -I"../second"')
    arguments = ("../src/a b.cpp", "@flags.rsp", "-MMD", "-MT", "target", "-o", "a.o")
    built = project.root / "build/a.o"

    def build():
        return cxx(project, *arguments, directory="build")

    assert build().compiled and value_of(built) == 1
    depfile = built.with_suffix(".d").read_text()
    assert depfile.startswith("target: ")
    assert parse_depfile(depfile) == ["../src/a b.cpp", "../second/n.h"]
    built.unlink()
    built.with_suffix(".d").unlink()
    assert build().cached and value_of(built) == 1
    assert built.with_suffix(".d").read_text() == depfile

    project.write("first/n.h", "#define N 2\n")  # the search now finds this one
    assert build().compiled and value_of(built) == 2
    project.write("build/flags.rsp", "-I../second")
    assert build().compiled and value_of(built) == 1


def test_a_depfile_is_written_without_the_cache(project):
    project.write("a.cpp", '#include "n.h"\n' + function("N"))
    project.write("n.h", "#define N 1\n")
    cxx(project, "a.cpp", "-MD", CUDA_BUILD_EXT_CACHE=0)
    assert {"a.cpp", "n.h"} <= set(parse_depfile((project.root / "a.d").read_text()))
    assert not project.cache.exists()


def test_a_hit_imports_no_pipeline_and_repeats_the_warnings(project):
    project.write("a.cpp", "#warning mind this\n" + function(1))
    assert "mind this" in cxx(project, "a.cpp")
    output = cxx(project, "a.cpp", PYTHONPROFILEIMPORTTIME=1, CUDA_BUILD_EXT_REPORT=None)
    assert "mind this" in output
    assert "_intercept.call_cache" in output and "cuda_build_ext._build" not in output


def test_an_error_has_all_of_the_compilers_output(project):
    project.write("a.cpp", "int a = first;\nint b = second;\n")
    output = cxx(project, "a.cpp", ok=False)
    assert output.count("a.cpp:1:") == output.count("a.cpp:2:") == 1
    assert not (project.root / "a.o").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments",
    [
        ["--version"],
        ["-E", "a.cu", "-arch=sm_35"],
        ["a.o", "-o", "a b", "-arch=sm_35"],
        ["-c", "a.cu", "-o", "/dev/null"],
        ["-c", "missing.cu"],
        ["-c", "a.cu", "-o", "CMakeFiles/cmTC_1234.dir/a.o"],
    ],
)
def test_any_other_call_reaches_the_compiler_untouched(arguments, project):
    project.write("a.cu", "")
    project.write("CMakeFiles/cmTC_1234.dir/flags.make", "")
    nvcc = fakes.script(project.root / "nvcc", 'printf "[%s]" "$@"; cat; echo "$X" >&2; exit 7')
    done = subprocess.run(
        [*TOOL, "compile", "--", nvcc, *arguments],
        cwd=project.root,
        env=project.environment(CUDA_BUILD_EXT_FORCE_ARCHS="9.0", X="variable"),
        input="input",
        capture_output=True,
        text=True,
    )
    printed = "".join(f"[{argument}]" for argument in arguments) + "input"
    assert (done.returncode, done.stdout, done.stderr) == (7, printed, "variable\n")


def test_a_wrapper_that_starts_another_compiler_gets_no_old_object(project):
    project.write("a.cpp", function("N"))
    wrapper = fakes.script(project.root / "bin/g++", f'exec {project.root}/current "$@"')
    for number in (1, 2):
        release = f'[ "$1" != --version ] || exec echo {number}\nexec g++ -DN={number} "$@"'
        fakes.script(project.root / "current", release)
        tool(project, "compile", "--", wrapper, "-fPIC", "-c", "a.cpp")
        assert value_of(project.root / "a.o") == number
        shutil.rmtree(project.cache / "v1/objects")  # the cache of calls alone is the subject


def test_a_wrapper_that_searches_path_does_not_come_back_to_us(project):
    project.write("a.cpp", function(1))
    directory = project.root / "bin"
    fakes.script(directory / "g++", f'PATH=$(echo "$PATH" | sed "s|{directory}:||") exec g++ "$@"')
    path = f"{directory}:{os.environ['PATH']}"
    script = "g++ -fPIC -c a.cpp && g++ -shared a.o -o a.so"
    assert tool(project, "run", "timeout", "60", "sh", "-c", script, PATH=path).compiled == [
        "a.cpp"
    ]
    assert call(project.root / "a.so") == 1


@pytest.mark.needs("make")
def test_callers_share_the_jobs(project):
    """make starts all three calls at once, and the compiler fails if it meets another."""
    alone = (
        'case "$*" in *" -c "*) mkdir busy || exit 1; sleep 0.3; rmdir busy;; esac\nexec g++ "$@"'
    )
    compiler = fakes.script(project.root / "bin/g++", alone)
    for name in "abc":
        project.write(f"{name}.cpp", function(1, name))
    command = ["make", "-j", "a.o", "b.o", "c.o", f"CXX={' '.join(TOOL)} compile -- {compiler}"]
    run(command, cwd=project.root, env=project.environment(MAX_JOBS=1))


def test_a_temporary_directory_does_not_keep_a_call_from_the_cache(project):
    source = 'extern "C" int value() { return sizeof(__FILE__) + N; }\n'
    results = []
    for name, number in (("aaaaaaaa", 0), ("bbbbbbbb", 0), ("cccccccc", 100)):
        directory = project.root / f"pip-req-build-{name}"
        project.write(directory / "include/n.h", f"#define N {number}\n")
        project.write(directory / "a.cpp", "#include <n.h>\n" + source)
        output = cxx(project, directory / "a.cpp", f"-I{directory}/include", "-MMD")
        listed = parse_depfile((project.root / "a.d").read_text())
        assert listed == [f"{directory}/a.cpp", f"{directory}/include/n.h"]
        results.append((bool(output.cached), value_of(project.root / "a.o")))
    size = len("/temporary/0/a.cpp") + 1
    assert results == [(False, size), (True, size), (False, size + 100)]


RELOCATABLE = """\
ARCH = -arch=sm_60
library.so: a.o b.o
\tnvcc $(ARCH) -dlink -Xcompiler -fPIC a.o b.o -o link.o
\t$(CXX) -shared a.o b.o link.o -o $@ -L$(CUDA_HOME)/lib64 -L$(CUDA_HOME)/lib64/stubs \\
\t  -lcudart -lcuda -Wl,-rpath,$(CUDA_HOME)/lib64
%.o: %.cu
\t$(CUDA_HOME)/bin/nvcc $(ARCH) -Xcompiler -fPIC -dc $<
"""


@pytest.mark.needs("make")
def test_a_makefile_and_its_device_link_follow_each_arch(project):
    project.write("Makefile", RELOCATABLE)
    project.write("a.cu", "extern __device__ int far();\n" + kernel(device="far()"))
    project.write("b.cu", "__device__ int far() { return 7; }\n")
    library = project.root / "library.so"
    for arch, number in (("9.0", 90), ("8.6", 86)):
        output = tool(project, "run", "--arch", arch, "make", "-j2", **only_wheels())
        assert output.compiled == ["a.cu", "b.cu"]
        assert architectures_in(library) == {f"sm_{number}"}
    assert "up to date" in tool(project, "run", "--arch", "8.6", "make", **only_wheels())

    shutil.rmtree(project.cache)
    assert str(project.cache) not in run(["readelf", "-d", library])
    run([sys.executable, "-c", f"import ctypes; assert ctypes.CDLL('{library}').value() == 1"])


USING_CUBLAS = {
    "two calls": "nvcc -Xcompiler -fPIC -c a.cu && g++ -shared a.o -o liba.so "
    "-L$CUDA_HOME/lib64 -lcublas -lcudart -Wl,-rpath,$CUDA_HOME/lib64",
    "no library directory": "nvcc -Xcompiler -fPIC -c a.cu && g++ -shared a.o -o liba.so "
    "-lcublas -lcudart -Wl,-rpath,$CUDA_HOME/lib64",
    "one call": "nvcc -Xcompiler -fPIC -shared a.cu -o liba.so -lcublas "
    "-Xlinker -rpath=$CUDA_HOME/lib64",
    "CMake": "cmake -B build -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=.. && cmake --build build",
}


@slow
@pytest.mark.needs("cmake", "make")
@pytest.mark.parametrize("variables", [{}, only_wheels()], ids=["any toolkit", "wheels"])
@pytest.mark.parametrize("how", USING_CUBLAS)
def test_cublas_is_found_even_if_only_torch_has_it(how, variables, project):
    project.write("a.cu", "#include <cublas_v2.h>\n" + kernel(host="cublasGetCudartVersion() > 0"))
    project.write("b.cpp", "#include <cublas_v2.h>\n")
    project.write("c.c", "#include <cublas_v2.h>\n")
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.18)\nproject(demo LANGUAGES C CXX CUDA)\n"
        "find_package(CUDAToolkit REQUIRED)\nadd_library(a MODULE a.cu b.cpp c.c)\n"
        "target_link_libraries(a CUDA::cublas)\n",
    )
    tool(project, "run", "--arch", "8.6", "sh", "-c", USING_CUBLAS[how], **variables)
    shutil.rmtree(project.cache)
    library = project.root / "liba.so"
    run([sys.executable, "-c", f"import ctypes; assert ctypes.CDLL('{library}').value() == 1"])


@slow
def test_one_command_that_compiles_and_links_follows_the_arch(project):
    project.write("a.cu", kernel())
    command = ["nvcc", "-arch=sm_35", "-shared", "-Xcompiler=-fPIC", "a.cu", "-o", "a.so"]
    tool(project, "run", "--arch", "8.9", "--", *command)
    assert architectures_in(project.root / "a.so") == {"sm_89"}


@slow
def test_relocatable_code_keeps_its_architectures_where_we_would_miss_its_link(project):
    project.write("a.cu", kernel())
    command = [toolkit().nvcc, "-arch=compute_80", "-code=sm_80", "-dc", "a.cu"]
    tool(project, "compile", "--", *command, CUDA_BUILD_EXT_FORCE_ARCHS="9.0")
    assert "sm_80" in architectures_in(project.root / "a.o")


@slow
def test_a_source_is_repaired_and_a_hit_says_so_again(project):
    project.write("a.cu", "#include <nvToolsExt.h>\n" + kernel())
    for _ in range(2):
        output = tool(project, "run", "--", "nvcc", "-c", "a.cu", **only_wheels())
        assert "repaired a.cu" in output and output.of("a.cu").repairs
    assert output.cached


@slow
@pytest.mark.needs("cmake", "make")
@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_with_an_architecture_that_cuda_has_removed(generator, project):
    project.write("include/n.h", "#define N 1\n")
    project.write("a.cu", "#include <n.h>\n" + kernel(host="N"))
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.18)\nset(CMAKE_CUDA_ARCHITECTURES 52)\n"
        "project(demo LANGUAGES CUDA)\nadd_library(a MODULE a.cu)\n"
        "target_include_directories(a PRIVATE include)\n",
    )
    script = f"cmake -B build -G '{generator}' && cmake --build build"
    for number in (1, 2):
        project.write("include/n.h", f"#define N {number}\n")
        assert tool(project, "run", "--arch", "8.6", "sh", "-c", script, **only_wheels()).compiled
        assert call(project.root / "build/liba.so") == number
    assert architectures_in(project.root / "build/liba.so") == {"sm_86"}


CUSTOM_COMMAND = (
    "add_custom_target(a ALL {} -shared -Xcompiler -fPIC ${{CMAKE_SOURCE_DIR}}/a.cu -o liba.so)"
)


@slow
@pytest.mark.needs("cmake", "make")
@pytest.mark.parametrize("variables", [{}, only_wheels()], ids=["any toolkit", "wheels"])
@pytest.mark.parametrize(
    "lines",
    [
        "find_package(CUDA REQUIRED)\ncuda_add_library(a MODULE a.cu)",
        "find_package(CUDAToolkit)\n" + CUSTOM_COMMAND.format("${CUDAToolkit_NVCC_EXECUTABLE}"),
        "enable_language(CUDA)\n" + CUSTOM_COMMAND.format("${CMAKE_CUDA_COMPILER}"),
    ],
    ids=["FindCUDA", "FindCUDAToolkit", "language"],
)
def test_cmake_finds_the_proxy_where_it_uses_no_launcher(lines, variables, project):
    project.write("a.cu", kernel(host=3))
    start = "cmake_minimum_required(VERSION 3.18)\nproject(demo LANGUAGES C CXX)"
    project.write("CMakeLists.txt", f"{start}\n{lines}\n")
    script = "cmake -B build && cmake --build build"
    tool(project, "run", "--arch", "8.6", "sh", "-c", script, **variables)
    assert architectures_in(project.root / "build/liba.so") == {"sm_86"}
    assert call(project.root / "build/liba.so") == 3


@slow
def test_meson(project, tmp_path):
    run([sys.executable, "-m", "pip", "install", "--target", tmp_path / "meson", "meson"])
    project.write("a.cu", 'extern "C" int b();\n' + kernel(host="b()"))
    project.write("b.cpp", function(5, "b"))
    project.write(
        "meson.build",
        "project('demo', 'cpp', 'cuda')\n"
        "shared_module('a', 'a.cu', 'b.cpp', cuda_args: '-arch=sm_75',"
        " dependencies: dependency('cuda'))\n",
    )
    meson = f"{sys.executable} -m mesonbuild.mesonmain"
    script = f"{meson} setup build --buildtype=release && {meson} compile -C build"
    variables = {**only_wheels(), "PYTHONPATH": tmp_path / "meson"}
    output = tool(project, "run", "--arch", "8.6", "sh", "-c", script, **variables)
    assert [Path(source).name for source in output.compiled] == ["a.cu", "b.cpp"]
    assert architectures_in(project.root / "build/liba.so") == {"sm_86"}
    assert call(project.root / "build/liba.so") == 5


@slow
@pytest.mark.needs("cmake", "make")
def test_the_manuals_launcher(project):
    page = (REPOSITORY / "docs/other-build-systems.md").read_text(encoding="utf-8")
    script = page.split("```")[1].removeprefix("sh")
    project.write("a.cu", kernel(host=3))
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.18)\nproject(demo LANGUAGES CXX CUDA)\n"
        "add_library(a MODULE a.cu)\n",
    )
    fakes.script(project.root / "bin/cuda-build-ext", f'exec {" ".join(TOOL)} "$@"')
    # CMake needs a whole toolkit, which a view is wherever the tests run.
    view = tool(project, "run", "sh", "-c", "echo $CUDA_HOME").split()[-1]
    whole = Path(view, "real-bin/nvcc")
    variables = project.environment(
        PATH=f"{project.root}/bin:{os.environ['PATH']}",
        CUDACXX=whole if whole.exists() else toolkit().nvcc,
    )
    assert "compiled" in run(["sh", "-ec", script], cwd=project.root, env=variables)
    assert call(project.root / "build/liba.so") == 3


@slow
def test_lazy_is_off_where_the_link_is_not_ours(project):
    project.write("a.cu", kernel())
    variables = {"CUDA_BUILD_EXT_LAZY": 1, "CUDA_BUILD_EXT_VERBOSE": 1}
    output = tool(project, "compile", "--", toolkit().nvcc, "-c", "a.cu", **variables)
    assert "lazy is off" in output and "deferred" not in output.events


@slow
@pytest.mark.skipif(not HAS_FAST_PATH, reason="lazy uses the fast path's steps")
def test_a_patched_builder_is_linked_for_lazy(project):
    project.copy_in("patched_builder").write("a.cu", kernel())
    project.write("older.cu", "__global__ void older(int* out) { *out = 2; }")
    assert project.build(CUDA_BUILD_EXT_LAZY=1).events.count("deferred") == 2
    assert LAZY_SECTION in run(["readelf", "-SW", project.library()])
    assert project.value() == 1
