"""`cuda-build-ext warm`, and what `inspect` says of deferred kernels."""

import json
import shutil
from pathlib import Path

import pytest
from lazy_programs import Program

pytestmark = pytest.mark.integration
NEVER = {"CUDA_BUILD_EXT_COMPILE": "never"}


def deferred_in(program):
    (library,) = json.loads(program.command("inspect", "--json", program.library))["libraries"]
    return library["deferred"]


def test_a_list_from_one_machine_warms_another_and_the_package_then_moves(program, tmp_path):
    program.call("scale3", "launch_count", FAKE_CUDA_GPUS="86", **NEVER)
    listed = tmp_path / "kernels.txt"
    program.command("warm", program.library, "--export", listed)
    assert listed.read_text().splitlines()[1:] == ["8.6 _Z5countv", "8.6 _Z5scaleILi3EEvPf"]

    shutil.rmtree(program.cache)
    program.command("warm", Path(program.library).parent, "--list", listed)
    moved = Path(program.library).parent.rename(tmp_path / "moved")
    there = Program(str(moved / "ext.so"), program.fake_runtime, tmp_path)
    used = there.call("scale3", "launch_count", "set_counter", FAKE_CUDA_GPUS="86", **NEVER)
    assert used.names == ["_Z5scaleILi3EEvPf", "_Z5countv", "counter"]


def test_all_compiles_what_it_can_and_reports_the_rest(program):
    assert deferred_in(program) == {"kernels": 10, "ready": {"8.0": 0, "9.0": 0}, "cuda": "13.0"}
    output = program.command("warm", program.library, "--all", "--arch", "9.0", ok=False)
    assert "13 is unlucky" in output
    assert program.call("gradient3", **NEVER).names == ["_Z8gradientILi3EEvPf"]
    assert deferred_in(program)["ready"]["9.0"] >= 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "earlier runs have used no kernel"),
        (["--all", "--arch", "7.5"], "was built for 8.0;9.0, and not for 7.5"),
        (["--list", "missing.txt"], "missing.txt can't be read"),
    ],
)
def test_a_request_that_can_not_be_met(program, arguments, message):
    assert message in program.command("warm", program.library, *arguments, ok=False)
