"""The forms of `supported-archs`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda_build_ext import SettingError
from cuda_build_ext._toolchain.architectures import ArchList, format_list
from cuda_build_ext._toolchain.supported_archs import SupportedArchs

GPUS = ArchList.parse("7.5 8.0 8.6 8.9 9.0 10.0 10.3 12.0").archs


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        (">=8.9", "8.9;9.0;10.0;10.3;12.0"),
        (">=8.0,<10.0", "8.0;8.6;8.9;9.0"),
        (" >= sm_80  < 10 ", "8.0;8.6;8.9;9.0"),
        (">8.6, <=10.0, !=9.0", "8.9;10.0"),
        ("==8.6", "8.6"),
        ("9.0a;10.0a", "9.0;10.0"),
        ("90a, 100f", "9.0;10.0;10.3"),
        ("8.6", "8.6;8.9"),
        ("Hopper", "9.0"),
        ("<8.0;12.0a", "7.5;12.0"),
    ],
)
def test_the_gpus_that_a_constraint_admits(text, admitted):
    assert format_list(filter(SupportedArchs.parse(text).admits, GPUS)) == admitted


@pytest.mark.parametrize(
    "text",
    [
        *["", ";", "8.0+", "8.0-9.0", "=>8.0", "=8.0", "~=8.0", ">=", ">=8.0,9.0a", ">=9.0a"],
        *[">=Ampere", ">=all", "native", "9.0+PTX", "8.0a", "9.0f", "8,6", ">=8,6", "True"],
    ],
)
def test_a_bad_constraint_gets_the_right_form(text):
    with pytest.raises(SettingError) as raised:
        SupportedArchs.parse(text)
    assert '">=8.0,<10.0"' in raised.value.fix


def test_a_range_that_is_empty_or_too_long_is_refused():
    with pytest.raises(SettingError, match="write a semicolon"):
        SupportedArchs.parse("<8.0,>=9.0")
    with pytest.raises(SettingError, match="at most 10000 characters"):
        SupportedArchs.parse(">=8.0," * 2000)


@given(st.text("0189.,; <>=!afsm_+", max_size=12))
def test_any_text_is_a_constraint_or_a_clear_error(text):
    try:
        supported = SupportedArchs.parse(text)
    except SettingError as error:
        assert error.fix
    else:
        assert supported.ranges or supported.names
