"""Which sources a lazy build defers, and that their kernels are those of plain nvcc."""

import json
import os
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from installers import install_toolkit
from lazy_programs import Program, machine_code
from mini_torch import Mini
from projects import PACKAGES, cuobjdump, kernel, run

from cuda_build_ext._binary.build_record import has_deferred_kernels
from cuda_build_ext._binary.elf import read_elf
from cuda_build_ext._build.context import current_context
from cuda_build_ext._build.scheduler.step import CommandRunner
from cuda_build_ext._files import file_digest
from cuda_build_ext._lazy.bundle import read_bundle
from cuda_build_ext._lazy.compiler import compile_kernels
from cuda_build_ext._lazy.toolkit import find_tools
from cuda_build_ext._lazy.warm import all_kernels
from cuda_build_ext._toolchain.architectures import Arch
from cuda_build_ext._version import Version

pytestmark = pytest.mark.integration
LAZY = {"CUDA_BUILD_EXT_LAZY": 1}


def test_the_library_has_only_traps_and_the_cache_keeps_it_apart_from_a_full_one(project):
    project.cuda(kernel(host=7, device=12345))
    assert "deferred" in project.build(**LAZY).of("a.cu").events
    assert project.value() == 7
    placeholders = cuobjdump("-sass", project.library())
    assert "TRAP" in placeholders
    assert hex(12345) not in placeholders

    project.build()
    assert hex(12345) in cuobjdump("-sass", project.library())
    assert project.build(**LAZY).cached == ["a.cu"]
    assert has_deferred_kernels(read_elf(project.library()))


@pytest.mark.parametrize(
    ("more", "flags", "reason"),
    [
        (
            "void f() { cudaGraphKernelNodeGetParams(0, 0); }",
            [],
            "calls cudaGraphKernelNodeGetParams",
        ),
        pytest.param("__managed__ int shared;", [], "__managed__", marks=pytest.mark.slow),
        pytest.param(
            "void f() { kernel<<<1, 1>>>(0); }",
            ["-rdc=true"],
            "linked with that of other",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "__device__ int n; __attribute__((global )) void unguarded() { n++; }",
            [],
            "it uses the device variable n",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_source_that_does_something_else_is_compiled_at_once(project, more, flags, reason):
    project.cuda(kernel() + more, extra_compile_args={"nvcc": flags})
    output = project.build(**LAZY)
    assert "compiled at once" in output.of("a.cu").events
    assert reason in output
    assert "TRAP" not in cuobjdump("-sass", project.library())
    assert not has_deferred_kernels(read_elf(project.library()))


def stored_kernels(library, directory):
    """Return the machine code of all that `warm` has stored beside a library."""
    code = {}
    for path in library.with_name(library.name + ".kernels").glob("*/sm_80.*"):
        fatbin = path.read_bytes()[16:]
        if fatbin:
            (directory / "kernel.fatbin").write_bytes(fatbin)
            code |= machine_code(directory / "kernel.fatbin", 80)
    return code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "flags"),
    [("", []), ("", ["-lineinfo", "--use_fast_math", "--default-stream=per-thread"]), ("12.8", [])],
)
def test_each_form_of_kernel_gets_the_machine_code_of_plain_nvcc(
    project, release, flags, tmp_path, tmp_path_factory, monkeypatch
):
    facts = {}
    if release:
        monkeypatch.setenv("CUDA_HOME", str(install_toolkit(release, tmp_path_factory)))
        facts["cuda"] = Version.parse(release)
    mini, library = Mini(project, "", **facts), project.root / "ext.so"
    source, flags = (PACKAGES / "deferred/forms.cu").read_text(), ["--extended-lambda", *flags]
    # This build has the file-local names of a lazy one. Other tests compare it with plain nvcc's.
    mini.build(source, nvcc_flags=flags)
    complete = machine_code(library, 80)

    assert "deferred" in mini.build(source, nvcc_flags=flags, lazy=True).of("a.cu").events
    Program(library, None, tmp_path).command("warm", library, "--all")
    stored = stored_kernels(library, tmp_path)
    assert len(stored) >= 12
    assert [name for name in complete if name not in stored and "EmptyKernel" not in name] == []
    assert [name for name in stored if stored[name] != complete[name]] == []


@pytest.mark.slow
def test_the_whole_text_is_compiled_if_the_tree_shaken_one_fails(project, tmp_path, monkeypatch):
    header = "namespace c10 { __device__ inline int needed() { return 7; } }"
    source = "template <int> __global__ void k(int* x) { *x = c10::needed(); } auto used = k<1>;"
    Mini(project, header).build(source, lazy=True)
    bundle = read_bundle(str(project.root / "ext.so"))
    (wanted,) = all_kernels(bundle, [Arch(8, 0)])
    shaken, whole = bundle.source(wanted.digest).passes["compute_80"].texts
    assert "struct Unused" in bundle.text(whole)
    assert "struct Unused" not in bundle.text(shaken)

    texts = {tuple(whole): bundle.text(whole)}
    texts[tuple(shaken)] = bundle.text(shaken).replace("int needed", "int lost")
    monkeypatch.setattr(bundle, "text", lambda chunks: texts[tuple(chunks)])
    context = current_context()
    tools = find_tools(bundle.source(wanted.digest), [], context.settings, context.environment)
    runner = CommandRunner(str(tmp_path), os.environ, threads=1)
    [(_, fatbin)] = compile_kernels(bundle, [wanted], tools, tmp_path, runner)
    assert fatbin
    assert [Path(argv[0]).name for argv in runner.result.commands].count("cicc") == 2


@pytest.mark.slow
def test_a_lazy_wheel_says_what_it_needs_and_is_not_taken_for_another(project):
    project.copy_in("demo")

    def build(*settings, ok=True):
        argv = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", "-o", "dist"]
        argv += [f"-C{setting}" for setting in settings]
        return run(argv, ok=ok, cwd=project.root, env=project.environment())

    build("lazy=true")
    (wheel,) = project.root.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = message_from_bytes(archive.read("demo-1.0.dist-info/METADATA"))
        record = json.loads(archive.read("demo-1.0.dist-info/cuda-build-ext.json"))
    assert metadata["Requires-External"] == "nvcc (==13.0.*)"
    assert (record["format"], record["lazy"]) == (3, True)

    tool = [sys.executable, "-m", "cuda_build_ext"]
    assert "needs CUDA 13.0" in run([*tool, "inspect", wheel])
    assert "needs a compiler at run time" in run(
        [*tool, "merge", wheel, wheel, "-o", project.root], ok=False
    )
    assert "lazy and manylinux are both set" in build("lazy=true", "manylinux=true", ok=False)
    published = (project.root / "dist").rename(project.root.parent / "published")
    digest = file_digest(published / wheel.name)
    (published / "SHA256SUMS").write_text(f"{digest}  {wheel.name}\n")
    assert "needs a compiler at run time" in build(f"prebuilt={published}")
