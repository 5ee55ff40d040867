"""The advice for a compile error that no repair fits. Each test follows it."""

import json
import os
import re
import shlex
import sys
from dataclasses import replace

import pytest
from advice import alternative_in, fix_in, type_in
from installers import conda_create, kept_directory
from needs import needs, program
from projects import function, run, toolkit

from cuda_build_ext._backend import nvcc
from cuda_build_ext._binary.system_packages import SYSTEM_PACKAGES
from cuda_build_ext._build.context import current_context
from cuda_build_ext._toolchain.mixed_toolkit import mixed_releases

pytestmark = pytest.mark.integration
slow = pytest.mark.slow


def test_an_fp8_conversion_that_cxx20_refuses(project):
    source = "#include <cuda_fp8.h>\n"
    source += function("float2(__nv_fp8x2_e4m3(make_float2(2, 7))).y")
    # The flags leave no older standard to try.
    output = project.cuda(source, extra_compile_args=["-std=c++20"]).build(ok=False)
    new, old = re.search(r"write (\S+)\(x\) in place of (\S+)\(x\)", fix_in(output)).groups()
    project.write("a.cu", source.replace(f" {old}(", f" {new}("))
    project.build()
    assert project.value() == 7


@slow
def test_a_missing_header_of_the_systems_comes_from_conda(project, tmp_path):
    if os.path.exists("/usr/include/google/dense_hash_map"):
        pytest.skip("needs a machine without sparsehash")
    source = "#include <google/dense_hash_map>\n"
    project.cuda(source + function("google::dense_hash_map<int, int>().size() + 7"))
    output = project.build(ok=False)
    assert fix_in(output) == "apt install libsparsehash-dev"

    prefix = conda_create(tmp_path / "environment")
    client = shlex.quote(program("conda"))
    conda = f'conda() {{ command {client} "$@" --yes --override-channels -p "$CONDA_PREFIX"; }}'
    commands = f"{conda}; {alternative_in(output)}; {shlex.join(project.command())}"
    type_in(commands, project.environment(CONDA_PREFIX=prefix), cwd=project.root)
    assert project.value() == 7


@slow
def test_each_system_package_can_be_installed():
    needs("apt-get")
    run(["apt-get", "install", "--simulate", *(package.debian for package in SYSTEM_PACKAGES)])
    channel = ["--override-channels", "-c", "conda-forge"]
    packages = [package.conda for package in SYSTEM_PACKAGES]
    run([program("conda"), "create", "--dry-run", "--yes", "-n", "unused", *channel, *packages])


def test_headers_of_another_release_make_a_toolkit_mixed(tmp_path):
    context = current_context(quiet=True)
    assert mixed_releases(toolkit(), context.framework) is None
    (tmp_path / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  13990\n")
    mixed = replace(toolkit(), include_dirs=(str(tmp_path),), origin="NVIDIA's wheels")
    problem = mixed_releases(mixed, context.framework)
    assert "headers are of 13.99" in problem.summary
    assert problem.fix.startswith('pip install "cuda-toolkit[')

    # Unless the user has named that toolkit, `install` and the backend fetch a whole one.
    assert nvcc.missing_version(context) is None
    context = current_context(quiet=True)
    vars(context)["installed_toolkits"] = [mixed]
    assert nvcc.missing_version(context) == context.framework.cuda


@slow
def test_a_compiler_that_is_newer_than_its_headers(project, tmp_path, tmp_path_factory):
    def install(directory):
        newer = [f"nvidia-{name}==13.2.*" for name in ("cuda-nvcc", "cuda-crt", "cuda-cccl", "nvvm")]
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", directory]
        run([*pip, *newer, "nvidia-cuda-runtime==13.0.*"])

    mixed = kept_directory("cuda-mixed", tmp_path_factory, install) / "nvidia/cu13"
    project.cuda("#include <cuda/std/limits>\n" + function("cuda::std::numeric_limits<char>::digits"))
    output = project.build(ok=False, CUDA_HOME=mixed)
    assert "cause: the toolkit's compiler, tools and headers come from different" in output

    # pip's variable keeps the advised command from changing the tests' own environment.
    variables = project.environment(CUDA_HOME=mixed, PIP_TARGET=tmp_path / "site")
    doctor = [sys.executable, "-m", "cuda_build_ext", "doctor", "--json"]
    (problem,) = json.loads(run(doctor, ok=False, env=variables))["problems"]
    assert problem["fix"] == fix_in(output)

    type_in(f"{fix_in(output)}; {shlex.join(project.command())}", variables, cwd=project.root)
    assert project.value() == 7
    assert (tmp_path / "site/nvidia/cu13/bin/nvcc").exists()
