"""The backend and the commands on Windows, under Wine. tests/support/wine.py says what is real."""

import json
import re
import shutil

import pytest
import wine
from installers import kept_directory, read
from projects import PACKAGES, REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.needs(*wine.NEEDS)]

USE_OPERATOR = "import demo, torch; print(torch.ops.demo.twice)"
TORCHS_SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
sources = ["csrc/operators.cpp", "csrc/kernel.cu"]
flags = {"cxx": ["/std:c++14"], "nvcc": ["-arch=sm_60"]}
setup(name="demo", version="1", packages=["demo"], cmdclass={"build_ext": BuildExtension},
      ext_modules=[CUDAExtension("demo._C", sources, extra_compile_args=flags)])
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    downloads = kept_directory("windows", tmp_path_factory, wine.download)
    machine = wine.Windows(tmp_path_factory.mktemp("wine"), downloads)
    try:
        machine.start()
        yield machine
    finally:
        machine.stop()


@pytest.fixture
def windows(machine):
    machine.reset()
    return machine


def write_project(windows, *, has_kernel=True):
    shutil.copytree(PACKAGES / "operators", windows.project, dirs_exist_ok=True)
    pyproject = windows.project / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace(" @ file:///unused", ""))
    if not has_kernel:
        (windows.project / "csrc/kernel.cu").unlink()


def doctor(windows, **variables):
    """Return the report of a `doctor` that finds problems, and those as one text."""
    report = json.loads(windows.command("doctor", "--json", ok=False, **variables))
    problems = [f"{problem['summary']}: {problem['fix']}" for problem in report["problems"]]
    assert not re.search(r"\b(?:apt|export|unset) |/usr/", str(report["problems"]))
    return report, "\n".join(problems)


def test_every_module_that_windows_may_reach_can_be_imported(windows):
    package = REPOSITORY / "cuda_build_ext"
    rooms = ("_cli", "_run", "_backend", "_setuptools")
    paths = [path for room in rooms for path in sorted(package.glob(f"{room}/[a-z]*.py"))]
    names = [f"cuda_build_ext.{path.parent.name}.{path.stem}" for path in paths]
    code = f"import {', '.join(names)}; from cuda_build_ext import *; print('imported')"
    assert "imported" in windows.python("-c", code)


def test_what_needs_linux_is_refused_and_the_other_commands_work(windows):
    windows.give_torch_cuda()
    script = """
import cuda_build_ext
from cuda_build_ext._cli import main
for command in ("init demo --from .", "archs 8.0", "cache", "cache prune", "warm psutil", "compile -- cmd /c echo called"):
    print(f"<{command}: {main(command.split())}>", flush=True)
try:
    cuda_build_ext.build_inline("a", "int a;")
except cuda_build_ext.BuildError as error:
    print(error)
cuda_build_ext.activate()
from torch.utils.cpp_extension import CUDAExtension
print(CUDAExtension.__module__)
"""
    output = windows.python("-c", script)
    assert re.findall(r"<[^<>]*: (\d)>", output) == list("000010"), output
    assert "has no deferred kernel" in output
    assert "called\n" in output
    assert "on Windows and macOS" in output
    assert "cuda_build_ext._setuptools.extension" in output


