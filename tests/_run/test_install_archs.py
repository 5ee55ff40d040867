"""Which architectures `install` builds for, and which gaps in a package fail it. All is faked."""

from types import SimpleNamespace

import fakes
import pytest

from cuda_build_ext import BuildError
from cuda_build_ext._binary.fatbin import Image
from cuda_build_ext._build.context import BuildContext
from cuda_build_ext._environment import Environment
from cuda_build_ext._run.install_archs import Coverage, Wanted, choose
from cuda_build_ext._run.installed_packages import PackageReport
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.architectures import ArchList, format_list
from cuda_build_ext._toolchain.gpus import Gpu


def archs(text):
    return ArchList.parse(text).archs if text else ()


def machine(gpus="", **variables):
    visible = [Gpu(f"GPU {arch}", arch) for arch in archs(gpus)]
    reporter = fakes.Transcript()
    return BuildContext(Environment(variables), Settings(), reporter, fakes.torch(), visible)


@pytest.fixture
def with_toolkit(monkeypatch):
    monkeypatch.setattr(BuildContext, "installed_toolkits", [fakes.toolkit("13.0")])


@pytest.mark.usefixtures("with_toolkit")
@pytest.mark.parametrize(
    ("arch", "options", "variables", "gpus", "expected", "reason"),
    [
        (None, {}, {}, "9.0", "9.0+PTX", "GPU 9.0"),
        (None, {}, {}, "8.6;12.0", "8.6;12.0+PTX", "GPU 8.6, GPU 12.0"),
        (None, {}, {"TORCH_CUDA_ARCH_LIST": "8.0 9.0"}, "9.0", "8.0;9.0", "TORCH_CUDA_ARCH_LIST"),
        (None, {}, {"TORCH_CUDA_ARCH_LIST": "6.0 8.0"}, "", "8.0", "TORCH_CUDA_ARCH_LIST"),
        (None, {}, {"TORCH_CUDA_ARCH_LIST": "nonsense"}, "9.0", "", "not a GPU architecture"),
        (None, {}, {"CUDA_BUILD_EXT_FORCE_ARCHS": "8.9"}, "9.0", "8.9", "FORCE_ARCHS"),
        (None, {"archs": "8.0"}, {}, "9.0", "8.0", "the setting archs"),
        (None, {"force-archs": "8.0"}, {}, "9.0", "8.0", "-C force-archs"),
        (None, {}, {}, "", "", "no GPU is visible"),
        ("project", {}, {"TORCH_CUDA_ARCH_LIST": "8.0"}, "9.0", "", "--arch project"),
        ("sm_86", {}, {"TORCH_CUDA_ARCH_LIST": "8.0"}, "9.0", "8.6", "--arch"),
    ],
)
def test_the_choice_and_its_message(arch, options, variables, gpus, expected, reason):
    context = machine(gpus, **variables)
    assert format_list(choose(arch, options, context).archs) == expected
    message = context.reporter.lines[-1]
    assert f"building for {expected or 'the project'}" in message and reason in message


def test_wheels_can_be_installed_with_no_toolkit(monkeypatch):
    monkeypatch.setattr(BuildContext, "installed_toolkits", [])
    context = machine("9.0")
    assert choose(None, {}, context).archs == ()
    assert choose("8.0", {}, context).archs == archs("8.0")
    assert context.reporter.lines == []
    with pytest.raises(BuildError, match="needs a CUDA toolkit"):
        choose("native", {}, context)


def libraries(text):
    """Describe libraries, which `|` separates, by their sources, which `,` separates."""
    described = {}
    for number, library in enumerate(text.split("|")):
        _, record, listed = library.rpartition("ours:")  # our own builder leaves a record
        sources = [tuple(map(Image, archs(source))) for source in listed.split(",")]
        described[f"/site/{number}.so"] = SimpleNamespace(images=sources, record=record)
    return described


