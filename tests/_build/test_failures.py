"""The error that a failed compile or link gives: the diagnostic, the cause and the fix."""

import re
import shutil
from pathlib import Path

import pytest
from fakes import script
from projects import function, kernel, run, toolkit

from cuda_build_ext._binary.hints import diagnose
from cuda_build_ext._build.diagnostics import first_error

pytestmark = pytest.mark.integration


def test_the_first_error_is_shown_once_and_the_rest_is_in_the_log(project, either_way):
    project.cuda("\n" + kernel(device="first_typo") + "int x = second_typo;\n")
    variables = {"TORCH_CUDA_ARCH_LIST": "8.0;8.6;9.0", "CUDA_BUILD_EXT_VERBOSE": None}
    output = project.build(ok=False, **variables, **either_way)
    assert output.count('a.cu(2): error: identifier "first_typo" is undefined') == 1
    assert "second_typo" not in output
    log = Path(re.search(r"log:  (.*)\n$", output)[1]).read_text()
    assert "second_typo" in log
    assert log.startswith("$ ")


def test_a_failure_stops_the_other_steps_at_once(project, tmp_path):
    hangs = f'case "$*" in *slow.cpp*) exec sleep 600;; esac\nexec {shutil.which("g++")} "$@"'
    project.write("slow.cpp", "")
    project.write("bad.cpp", function("typo"))
    project.setup("CppExtension('ext', ['slow.cpp', 'bad.cpp'])")
    output = project.build(ok=False, CXX=script(tmp_path / "g++", hangs), MAX_JOBS=2)
    assert re.search(r"bad\.cpp:1:\d+: error: .typo", output)


def test_output_in_any_encoding_is_shown(project):
    project.cpp("")
    (project.root / "a.cpp").write_bytes(b"#error caf\xe9 \xe4\xb8\xad\n")
    output = project.build(ok=False, PYTHONIOENCODING="ascii", CUDA_BUILD_EXT_CACHE=0)
    assert re.search(r"#error caf\\xe9 \\u4e2d", output)
    Path(re.search(r"log:  (.*)", output)[1]).unlink()


@pytest.mark.slow
def test_both_fixes_for_a_template_kernel_in_another_file_work(project):
    declared = "template <class T> __global__ void kernel(T* out)"
    project.write(
        "a.cu", f"{declared};\nvoid launch(int* p) {{ kernel<<<1, 1>>>(p); }}\n{function(3)}"
    )
    project.write("b.cu", f"{declared} {{ *out = 1; }}\ntemplate __global__ void kernel(int*);\n")
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cu'])")
    output = project.build(ok=False)
    flag, variable = re.search(r"fix:  add (\S+) to nvcc.*, or (\w+)=1", output).groups()
    project.build(NVCC_APPEND_FLAGS=flag)
    project.build(**{variable: 1})
    assert project.value() == 3


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("#include <THC/THC.h>\n", "THC, an API that torch removed"),
        ("void f() { AT_CHECK(true); }\n", "AT_CHECK, an API that torch removed"),
        ("#include <ATen/LegacyTHFunctionsCUDA.h>\n", "this torch has no such header"),
    ],
    ids=["THC", "AT_CHECK", "header"],
)
def test_a_known_error_of_a_real_compiler_gets_its_cause(source, cause, project):
    output = project.cuda(source).build(ok=False)
    assert re.search(f"cause: .*{re.escape(cause)}.*\n  fix:  ", output)


def test_a_ptxas_that_is_older_than_cicc_is_named(project):
    ptx = project.write("a.ptx", ".version 99.0\n.target sm_80\n")
    output = run([Path(toolkit().root, "bin/ptxas"), "-arch=sm_80", ptx], ok=False)
    assert "different releases" in diagnose("\n".join(first_error(output))).cause


def test_an_error_inside_a_headers_macro_names_the_line_that_used_it(project):
    project.write("h.h", "#define INNER(x) int* p = 1.5 + x;\n#define OUTER(x) INNER(x)\n")
    output = project.cpp('#include "h.h"\n\nOUTER(1)\n').build(
        ok=False, CUDA_BUILD_EXT_VERBOSE=None
    )
    assert re.search(r"(?s)h\.h:1:\d+: error: .*\n  a\.cpp:3:1: note: in expansion", output)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"extra_objects": ["missing.a"]}, "cannot find missing.a"),
        ({"extra_objects": ["nopic.o"]}, "recompile with -fPIC"),
        ({"extra_link_args": ["-Wl,--version-script=v.map"]}, "v.map:1: syntax error"),
    ],
)
def test_a_failed_link_shows_the_linkers_reason(arguments, reason, project):
    project.write("v.map", "{ global value };\n")
    project.write("nopic.c", "int g;\nint get() { return g; }\n")
    run(["gcc", "-fno-pic", "-c", "nopic.c"], cwd=project.root)
    output = project.cpp(function(1), **arguments).build(ok=False)
    assert reason in output.partition("linking ext failed\n")[2].splitlines()[0]


def test_the_logs_of_failed_builds_are_pruned(project):
    project.cpp("#error a long message from a broken header\n" * 600)
    for _ in range(3):
        project.build(ok=False, CUDA_BUILD_EXT_CACHE_SIZE="200K")
    logs = [path.stat().st_size for path in project.cache.rglob("*.log")]
    assert 200 * 1024 / 3 < sum(logs) <= 200 * 1024


def test_a_missing_header_is_blamed_on_the_sdist_only_in_an_sdist(project):
    project.cpp('#include "own.h"')
    assert "this is an sdist" not in project.build(ok=False)
    project.write("PKG-INFO", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    output = project.build(ok=False)
    assert "this is an sdist" in output
    assert "left own.h out of it" in output
