"""Which architectures a build gets from its flags, lists, GPUs and toolkit."""

import subprocess
import sys

import fakes
import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import architectures_in, clean_environment

from cuda_build_ext import BuildError
from cuda_build_ext._environment import Environment
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.architecture_choice import ArchitectureChooser, Lists, SourceNeeds
from cuda_build_ext._toolchain.architecture_resolver import ArchitectureResolver
from cuda_build_ext._toolchain.architectures import Arch, format_list
from cuda_build_ext._toolchain.gpus import Gpu

PORTABLE = "7.5;8.0;8.6;9.0;10.0;12.0+PTX"


def make_resolver(cuda="13.0", gpus=(), strict=False, torch=None):
    visible = [Gpu("a GPU", Arch.from_number(number)) for number in gpus]
    return ArchitectureResolver(
        fakes.toolkit(cuda), torch or fakes.torch(), lambda: visible, fakes.Transcript(), strict
    )


def choose(resolver, flags="", user_list=None, project_list=None, **settings):
    initial = Environment({"TORCH_CUDA_ARCH_LIST": user_list} if user_list else {})
    environment = (
        Environment({"TORCH_CUDA_ARCH_LIST": project_list}, initial) if project_list else initial
    )
    lists = Lists.read(environment, Settings(**settings))
    return ArchitectureChooser(resolver, lists).choose(SourceNeeds(tuple(flags.split())))


def chosen(*arguments, **keywords):
    return format_list(choose(*arguments, **keywords).archs)


def test_flags_beat_the_users_list_which_beats_the_gpus():
    resolver = make_resolver(gpus=["89", "80", "89"])
    assert chosen(resolver, "-arch=sm_90", "8.6") == "9.0+PTX"
    assert chosen(resolver, "-O3", "8.6") == "8.6"
    assert chosen(resolver) == "8.0;8.9+PTX"
    assert chosen(resolver, user_list="native") == "8.0;8.9+PTX"


def test_flags_that_merely_contain_the_letters_arch_choose_nothing():
    flags = "-I/home/research/inc -Xcompiler -march=native"
    assert chosen(make_resolver(), flags, "8.6;9.0") == "8.6;9.0"


def test_with_no_gpu_a_build_gets_those_of_torchs_architectures_that_nvcc_has():
    assert chosen(make_resolver()) == PORTABLE
    newer_torch = fakes.torch("12.8", "70 80 90 120")
    assert chosen(make_resolver("12.0", torch=newer_torch)) == "7.0;8.0;9.0+PTX"


@pytest.mark.parametrize(
    ("cuda", "typed", "built"),
    [
        ("13.0", "all-major", "7.5;8.0;9.0;10.0;11.0;12.0+PTX"),
        ("13.0", "all", "7.5;8.0;8.6;8.7;8.8;8.9;9.0;10.0;10.3;11.0;12.0+PTX;12.1"),
        ("12.8", "Blackwell", "10.0;12.0+PTX"),
    ],
)
def test_a_keyword_or_family_means_what_this_nvcc_has(cuda, typed, built):
    assert chosen(make_resolver(cuda), user_list=typed) == built


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("7.0", "removed in CUDA 13.0.*no architecture is left"),
        ("8.5", "does not exist"),
        ("8.0a", "does not exist"),
        ("99.0", "newer than nvcc 13.0"),
        ("cpu", "not a GPU architecture"),
        ("native", "needs a GPU"),
    ],
)
def test_the_error_for_a_list_names_its_origin(typed, message):
    with pytest.raises(BuildError, match=f"TORCH_CUDA_ARCH_LIST.*{message}"):
        chosen(make_resolver(), user_list=typed)


@given(st.text() | st.text("0123456789.,;+ afsm_PTX()"))
def test_any_text_gives_architectures_or_a_clear_error(text):
    try:
        answer = chosen(make_resolver(), user_list=text)
    except BuildError as error:
        answer = error.summary
    assert answer