def gaps(built, wanted, gpus="", was_built=True):
    """Return a package's gaps. `wanted` starts with `--arch` if it is not from a variable."""
    listed = Wanted(archs(wanted.removeprefix("--arch")), is_explicit=wanted.startswith("--arch"))
    return Coverage(libraries(built), was_built, listed, machine(gpus)).gaps()


@pytest.mark.parametrize(
    ("built", "wanted", "gpus", "errors", "warnings"),
    [
        ("8.0;9.0", "--arch 8.6;9.0", "9.0", 0, 0),
        ("8.0+PTX", "--arch 12.0", "", 0, 0),
        ("8.6", "--arch 12.0", "", 1, 0),
        ("12.0, 8.6", "--arch 12.0", "", 1, 0),  # one source didn't follow the list
        ("8.6;12.0 | 8.6", "--arch 8.6;12.0", "", 1, 0),
        ("8.0", "--arch 7.5", "", 1, 0),
        ("9.0", "--arch 7.5;9.0", "", 1, 0),
        ("7.5 | 8.0", "--arch 7.5", "", 1, 0),
        ("8.0", "--arch 8.0", "9.0", 0, 1),  # it is built for another machine
        # Kernels for newer GPUs, which the package keeps apart.
        ("8.0, 9.0a", "--arch 8.0", "", 0, 1),
        ("8.0 | 9.0a", "8.0+PTX", "8.0", 0, 1),
        ("8.0;9.0 | 9.0 | 9.0a", "--arch 8.0;9.0", "", 0, 1),
        ("8.0;12.0 | ours: 8.0", "--arch 8.0;12.0", "", 0, 1),
        ("ours: 8.0", "--arch 8.0;12.0", "", 1, 0),
        ("ours: 12.0, 8.6", "--arch 12.0", "", 1, 0),
        # A list from a variable, which may be a Docker image's.
        ("8.0;9.0", "7.5;8.0;9.0", "", 0, 1),
        ("8.0;9.0", "7.5;8.0;9.0", "7.5", 1, 0),
        ("8.0;9.0", "8.0;9.0;12.0", "9.0", 0, 1),
        ("8.0;9.0", "8.0;9.0;12.0", "", 0, 1),
        ("9.0;12.0, 8.6", "9.0;12.0", "", 2, 0),
        ("9.0a", "7.5;8.0", "", 2, 0),
        ("8.0", "8.0", "9.0", 1, 0),
        ("8.0", "", "9.0", 1, 0),
        ("8.0", "", "", 0, 0),
    ],
)
def test_which_gaps_are_errors(built, wanted, gpus, errors, warnings):
    found = [gap.is_error for gap in gaps(built, wanted, gpus)]
    assert (found.count(True), found.count(False)) == (errors, warnings)


def test_a_published_wheel_need_not_cover_all_of_a_variables_list():
    (gap,) = gaps("9.0;12.0, 9.0;10.0", "9.0;12.0", was_built=False)
    assert not gap.is_error


def test_a_gap_names_the_architecture_the_library_and_the_cause():
    (gap,) = gaps("12.0 | 12.0, 8.6", "--arch 12.0")
    assert "(12.0), in 1 of the 2 sources of 1.so" in gap.problem.summary
    assert "didn't follow the list" in str(gap.problem)
    (gap,) = gaps("8.0", "8.0", "9.0")
    assert gap.problem.fix.endswith("--arch '8.0;9.0'")


def test_the_closing_list_is_sorted_and_has_each_architecture_once():
    library = libraries("12.0;8.6, 9.0;10.0, 9.0+PTX")
    (stub,) = archs("7.5")  # nvcc's link adds one, which has no kernel
    library["/site/0.so"].images.append((Image(stub, is_empty=True),))
    report = PackageReport(None, library, [], [], was_built=True)
    assert format_list(report.archs["/site/0.so"]) == "8.6;9.0+PTX;10.0;12.0"
