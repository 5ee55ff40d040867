"""A build has code for what the user wants, or says that it hasn't. The tools here are fakes."""

import re
from dataclasses import replace

import fakes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuda_build_ext import BuildError
from cuda_build_ext._build import added_architectures
from cuda_build_ext._build.context import BuildContext
from cuda_build_ext._build.coverage import LeftOutError, check_build, select_sources
from cuda_build_ext._environment import Environment
from cuda_build_ext._request import BuildRequest, ExtensionSpec
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.architectures import Arch, ArchList, format_list
from cuda_build_ext._toolchain.gpus import Gpu

LIST = "TORCH_CUDA_ARCH_LIST"


def machine(user_list=None, gpus="", cuda="13.0", project_list=None, **settings):
    initial = Environment({LIST: user_list or ""})
    environment = Environment({LIST: project_list or user_list or ""}, initial)
    visible = [Gpu("Fake", Arch.from_number(number)) for number in gpus.split()]
    context = BuildContext(
        environment, Settings(**settings), fakes.Transcript(), fakes.torch(), visible
    )
    vars(context)["toolkit"] = fakes.toolkit(cuda)
    return context


def extension(name="e", supported=None, **fields):
    constraints = (("", supported, ("a.cu",)),) if supported else ()
    return ExtensionSpec(name, "e.so", ("a.cu", "b.cpp"), supported_archs=constraints, **fields)


def pinned(numbers):
    return tuple(f"-gencode=arch=compute_{each},code=sm_{each}" for each in numbers.split())


def build(context, *specs, **request):
    """Decide as the pipeline does, and return the selection of each extension that is built."""
    selections, left_out = {}, {}
    for spec in specs:
        try:
            selections[spec.name] = select_sources(spec, context)
        except LeftOutError as error:
            left_out[spec.name] = error.summary
    planned = {name: selection.architectures for name, selection in selections.items()}
    check_build(BuildRequest("/", specs, **request), planned, left_out, context)
    return selections


def archs_of(context, spec):
    return format_list(build(context, spec)[spec.name].architectures["a.cu"].archs)


@pytest.mark.parametrize(
    ("context", "spec", "built"),
    [
        # The project's flags, its `archs` or its list leave the user with no code.
        (machine(gpus="90"), extension(nvcc_flags=pinned("70 80")), "8.0;9.0+PTX"),
        (machine("9.0"), extension(nvcc_flags=pinned("70 80")), "8.0;9.0"),
        (machine("12.0"), extension(archs="8.9"), "8.9;12.0"),
        (machine("9.0", project_list="7.5;8.0"), extension(), "7.5;8.0;9.0"),
        (machine(gpus="90", project_list="7.5;8.0"), extension(), "7.5;8.0;9.0+PTX"),
        (machine(gpus="75"), extension(nvcc_flags=pinned("70 80")), "7.5+PTX;8.0"),
        (machine("10.3"), extension(archs="8.0;9.0a;10.0a"), "8.0;9.0a;10.0a;10.3"),
        (machine(gpus="120", cuda="12.0"), extension(archs="8.0"), "8.0;9.0+PTX"),
        (machine("9.0"), extension(nvcc_flags=("-dlto", "-arch=sm_80")), "8.0+PTX;9.0"),
        # They have code already.
        (machine("8.6;8.9", gpus="90"), extension(archs="8.0"), "8.0"),
        (machine(gpus="120"), extension(nvcc_flags=("-arch=sm_80",)), "8.0+PTX"),
        (machine(), extension(archs="9.0a"), "9.0a"),
        # A wheel to publish is not for this machine.
        (replace(machine(gpus="90"), is_for_publishing=True), extension(archs="8.0"), "8.0"),
    ],
)
def test_pins_are_extended_to_what_the_user_wants(context, spec, built):
    vars(context).setdefault("toolkit", fakes.toolkit("13.0"))
    assert archs_of(context, spec) == built
    assert not [line for line in context.reporter.warnings if "no code" in line]


def test_a_wheel_to_publish_gets_all_of_torchs_architectures():
    context = machine(gpus="90")
    vars(context)["is_for_publishing"] = True
    assert archs_of(context, extension()) == "7.5;8.0;8.6;9.0;10.0;12.0+PTX"


@pytest.mark.parametrize(("is_projects", "built"), [(True, "8.0;9.0+PTX"), (False, "8.0")])
def test_the_setting_archs_is_extended_if_the_project_wrote_it(is_projects, built):
    context = machine(gpus="90", archs="8.0")
    vars(context)["has_projects_archs"] = is_projects
    assert archs_of(context, extension()) == built


@pytest.mark.parametrize(("driver", "built"), [("13.0", "8.0+PTX;9.0+PTX"), ("13.5", "8.0+PTX")])
def test_ptx_covers_a_gpu_only_if_its_driver_is_new_enough(driver, built):
    context = machine(cuda="13.5")
    context.known_gpus.append(Gpu("Fake", Arch(9, 0), fakes.toolkit(driver).release))
    assert archs_of(context, extension(archs="8.0+PTX")) == built


