"""The commands that the planner makes for an extension. No compiler runs."""

from dataclasses import replace

import fakes
import pytest

from cuda_build_ext import BuildError
from cuda_build_ext._environment import Environment
from cuda_build_ext._plan.commands import clang_arguments
from cuda_build_ext._plan.planner import Choices, Libraries, Planner
from cuda_build_ext._request import ExtensionSpec, is_cuda_source
from cuda_build_ext._toolchain.architectures import Arch, Architectures

ROOT = "/project"
TORCH = replace(
    fakes.torch(), include_dirs=("/site/torch/include",), nvcc_flags=("-D__CUDA_NO_HALF__",)
)
SM_80 = "-gencode=arch=compute_80,code=sm_80"


def plan(*sources, variables=None, found=None, torch=TORCH, arch_flag=SM_80, **fields):
    """Plan an extension with these sources and spec fields. `found` has its `Libraries`."""
    spec = ExtensionSpec("ext", "ext.so", sources, **fields)
    architectures = Architectures((Arch(8, 0),), (arch_flag,), "for a test")
    choices = Choices(
        cxx=fakes.compiler("g++"),
        cc=None if torch else fakes.compiler("gcc"),
        toolkit=fakes.toolkit("13.0") if spec.needs_toolkit else None,
        host=fakes.compiler("host-g++"),
        architectures=dict.fromkeys(filter(is_cuda_source, sources), architectures),
        libraries=found or Libraries(),
    )
    environment = Environment(variables or {})
    return Planner(ROOT, spec, choices, torch, environment, fakes.Transcript()).plan()


def command(source, **arguments):
    (only,) = plan(source, **arguments).compiles
    return only


def test_the_order_of_a_cxx_sources_flags():
    planned = command(
        "a.cpp",
        variables={"CXXFLAGS": "-DUSER"},
        base_flags=("-fPIC",),
        macros=("-DMACRO",),
        include_dirs=("include",),
        cxx_flags=("-O3",),
        late_macros=("-DLATE",),
    )
    assert planned.executable == "g++"
    assert " ".join(planned.flags) == (
        "-fPIC -DUSER -DMACRO -Iinclude -I/site/torch/include -O3 -std=c++20 -DLATE"
    )


def test_the_order_of_a_cuda_sources_flags():
    planned = command(
        "a.cu",
        variables={"NVCC_PREPEND_FLAGS": "-DFIRST", "NVCC_APPEND_FLAGS": "-DLAST"},
        nvcc_flags=("-U__CUDA_NO_HALF__",),
    )
    assert planned.executable == "/opt/cuda-13.0/bin/nvcc"
    assert " ".join(planned.flags) == (
        "-DFIRST -I/site/torch/include -D__CUDA_NO_HALF__ -Xcompiler=-fPIC -U__CUDA_NO_HALF__ "
        f"{SM_80} -DLAST -std=c++20 -ccbin host-g++"
    )


def test_the_chosen_architectures_and_host_compiler_replace_the_projects():
    planned = command("a.cu", nvcc_flags=("-arch=sm_70", "-ccbin=other-g++"))
    assert planned.flags == command("a.cu").flags


def test_nvcc_gets_only_the_last_standard():
    planned = command("a.cu", nvcc_flags=("-std=c++20", "-std=c++23"))
    assert [option.value for option in planned.options if option.name == "-std"] == ["c++23"]


def test_a_raised_standard_has_a_fallback_with_the_projects_own():
    raised = command("a.cpp", cxx_flags=("-std=c++17",))
    assert "-std=c++20" in raised.flags
    assert "-std=c++17" in raised.at_own_standard.flags
    assert command("a.cpp").at_own_standard is None


def test_paths_inside_the_project_become_relative_and_are_named_once():
    planned = command(f"{ROOT}/src/a.cpp", include_dirs=(f"{ROOT}/inc", "inc", "/other"))
    assert planned.source == "src/a.cpp"
    assert planned.flags[:2] == ("-Iinc", "-I/other")
    assert len(plan("a.cpp", f"{ROOT}/a.cpp").compiles) == 1


def test_system_includes_use_isystem_and_leave_out_usr_include():
    planned = command("a.cpp", system_includes=True, system_include_dirs=("/usr/include/",))
    assert planned.flags == ("-isystem", "/site/torch/include", "-std=c++20")


def test_flags_that_nvcc_would_mangle_go_around_it():
    planned = command("a.cu", macros=("-DLIST=1,2", "-DPLAIN=1"), nvcc_flags=("-DAT=$HOME",))
    assert set(planned.verbatim_flags) == {"-DLIST=1,2", "-DAT=$HOME"}
    assert set(planned.verbatim_flags).isdisjoint(planned.flags)
    assert "-DPLAIN=1" in planned.flags


def test_more_options_than_a_compiler_takes_are_refused():
    with pytest.raises(BuildError, match="at most 120 KiB"):
        plan("a.cpp", macros=("-DLONG=" + "x" * 130_000,))


@pytest.mark.parametrize(("language", "linker"), [(None, "gcc"), ("c++", "g++")])
def test_c_sources_link_with_the_c_compiler_unless_the_language_is_cxx(language, linker):
    planned = plan("a.c", torch=None, language=language)
    assert (planned.compiles[0].executable, planned.link.linker.path) == ("gcc", linker)


@pytest.mark.parametrize(
    ("source", "libraries", "flags"),
    [
        ("a.cpp", (), ()),
        ("a.cu", (), ("-lcudart",)),
        ("a.cu", ("cudart_static",), ("-lcudart_static",)),
    ],
)
def test_cuda_sources_link_to_one_cuda_runtime(source, libraries, flags):
    assert plan(source, libraries=libraries).link.trailing_flags == flags


def test_a_library_with_only_a_versioned_file_is_linked_by_that_name():
    found = Libraries(versioned={"cudnn": "libcudnn.so.9"})
    link = plan("a.cpp", libraries=("cudnn", "m"), found=found).link
    assert link.trailing_flags == ("-l:libcudnn.so.9", "-lm")


def test_only_relocatable_device_code_gets_a_device_link():
    assert plan("a.cu").link.device_link_flags is None
    link = plan("a.cu", "b.cu", nvcc_flags=("-rdc=true",)).link
    assert link.device_link_flags.count(SM_80) == 1
    assert "-lcudadevrt" in link.trailing_flags


def test_a_device_link_makes_machine_code_from_lto():
    lto = "-gencode=arch=compute_80,code=lto_80"
    link = plan("a.cu", nvcc_flags=("-dc", lto), arch_flag=lto).link
    assert {"-dlto", SM_80} <= set(link.device_link_flags)


def test_the_record_names_the_torch_and_the_toolkit():
    record = plan("a.cu").record
    assert (record.torch, record.toolkit, record.stable_abi) == ("2.14.1", "13.0", None)
    assert plan("a.cpp", torch=None).record is None


def test_clangd_gets_a_cuda_command_without_nvccs_own_flags():
    arguments = clang_arguments(command("a.cu", nvcc_flags=("--use_fast_math",)))
    assert {"-xcuda", "--cuda-gpu-arch=sm_80", "-std=c++20"} <= set(arguments)
    assert {"--use_fast_math", "-ccbin", SM_80}.isdisjoint(arguments)
