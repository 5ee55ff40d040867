"""Letting torch's builder compile. Windows and ROCm are faked, so that this runs on Linux."""

import os
import sys
import threading
from pathlib import Path

import fakes
import pytest
from projects import architectures_in, toolkit
from setuptools import Extension

from cuda_build_ext import BuildError
from cuda_build_ext._build.context import current_context
from cuda_build_ext._environment import Environment
from cuda_build_ext._setuptools.torch_fallback import ExtensionQueue
from cuda_build_ext._setuptools.torch_setup import extension_for_torch
from cuda_build_ext._toolchain.msvc import find_msvc

ROCM_BUILDER = """\
import setuptools
from setuptools.command.build_ext import build_ext

def CUDAExtension(name, sources, libraries, **arguments):
    hipified = [each.replace(".cu", ".hip") for each in sources]
    return setuptools.Extension(name, hipified, libraries=[*libraries, "amdhip64"], **arguments)

class BuildExtension(build_ext):
    def build_extensions(self):
        (ext,) = self.extensions
        print("given", ext.sources, ext.libraries, ext.extra_compile_args)
        raise SystemExit
"""


def test_the_queue_builds_the_named_extensions_on_threads_and_the_others_afterwards():
    both_have_begun = threading.Barrier(2, timeout=20)
    finished = []

    def build(extension):
        if extension.name == "first":
            queue.start_threads(build, {"second"})
        if extension.name == "deferred":
            assert queue.build_on_thread is None
        else:
            both_have_begun.wait()
        finished.append(extension.name)

    extensions = [Extension(name, []) for name in ("first", "deferred", "second")]
    queue = ExtensionQueue(extensions, build, threads=2)
    queue.run()
    assert (set(finished[:2]), finished[2:]) == ({"first", "second"}, ["deferred"])


def test_the_queue_begins_nothing_after_a_failure():
    begun = []

    def build(extension):
        begun.append(extension.name)
        raise BuildError("no good")

    with pytest.raises(BuildError):
        ExtensionQueue([Extension("a", []), Extension("b", [])], build, threads=1).run()
    assert begun == ["a"]


def cl_in(installation, toolset):
    return fakes.script(installation / f"VC/Tools/MSVC/{toolset}/bin/Hostx64/x64/cl.exe", "")


def test_cl_is_found_through_vswhere_and_then_the_usual_directories(tmp_path):
    environment = Environment({"PATH": "/nowhere", "PROGRAMFILES(X86)": str(tmp_path)})
    base = tmp_path / "Microsoft Visual Studio"
    with pytest.raises(BuildError, match="winget install"):
        find_msvc(environment)
    cl_in(base / "2019/Community", "14.9.1")
    usual = cl_in(base / "2022/BuildTools", "14.40.1")
    assert find_msvc(environment).cl == str(usual)
    custom = cl_in(tmp_path / "elsewhere", "14.30.1")
    fakes.script(base / "Installer/vswhere.exe", f"echo {tmp_path}/elsewhere")
    assert find_msvc(environment).cl == str(custom)


@pytest.mark.integration
def test_on_windows_torchs_real_builder_gets_our_choices(project, tmp_path):
    cl = cl_in(tmp_path / "Microsoft Visual Studio/2022/Community", "14.40.1")
    preamble = (
        "from cuda_build_ext._setuptools import torch_fallback; torch_fallback.PLATFORM = 'win32'"
    )
    flags = {"nvcc": ["-std=c++14", "-arch=sm_60"]}
    project.cuda().setup(
        f"CUDAExtension('ext', ['a.cu'], extra_compile_args={flags})", preamble=preamble
    )
    runtime = next(
        path for each in toolkit().library_dirs for path in Path(each).glob("libcudart.so*")
    )
    (tmp_path / "libcudart.so").symlink_to(runtime)
    fakes.script(
        cl.with_name("ninja"), f'echo PATH has cl; exec {Path(sys.executable).parent}/ninja "$@"'
    )
    output = project.build(PROGRAMFILES=tmp_path, LIBRARY_PATH=tmp_path, TORCH_CUDA_ARCH_LIST="8.6")
    assert "PATH has cl" in output
    assert "-std=c++20" in output
    assert "--threads" in output
    assert architectures_in(project.library()) == {"sm_86"}


@pytest.mark.integration
def test_rocm_gets_no_cuda_checks_or_flags(project, tmp_path):
    site = fakes.fake_torch(tmp_path / "site", "2.14.1+rocm7.0", hip="7.0")
    (site / "torch/__init__.py").write_text("")
    (site / "torch/utils").mkdir()
    (site / "torch/utils/cpp_extension.py").write_text(ROCM_BUILDER)
    output = project.cuda(extra_compile_args={"nvcc": ["-std=c++14"]}).build(
        PYTHONPATH=site, CUDA_HOME=os.devnull
    )
    libraries = ["c10", "torch", "torch_cpu", "torch_python", "amdhip64"]
    assert f"given ['a.hip'] {libraries} {{'cxx': [], 'nvcc': ['-std=c++17']}}" in output


def test_a_device_link_by_torchs_builder_searches_the_library_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extension = Extension("ext", ["a.cu"], library_dirs=["device"])
    extension.extra_compile_args = {"nvcc": ["-arch=sm_80"], "nvcc_dlink": ["-dlink", "-lmine"]}
    prepared = extension_for_torch(extension, (), (), current_context())
    assert f"-L{tmp_path}/device" in prepared.extra_compile_args["nvcc_dlink"]