def test_pip_builds_operators_in_isolation_and_the_import_check_guards_them(windows):
    write_project(windows)
    windows.give_torch_cuda()
    # The newest Visual Studio is too new for this nvcc, and has an older toolset too.
    windows.install_visual_studio({"18": ["14.50.35717", "14.44.35207"]})
    pip = ["-m", "pip", "install", "--find-links", windows.wheelhouse(), "."]
    windows.python(*pip, TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX")

    (compile_operators,) = (argv for argv in windows.calls("cl") if "operators.cpp" in str(argv))
    assert "14.44.35207" in compile_operators[0]
    assert [flag for flag in compile_operators if "LIMITED" in flag] == [
        "-DPy_LIMITED_API=0x030B0000"
    ]
    info = windows.site / "demo-1.dist-info"
    assert "Tag: cp311-abi3-win_amd64" in (info / "WHEEL").read_text()
    assert "Requires-Dist: torch==2.14.*" in (info / "METADATA").read_text()
    record = json.loads((info / "cuda-build-ext.json").read_text())
    assert (record["toolkit"], record["targets"]) == ("13.0", {"demo._C": "8.0;9.0+PTX"})
    assert "demo.twice" in windows.python("-c", USE_OPERATOR, cwd=windows.drive)
    report = json.loads(windows.command("inspect", "--json", "demo._C", cwd=windows.drive))
    (library,) = report["libraries"]
    assert (report["loads"], library["targets"], library["ptx"]) == (True, ["8.0", "9.0"], ["9.0"])

    shutil.rmtree(windows.site / "torch")  # which leaves the torch with no CUDA
    refusal = windows.python("-c", USE_OPERATOR, cwd=windows.drive, ok=False)
    assert "with CUDA 13.0, and this is torch 2.14" in refusal
    assert '--no-cache-dir "C:\\my project"' in refusal
    assert "with no CUDA" in windows.command("inspect", "demo", cwd=windows.drive, ok=False)


def test_the_other_hooks_and_build(windows, tmp_path):
    write_project(windows, has_kernel=False)
    hooks = """
import sys, tempfile
import cuda_build_ext.backend as backend
tempfile.tempdir = sys.argv[1]  # on another drive than the project
settings = {"manylinux": "true", "lazy": "true", "local-version": "true"}
print("requires", backend.get_requires_for_build_wheel(settings))
print(backend.build_sdist("dist"), backend.build_wheel("dist", settings))
"""
    output = windows.python("-c", hooks, tmp_path)
    assert "ignores the setting lazy" in output
    assert "requires []" in output
    assert "demo-1.tar.gz demo-1+cputorch2.14-cp311-abi3-win_amd64.whl" in output
    (wheel,) = windows.project.glob("dist/*.whl")
    assert read(wheel, "demo/_C/__init__.py")
    assert "loads      yes" in windows.command("inspect", wheel)

    windows.python("-m", "pip", "install", "--no-build-isolation", "--editable", ".")
    source = windows.project / "csrc/operators.cpp"
    source.write_text(source.read_text().replace("twice", "thrice"))
    windows.command("build")
    use = "import torch, demo; print(torch.ops.demo.thrice)"
    assert "demo.thrice" in windows.python("-c", use, cwd=windows.drive)


def test_install_builds_a_project_that_is_written_for_torch(windows):
    write_project(windows)
    (windows.project / "pyproject.toml").unlink()
    (windows.project / "setup.py").write_text(TORCHS_SETUP)
    windows.give_torch_cuda()
    output = windows.command("install", "--arch", "8.6", ".")
    assert "_C.cp311-win_amd64.pyd: 8.6\n" in output
    assert "it loads under torch" in output
    (compile_operators,) = (argv for argv in windows.calls("cl") if "operators.cpp" in str(argv))
    assert [flag for flag in compile_operators if "std:" in flag] == ["/std:c++20"]


def test_run_passes_on_the_status_and_lets_torchs_loader_find_cl(windows):
    write_project(windows, has_kernel=False)
    script = """
import sys, torch
from torch.utils.cpp_extension import load
load("operators", ["csrc/operators.cpp"], is_python_module=False, build_directory=".")
print(torch.ops.demo.twice)
sys.exit(3)
"""
    (windows.project / "script.py").write_text(script)
    python = r"C:\venv\Scripts\python.exe"
    assert "demo.twice" in windows.command("run", "--", python, "script.py", ok=False)


def test_inspect_reads_a_library_that_msvc_built(windows):
    (library,) = windows.base_site.rglob("nvjpeg64_13.dll")
    report = json.loads(windows.command("inspect", "--json", library))
    assert {"7.5", "9.0", "12.0"} <= set(report["libraries"][0]["targets"])
    assert (report["loads"], report["cuda"]) == (True, "13.0")


def test_doctor_compiles_a_kernel_with_the_compiler_that_fits(windows):
    windows.give_torch_cuda()
    windows.install_visual_studio({"18": ["14.50.35717"], "2022": ["14.44.35207"]})
    output = windows.command("doctor")
    assert "msvc 14.44 (C:\\Program Files (x86)\\Microsoft Visual Studio\\2022" in output
    assert "compiled, and not run" in output
    assert 'pip install "cuda-toolkit[cublas,cusparse,cusolver]==13.0.*"' in output


@pytest.mark.parametrize(
    ("toolsets", "has_sdk", "variables", "says"),
    [
        ({}, True, {}, "cl.exe, was not found: winget install"),
        ({"2022": ["14.44.35207"]}, False, {}, "SDK was not found: in the Visual Studio Installer"),
        (
            {"18": ["14.50.35717"]},
            True,
            {},
            "14.50 is too new for nvcc 13.0, which takes up to 14.49",
        ),
        ({"2022": ["14.44.35207"]}, True, {"VSCMD_ARG_TGT_ARCH": "x86"}, "32-bit x86"),
    ],
)
def test_doctor_names_what_is_wrong_with_visual_studio(windows, toolsets, has_sdk, variables, says):
    windows.give_torch_cuda()
    windows.install_visual_studio(toolsets, has_sdk=has_sdk)
    report, problems = doctor(windows, **variables)
    assert says in problems
    assert len(report["problems"]) == 1


def test_doctor_names_a_missing_or_mismatched_toolkit_and_a_torch_without_cuda(windows):
    windows.install_visual_studio({})
    assert "--index-url https://download.pytorch.org/whl/cu130" in doctor(windows)[1]
    windows.give_torch_cuda("12.8")
    problems = doctor(windows)[1]
    assert "nvcc 13.0 cannot build for this torch" in problems
    assert "install CUDA 12.8 from https://developer.nvidia.com" in problems
    assert "cl.exe, was not found" in problems
    assert 'does not exist: set "CUDA_PATH="' in doctor(windows, CUDA_PATH=r"C:\gone")[1]


def test_doctor_names_a_missing_python_library_and_a_long_path(windows):
    windows.install_visual_studio({})
    write_project(windows)
    deep = windows.project / ("a" * 100) / ("b" * 100)
    deep.mkdir(parents=True)
    (deep / "kernel.cu").touch()
    # As for an embedded Python, whose directory has no `libs`.
    (windows.site / "embedded.pth").write_text("import sys; sys.base_exec_prefix = 'C:\\\\'")
    problems = doctor(windows)[1]
    assert "python311.lib is missing: winget install Python.Python.3.11" in problems
    assert "cl.exe's limit is 260: move the project to a shorter path" in problems