def test_a_docker_images_list_leaves_gaps_in_one_line_and_breaks_nothing():
    context = machine("5.2 7.5 8.0 9.0 12.0+PTX", cuda="12.0")
    assert archs_of(context, extension(nvcc_flags=pinned("80"))) == "8.0;9.0"
    assert context.reporter.warnings == [
        "no code in e for 5.2;7.5, as the project pins it to 8.0; "
        "nor for 12.0, as nvcc 12.0 can't build it for that"
    ]
    with pytest.raises(BuildError, match=r"(?s)no code for 7\.5.*under strict"):
        build(machine("7.5 8.0", strict=True), extension(archs="8.0"))


def test_a_list_with_a_mistake_gives_way_to_the_gpus_if_the_project_has_pins():
    context = machine("banana", gpus="90")
    assert archs_of(context, extension(archs="8.0")) == "8.0;9.0+PTX"
    assert "ignoring TORCH_CUDA_ARCH_LIST: 'banana'" in context.reporter.text


@pytest.mark.parametrize(
    ("context", "spec", "says"),
    [
        (machine(gpus="75"), extension(archs="8.0"), r"on Fake \(7\.5\)\n.*pins it to 8\.0"),
        (machine("12.0"), extension(archs="9.0a"), r"on 12\.0 \(from TORCH_CUDA_ARCH_LIST\)"),
        (machine("8.6"), extension(supported=">=8.9"), r"e: .*8\.6, as it supports only >=8\.9"),
        (machine(force_archs="7.5"), extension(archs="8.0"), "name it with --arch"),
        (machine("10.0", cuda="12.8"), extension(supported="10.0f"), r"nvcc 12\.8 can't build"),
        (machine(cuda="12.0"), extension(supported="12.0a"), "builds for by default"),
    ],
)
def test_a_build_that_would_run_nowhere_is_an_error(context, spec, says):
    with pytest.raises(BuildError, match=f"(?s)no kernel of this build would run.*{says}"):
        build(context, spec)
    build(context, replace(spec, optional=True))
    build(context, spec, is_partial=True, has_other_kernels=True)


@pytest.mark.parametrize(
    ("context", "supported", "built"),
    [
        (machine("7.5;8.6;9.0;12.0+PTX"), ">=8.0,<10.0", "8.6;9.0"),
        (machine("8.6;9.0+PTX;10.0;10.3"), "9.0a;10.0a", "9.0a;10.0a"),
        (machine("10.0;10.3;12.0"), "10.0f", "10.0f"),
        (machine("8.6;8.9"), "8.0", "8.0"),
        (machine("8.0;9.0"), ">=8.0;9.0a", "8.0;9.0a"),
        (machine("9.0+PTX"), ">=8.0;9.0a", "9.0+PTX;9.0a"),  # later GPUs need the plain PTX
        (machine("9.0a"), ">=8.0", "9.0a"),
        (machine(gpus="86 90"), "9.0a", "9.0a"),
        (machine(force_archs="9.0+PTX"), "9.0a", "9.0a"),
        (machine(), ">=8.9", "8.9;9.0;10.0;12.0+PTX"),  # torch serves 8.9 with its 8.6
        (machine(), "10.0a;10.3a;13.0a", "10.0a;10.3a"),
    ],
)
def test_a_source_gets_the_wanted_architectures_that_it_supports(context, supported, built):
    assert archs_of(context, extension(supported=supported)) == built
    assert context.reporter.warnings == []


def test_code_for_one_chip_is_no_use_to_a_gpu_that_is_newer_than_nvcc():
    specs = extension("any", ">=8.0"), extension("hopper", "9.0a")
    assert list(build(machine(gpus="120", cuda="12.0"), *specs)) == ["any"]


def test_a_constraint_narrows_the_projects_own_list():
    spec = extension(supported=">=8.9;9.0a", archs="8.0;9.0")
    assert archs_of(machine("12.0"), spec) == "9.0a;12.0"


def test_sources_are_left_out_with_one_line_and_macros_say_what_is_left():
    table = (
        ("csrc/sm90/*", "9.0a", ("sm90/a.cu", "sm90/b.cpp")),
        ("csrc/**/fp8*.cu", ">=8.9", ("fp8.cu", "sm90/a.cu")),
    )
    sources = ("main.cpp", "any.cu", "fp8.cu", "sm90/a.cu", "sm90/b.cpp")
    context = machine("8.0;12.0")
    (selection,) = build(context, ExtensionSpec("e", "", sources, supported_archs=table)).values()
    assert selection.spec.sources == ("main.cpp", "any.cu", "fp8.cu")
    assert [macro.removeprefix("-DCUDA_BUILD_EXT_") for macro in selection.spec.macros] == [
        *("SM_80=1", "SM_120=1", "HAS_CSRC_SM90=0", "HAS_CSRC_FP8_CU=1")
    ]
    (line,) = (line for line in context.reporter.lines if "sm90" in line)
    assert "leaving out sm90/a.cu and 1 more of e: no code for 8.0;12.0" in line