@pytest.mark.parametrize(
    ("flags", "passed_on"),
    [
        (
            "-gencode arch=compute_70,code=sm_70 -gencode arch=compute_80,code=sm_80",
            "-gencode arch=compute_80,code=sm_80",
        ),
        (
            "--generate-code=arch=compute_70,code=[sm_70,sm_80]",
            "-gencode=arch=compute_80,code=[sm_80]",
        ),
        # These leave nothing, so the user's list counts.
        ("-arch=compute_50", "-gencode=arch=compute_86,code=sm_86"),
        ("--gpu-architecture sm_60", "-gencode=arch=compute_86,code=sm_86"),
        ("-arch=compute_70 -code=sm_70", "-gencode=arch=compute_86,code=sm_86"),
    ],
)
def test_a_removed_architecture_is_dropped_with_a_warning(flags, passed_on):
    resolver = make_resolver()
    assert " ".join(choose(resolver, flags, "8.6").flags) == passed_on
    assert len(resolver.reporter.warnings) == 1
    with pytest.raises(BuildError, match="removed in CUDA 13"):
        chosen(make_resolver(strict=True), flags, "8.6")


@pytest.mark.parametrize(
    ("typed", "built"),
    [
        ("3.7+PTX;7.0;7.5;8.0", "7.5+PTX;8.0"),
        ("Volta;9.0a", "9.0+PTX;9.0a"),
        ("7.0+PTX;7.5;9.0+PTX", "7.5+PTX;9.0+PTX"),  # the GPUs of 8.x relied on it
        ("7.0+PTX;8.0;9.0+PTX", "8.0;9.0+PTX"),
        ("7.0;8.0", "8.0"),
    ],
)
def test_the_ptx_of_a_removed_architecture_moves_if_a_gpu_needs_it(typed, built):
    assert chosen(make_resolver(), user_list=typed) == built


def test_an_architecture_in_flags_that_nvcc_never_had_is_an_error():
    with pytest.raises(BuildError, match=r"12\.0 is newer than nvcc 12\.0"):
        chosen(make_resolver("12.0"), "-arch=sm_80 -gencode=arch=compute_120,code=sm_120")


@pytest.mark.parametrize(
    ("cuda", "typed", "since", "instead"),
    [
        ("13.0", "10.7", "13.4", "10.3"),
        ("13.0", "Rubin", "13.4", "10.3"),
        ("12.9", "11.0a", "13.0", "10.3"),
        ("12.8", "10.0f", "12.9", "10.0"),
    ],
)
def test_a_later_architecture_with_a_lower_number_names_its_cuda(cuda, typed, since, instead):
    with pytest.raises(BuildError, match=rf"(?s)a newer CUDA \({since} or.*use {instead}\+PTX"):
        chosen(make_resolver(cuda), user_list=typed)


def test_native_in_flags_is_ignored_with_no_gpu():
    assert chosen(make_resolver(), "-arch=native", "8.6") == "8.6"
    assert chosen(make_resolver(gpus=["90"]), "-arch=native", "8.6") == "8.6;9.0+PTX"


@pytest.mark.parametrize(
    ("cuda", "gpu", "built"),
    [("12.0", "120", "9.0+PTX"), ("13.0", "107", "10.3+PTX"), ("12.8", "103", "10.0+PTX")],
)
def test_a_gpu_newer_than_the_toolkit_gets_ptx_and_a_warning(cuda, gpu, built):
    resolver = make_resolver(cuda, [gpu])
    assert chosen(resolver) == built
    assert len(resolver.reporter.warnings) == 1


def test_a_gpu_older_than_the_toolkit_is_an_error():
    with pytest.raises(BuildError, match="no architecture is left"):
        chosen(make_resolver(gpus=["70"]))


