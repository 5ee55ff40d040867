"""`cuda-build-ext inspect`, on our binaries and on those of other builders."""

import json
import shutil
import sys
import zipfile

import fakes
import pytest
from index import small_torch
from installers import Demo, unpacked
from projects import architectures_in, clean_environment, kernel, run, toolkit

from cuda_build_ext._cli import main
from cuda_build_ext._toolchain.torch_install import torch_directory

pytestmark = pytest.mark.integration

INSPECT = [sys.executable, "-m", "cuda_build_ext", "inspect"]
CODES = ["80,code=sm_80", "90a,code=sm_90a", "100f,code=sm_100f", "120,code=compute_120"]


def inspect(artifact, *, ok=True, cwd=None, **variables):
    argv = [*INSPECT, "--json", artifact]
    return json.loads(run(argv, ok=ok, cwd=cwd, env=clean_environment(**variables)))


def problem(report):
    """Return all the text of the report's only problem."""
    (only,) = report["problems"]
    return "\n".join([only["summary"], *only["details"], only["fix"]])


def gxx(path, source, *flags):
    run(["g++", "-shared", "-fPIC", "-xc++", "-", "-xnone", *flags, "-o", path], input=source)
    return path


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A library from plain nvcc. Loading it would create the file `ran` beside it."""
    directory = tmp_path_factory.mktemp("foreign")
    mark = f'#include <stdio.h>\nstatic auto mark = fopen("{directory}/ran", "w");\n'
    (directory / "a.cu").write_text(mark + kernel())
    flags = [f"-gencode=arch=compute_{each}" for each in CODES]
    libraries = [f"-L{each}" for each in toolkit().library_dirs]
    build = [toolkit().nvcc, "-shared", "-Xcompiler=-fPIC", "a.cu", *flags, *libraries]
    run([*build, "-o", "a.so"], cwd=directory)
    return directory / "a.so"


def test_another_builders_library_agrees_with_cuobjdump(foreign):
    report = inspect(foreign)
    (library,) = report["libraries"]
    assert (library["targets"], library["ptx"]) == (["8.0", "9.0a", "10.0f"], ["12.0"])
    listed = {each.rstrip("af") for each in architectures_in(foreign)}
    assert listed == {"sm_80", "sm_90", "sm_100", "ptx_120"}
    assert (report["cuda"], report["torch"]) == (str(toolkit().release), None)
    assert (report["loads"], report["runs"]) == (True, None)
    assert "machine code for 8.0 9.0a 10.0f; PTX for 12.0" in run([*INSPECT, foreign])


@pytest.mark.quick
def test_several_paths_each_get_a_report(tmp_path, capsys):
    good = str(gxx(tmp_path / "good.so", "void f() {}"))
    bad = str(gxx(tmp_path / "bad.so", "void missing(); void f() { missing(); }"))

    def reports(*paths):
        status = main(["inspect", "--json", *paths])
        return status, json.loads(capsys.readouterr().out)

    good_status, good_report = reports(good)
    bad_status, bad_report = reports(bad)
    assert (good_status, good_report["subject"], bad_status) == (0, good, 1)
    assert reports(good, good) == (0, [good_report, good_report])
    assert reports(bad, good) == (1, [bad_report, good_report])
    assert reports(str(tmp_path / "missing.so"), good) == (1, [good_report])

    assert main(["inspect", good, bad]) == 1
    texts = capsys.readouterr().out.split("\n\n")
    assert [text.splitlines()[0] for text in texts] == [f"subject    {good}", f"subject    {bad}"]


def test_nothing_is_run_to_find_a_module(foreign, tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)  # `inner` is a namespace package
    (tmp_path / "outer/__init__.py").write_text(f"open('{foreign.parent}/ran', 'w')")
    shutil.copy(foreign, tmp_path / "outer/inner/ext.so")
    for name in ("outer", "outer.inner", "outer.inner.ext"):
        assert inspect(name, cwd=tmp_path)["libraries"][0]["path"].endswith("inner/ext.so")
    assert not (foreign.parent / "ran").exists()


@pytest.mark.parametrize(
    ("sm", "cuda", "why"),
    [
        (86, 13000, None),
        (103, 13000, None),
        (121, 13090, None),
        (75, 13000, "don't cover this GPU"),
        (121, 12080, "nvcc is newer than the driver"),
    ],
)
def test_whether_it_runs_on_the_gpu(sm, cuda, why, foreign, tmp_path):
    report = inspect(foreign, ok=why is None, **fakes.fake_driver(tmp_path / "driver", sm, cuda))
    assert report["runs"] is (why is None)
    assert why is None or why in problem(report)


def test_a_symbol_of_another_torch(tmp_path):
    linked = [f"-L{torch_directory()}/lib", "-lc10"]
    known = "namespace c10 { void initLogging(); }\n"
    library = gxx(tmp_path / "a.so", known + "void f() { c10::initLogging(); }", *linked)
    assert inspect(library)["loads"]
    gone = (
        '#include <string>\nnamespace c10 { void gone(std::string); }\nvoid f() { c10::gone("x"); }'
    )
    report = inspect(gxx(tmp_path / "b.so", gone, "-D_GLIBCXX_USE_CXX11_ABI=0", *linked), ok=False)
    assert (report["loads"], report["cxx11_abi"]) == (False, False)
    assert "another torch or C++ ABI; pip may be reusing" in problem(report)


def test_a_newer_libstdcxx_and_another_cuda_runtime(tmp_path):
    (tmp_path / "versions").write_text("GLIBCXX_3.4.999 { *; };")
    for name, flags, why in (
        ("libstdc++.so.6", [f"-Wl,--version-script={tmp_path}/versions"], "often conda's"),
        ("libcudart.so.9", [], "another major version of CUDA"),
    ):
        stub = gxx(
            tmp_path / "dependency", "void g() {}", "-nostdlib", f"-Wl,-soname={name}", *flags
        )
        library = gxx(tmp_path / "a.so", "void g(); void f() { g(); }", "-nostdlib", stub)
        assert why in problem(inspect(library, ok=False))


def test_our_wheel_and_its_installed_module_under_this_torch_and_another(tmp_path):
    wheel = Demo(tmp_path / "demo", tmp_path / "cache").declare().wheel()
    site = unpacked(wheel, tmp_path / "site")
    for artifact in (wheel, "demo._C"):
        report = inspect(artifact, cwd=site)
        assert report["has_record"]
        assert report["torch"] in (torch_directory() / "version.py").read_text()
        assert report["libraries"][0]["targets"] == ["8.0"]
    fakes.fake_torch(site, "2.3.0", "13.0")
    mismatch = problem(inspect(wheel, ok=False, cwd=site))
    assert "this is torch 2.3.0" in mismatch
    assert mismatch.endswith("cuda-build-ext install --no-deps demo==1.0")


def test_another_builders_wheel_for_another_python(foreign, tmp_path):
    wheel = tmp_path / "x-1+cu12torch2.4-cp37-cp37m-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(foreign, "x/a.so")
        archive.writestr("x-1.dist-info/METADATA", "Name: x\nVersion: 1+cu12torch2.4\n")
    report = inspect(wheel, ok=False)
    assert report["torch"] == "2.4"
    assert "it is for cp37-cp37m-linux_x86_64" in problem(report)


def test_bad_input_is_named(foreign, tmp_path):
    (tmp_path / "text.so").write_text("no library")
    (tmp_path / "half.so").write_bytes(foreign.read_bytes()[:9000])
    (tmp_path / "x.whl").write_text("no zip")
    for artifact, why in (
        ("text.so", "not a readable ELF file"),
        ("half.so", "not a readable ELF file"),
        ("x.whl", "can't be read"),
        ("missing/a.so", "is no file, and no module"),
        ("json", "holds no shared library"),
    ):
        output = run([*INSPECT, artifact], ok=False, cwd=tmp_path)
        assert output.startswith("error: ")
        assert why in output


def test_orin_runs_amperes_code_from_cuda_13_2(foreign, tmp_path):
    assert inspect(foreign, **fakes.fake_driver(tmp_path / "new", 87, 13020))["runs"]
    assert not inspect(foreign, ok=False, **fakes.fake_driver(tmp_path / "old", 87, 13010))["runs"]


@pytest.mark.parametrize(
    ("codes", "other", "targets", "ptx", "runs"),
    [
        ("sm_80,compute_80", None, ["8.0"], ["8.0"], True),
        pytest.param("compute_80", None, [], ["8.0"], True, marks=pytest.mark.slow),
        pytest.param("sm_80", None, ["8.0"], [], False, marks=pytest.mark.slow),
        ("sm_80,compute_80", "sm_80", ["8.0"], ["8.0"], False),
    ],
)
def test_relocatable_device_code(codes, other, targets, ptx, runs, project, tmp_path):
    flags = ["-rdc=true", f"-gencode=arch=compute_80,code=[{codes}]"]
    extra_objects = []
    if other:  # an object that isn't relocatable, and has no PTX
        source = project.write("b.cu", "__global__ void other(int* out) { *out = 2; }")
        build = [toolkit().nvcc, "-c", "-Xcompiler=-fPIC", f"-gencode=arch=compute_80,code={other}"]
        run([*build, source], cwd=project.root)
        extra_objects.append("b.o")
    project.cuda(extra_compile_args={"nvcc": flags}, extra_objects=extra_objects).build()
    report = inspect(project.library(), ok=runs, **fakes.fake_driver(tmp_path / "driver", 90))
    (library,) = report["libraries"]
    assert (library["targets"], library["ptx"], report["runs"]) == (targets, ptx, runs)


def test_a_stripped_library_from_a_plain_setup_py_says_what_it_was_built_for(project, tmp_path):
    project.write("forced.h", "#include <c10/macros/Macros.h>")  # CFLAGS reach the link too
    project.cuda(extra_link_args=["-s"]).build(CFLAGS="-include forced.h -Werror -pedantic")
    report = inspect(project.library())
    assert f"__version__ = {report['torch']!r}" in (torch_directory() / "version.py").read_text()
    assert (report["cuda"], report["cxx11_abi"]) == (str(toolkit().release), True)
    older = unpacked(small_torch(tmp_path, "2.11.0"), tmp_path / "older")
    assert "this is torch 2.11.0" in problem(inspect(project.library(), ok=False, PYTHONPATH=older))