@pytest.mark.parametrize(
    ("gpus", "strict", "dispensable"),
    [
        ("", False, "9.0;12.0+PTX"),
        ("90", False, "12.0+PTX"),
        ("86", False, "9.0;12.0+PTX"),
        ("", True, ""),
    ],
)
def test_only_an_added_architecture_that_no_gpu_needs_may_fail(gpus, strict, dispensable):
    context = machine("8.0;9.0;12.0+PTX", gpus, strict=strict)
    chosen = build(context, extension(archs="8.0"))["e"].architectures["a.cu"]
    assert format_list(added_architectures.dispensable(chosen, context)) == dispensable


# The property. It has rules of its own for what runs where, and reads nvcc's flags as text.

CHIPS = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]
PLAIN = [f"{major}.{minor}" for major, minor in CHIPS]
VARIANTS = ["9.0a", "10.0a", "10.0f", "12.0a", "12.0f"]
CONSTRAINTS = {
    None: lambda gpu: True,
    ">=8.0": lambda gpu: gpu >= (8, 0),
    ">=8.9": lambda gpu: gpu >= (8, 9),
    ">=8.0,<10.0": lambda gpu: (8, 0) <= gpu < (10, 0),
    "9.0a": lambda gpu: gpu == (9, 0),
    "9.0a;10.0f": lambda gpu: gpu == (9, 0) or gpu[0] == 10,
    "<8.6;12.0a": lambda gpu: gpu < (8, 6) or gpu == (12, 0),
}
items = st.sampled_from([*PLAIN, *PLAIN, *VARIANTS, "8.0+PTX", "9.0+PTX"])
lists = st.none() | st.lists(items, min_size=1, max_size=3).map(";".join)
sources = st.tuples(lists, st.booleans(), st.sampled_from(list(CONSTRAINTS)))


def flags_run_on(flags, gpu):
    for kind, major, minor, suffix in re.findall(
        r"[=\[,](sm|compute)_(\d+)(\d)([af]?)(?=$|\]| )", " ".join(flags)
    ):
        built = (int(major), int(minor))
        if built == gpu or (built < gpu and suffix != "a" and built[0] == gpu[0]):
            return True
        if built < gpu and kind == "compute" and not suffix:
            return True
    return False


def as_flags(text):
    flags = []
    for arch in ArchList.parse(text).archs:
        flags += pinned(arch.number)
        if arch.ptx:
            flags.append(f"-gencode=arch=compute_{arch.number},code=compute_{arch.number}")
    return tuple(flags)


@settings(max_examples=600)
@given(
    extensions=st.lists(sources, min_size=1, max_size=3),
    user_list=lists,
    project_list=st.none() | lists,
    gpus=st.lists(st.sampled_from(CHIPS), max_size=2),
    cuda=st.sampled_from(["12.0", "12.8", "13.0", "13.0"]),
    is_forced=st.booleans(),
)
def test_no_build_lacks_a_wanted_architecture_in_silence(
    extensions, user_list, project_list, gpus, cuda, is_forced
):
    numbers = " ".join(f"{major}{minor}" for major, minor in gpus)
    forced = user_list if is_forced else None
    context = machine(user_list, numbers, cuda, project_list, force_archs=forced)
    specs = []
    for number, (pins, is_declared, supported) in enumerate(extensions):
        fields = {"archs": pins} if is_declared or not pins else {"nvcc_flags": as_flags(pins)}
        specs.append(extension(f"ext{number}", supported, **fields))
    try:
        selections = build(context, *specs)
    except BuildError as error:
        assert error.fix
        return

    wanted = [arch.capability for arch in ArchList.parse(user_list).archs] if user_list else gpus
    anything_runs = not wanted
    for spec, (pins, _, supported) in zip(specs, extensions, strict=True):
        selection = selections.get(spec.name)
        flags = selection.architectures["a.cu"].flags if selection else ()
        for arch in selection.architectures["a.cu"].archs if selection else ():
            assert arch.with_ptx(False) in context.toolkit.archs
            assert CONSTRAINTS[supported](arch.capability)
        about = rf"(?:no code in|leaving out) {spec.name}\b|dropping"
        said = " ".join(line for line in context.reporter.lines if re.search(about, line))
        named = set(re.findall(r"[\d.]+", " ".join(re.findall(r"(?:for|dropping) (\S+)", said))))
        for gpu in wanted:
            if flags_run_on(flags, gpu) and CONSTRAINTS[supported](gpu):
                anything_runs = True
                continue
            assert "{}.{}".format(*gpu) in named, context.reporter.text
            # And it had a reason, of which this test knows the simple ones.
            lowest = min(ArchList.parse(pins or project_list or "2.0").archs)
            is_plain = not supported or supported.startswith(">")
            can_build = Arch(*gpu) in context.toolkit.archs and is_plain and not lowest.suffix
            assert not (can_build and CONSTRAINTS[supported](gpu) and lowest.capability <= gpu)
    assert anything_runs