@pytest.mark.parametrize(
    ("cuda", "gpu", "built"), [("12.9", "110", "10.1+PTX"), ("13.0", "101", "11.0+PTX")]
)
def test_thor_is_built_under_the_number_that_nvcc_knows(cuda, gpu, built):
    assert chosen(make_resolver(cuda, [gpu])) == built


def gencode(*numbers):
    return " ".join(f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers)


@pytest.mark.parametrize(
    ("flags", "forced", "built"),
    [
        ("", "9.0", "9.0"),
        ("-arch=compute_50", "8.0;9.0+PTX", "8.0;9.0+PTX"),
        (gencode(80, "90a"), "9.0+PTX", "9.0a"),
        (gencode(80, "90a"), "10.0", "10.0"),
        ("-arch=sm_90a", "8.0;9.0", "9.0a"),
        ("-arch=sm_100f", "10.3", "10.3f"),
        ("-arch=sm_80", "9.0a", "9.0a"),
        (gencode(80, 130), "7.5;8.6", "8.6"),
        # The source's kernels may not compile for these, so it keeps its lowest.
        ("-arch=sm_90a", "8.0", "9.0a"),
        ("-arch=sm_90a", "10.0", "9.0a"),
        ("-arch=sm_100f", "12.0", "10.0f"),
        (gencode(80, 90), "7.5", "8.0"),
    ],
)
def test_forced_architectures_replace_the_projects_where_they_can(flags, forced, built):
    assert chosen(make_resolver(), flags, force_archs=forced) == built


def test_a_projects_list_with_no_architecture_left_gives_way_to_the_users():
    resolver = make_resolver()
    assert chosen(resolver, "", "9.0", "6.0;7.0+PTX") == "9.0"
    (warning,) = resolver.reporter.warnings
    assert "the project's TORCH_CUDA_ARCH_LIST: 6.0;7.0+PTX is removed" in warning


@pytest.mark.integration
def test_the_user_gets_code_though_setup_py_overwrites_the_list(project):
    preamble = "import os; os.environ['TORCH_CUDA_ARCH_LIST'] = '7.0;7.5'"
    project.cuda().setup("CUDAExtension('ext', ['a.cu'])", preamble=preamble)
    project.build(TORCH_CUDA_ARCH_LIST="9.0")
    assert architectures_in(project.library()) == {"sm_75", "sm_90"}


@pytest.mark.integration
def test_nvcc_accepts_flags_from_which_an_architecture_was_removed(project):
    flags = ["-arch=sm_70", "-gencode", "arch=compute_86,code=sm_86"]
    project.cuda(extra_compile_args=flags).build()
    assert architectures_in(project.library()) == {"sm_80", "sm_86", "ptx_86"}


@pytest.mark.integration
def test_nvcc_accepts_a_family_variant_beside_its_plain_architecture(project):
    project.cuda().build(TORCH_CUDA_ARCH_LIST="10.0+PTX;10.0f;9.0a")
    built = {name.rstrip("f") for name in architectures_in(project.library())}
    assert built == {"sm_100", "ptx_100", "sm_90a"}


@pytest.mark.integration
def test_no_gpu_and_no_list_gives_a_portable_build(project):
    project.cuda().build(TORCH_CUDA_ARCH_LIST=None)
    machine_code = {f"sm_{number}" for number in (75, 80, 86, 90, 100, 120)}
    assert architectures_in(project.library()) == {*machine_code, "ptx_120"}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "printed", "status"),
    [([], f"{PORTABLE}\n", 0), (["7.0", "sm_86,80"], "8.0;8.6\n", 0), (["8,6"], "", 1)],
)
def test_the_archs_command_prints_only_the_list_on_stdout(arguments, printed, status):
    argv = [sys.executable, "-m", "cuda_build_ext", "archs", *arguments]
    done = subprocess.run(
        argv, capture_output=True, text=True, env=clean_environment(), check=False
    )
    assert (done.stdout, done.returncode) == (printed, status)
    assert done.stderr
    assert "Traceback" not in done.stderr
