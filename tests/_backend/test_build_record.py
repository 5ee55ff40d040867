"""What a wheel's record says, and which torch it admits."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda_build_ext import BuildError
from cuda_build_ext._backend.merge import requirement
from cuda_build_ext._binary.build_record import BuildRecord, read_records
from cuda_build_ext._resources.import_check import mismatch
from cuda_build_ext._toolchain.torch_install import Framework

FORMAT_1 = """{"format": 1, "cxx11_abi": true, "sources": "ab", "stable_abi": null, "toolkit": "13.0",
"targets": {"demo._C": "9.0+PTX"}, "torch": "2.14.1+cu130", "torch_cuda": "13.0"}"""


def test_a_record_in_format_1_opens():
    record = BuildRecord("2.14.1+cu130", "13.0", "13.0", True, None, {"demo._C": "9.0+PTX"}, "ab")
    assert read_records(FORMAT_1) == [record] == read_records(record.to_json())
    with pytest.raises(BuildError, match="format 99"):
        read_records(FORMAT_1.replace('"format": 1', '"format": 99'))


def test_a_lazy_record_in_format_3_opens():
    (record,) = read_records(FORMAT_1.replace('"format": 1', '"format": 3, "lazy": true'))
    assert record.lazy
    assert read_records(record.to_json()) == [record]


@given(
    st.integers(0, len(FORMAT_1)),
    st.integers(0, 20),
    st.sampled_from(["", "1", "[]", "null", "{}"]),
)
def test_a_damaged_record_gives_a_record_or_a_clear_error(start, length, insert):
    with contextlib.suppress(BuildError):
        assert isinstance(
            read_records(FORMAT_1[:start] + insert + FORMAT_1[start + length :])[0].torch, str
        )


@pytest.mark.parametrize(
    ("built", "running", "says"),
    [
        ({}, ("2.14.3+cu132", "13.2", True), ""),
        ({}, ("2.1.0", "13.0", True), "this is torch 2.1.0"),
        ({}, ("2.14.1+cu126", "12.6", True), "with CUDA 12.6"),
        ({}, ("2.14.1+cpu", None, True), "with no CUDA"),
        ({}, ("2.14.1", "13.0", False), "another C++ ABI"),
        ({}, ("2.14.0.dev20260101", "13.0", True), "this is torch 2.14.0.dev"),
        ({"torch_cuda": None}, ("2.14.1+cpu", None, True), ""),
        ({"stable_abi": "2.10"}, ("3.0.0", "13.0", True), ""),
        ({"stable_abi": "2.10"}, ("2.9.1", "13.0", True), "torch 2.10 or newer"),
    ],
)
def test_which_torch_may_import_it(built, running, says):
    usual = {"torch": "2.14.1+cu130", "torch_cuda": "13.0", "cxx11_abi": True, "stable_abi": None}
    why = mismatch(usual | built, *running)
    assert says in why
    assert bool(why) == bool(says)


@pytest.mark.parametrize(
    ("version", "is_release"),
    [
        ("2.14.1+git3a0f1c2", True),
        ("2.14.1+devel", True),
        ("2.14.0a0+git3f1c2", False),
        ("2.14.0.dev20260101+cu130", False),
    ],
)
def test_a_local_label_does_not_make_a_release_a_nightly(version, is_release):
    assert Framework("torch", version, "", None, 17).is_release == is_release
    for built_for, running in ((version, "2.14.0"), ("2.14.0", version)):
        record = BuildRecord(built_for, None, None, True, None)
        assert (mismatch(vars(record), running, None, True) == "") == is_release


def test_a_build_for_the_stable_abi_lifts_the_upper_bound():
    records = [
        BuildRecord("2.8.0", None, None, True, None),
        BuildRecord("2.14.1", None, None, True, "2.10"),
    ]
    assert requirement(records) == "torch>=2.8.0.dev0,!=2.9.*"


def test_a_merged_wheel_requires_no_version_between_its_builds():
    records = [BuildRecord(torch, None, None, True, None) for torch in ("2.14.1", "2.11.0")]
    assert requirement(records) == "torch>=2.11.0.dev0,<2.15,!=2.12.*,!=2.13.*"
