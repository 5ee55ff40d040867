"""What a program sees when it uses a deferred kernel. Only the CUDA runtime is a fake."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from installers import install_toolkit
from lazy_programs import machine_code
from projects import architectures_in

from cuda_build_ext._binary.build_record import LAZY_SECTION
from cuda_build_ext._binary.elf import read_elf
from cuda_build_ext._toolchain.resources import available_on_linux

pytestmark = pytest.mark.integration
SCALE2 = "_Z5scaleILi2EEvPf"
NEVER = {"CUDA_BUILD_EXT_COMPILE": "never"}


def no_compiler(program):
    """Return the variables of a machine on which no toolkit can be found."""
    empty = program.directory / "empty"
    empty.mkdir(exist_ok=True)
    (empty / "env").symlink_to(shutil.which("env"))
    return {"PATH": empty, "CUDA_BUILD_EXT_SYSTEM_TOOLKITS": 0, "CONDA_PREFIX": None}


def test_a_kernel_is_compiled_once_and_only_if_it_is_used(program):
    first = program.call("scale2", "scale2", "launch_empty", "print_text")
    assert first.compiled == ["scale of op_fwd.cu for 9.0"]
    assert first.names == [SCALE2, SCALE2, "_Z5emptyv"]
    assert list(machine_code(first.modules[0], 90)) == [SCALE2]
    assert "\n__attribute__((global)) void in_a_string() { return; }\n" in first.text

    second = program.call("scale2", **NEVER)
    assert second.compiled == []
    assert second.modules[0].read_bytes() == first.modules[0].read_bytes()


def test_file_local_kernels_of_one_name_stay_apart(program):
    used = program.call("local_fwd", "local_bwd")
    assert used.names == ["_Z5localPf"] * 2
    assert machine_code(used.modules[0], 90) != machine_code(used.modules[1], 90)


def test_a_device_variable_has_one_copy(program):
    used = program.call("gradient2", "launch_count", "set_counter", "launch_read_count")
    alone, *sharing = used.modules
    assert len(set(sharing)) == 1
    assert alone not in sharing
    assert used.compiled[-1] == "all 5 kernels of op_bwd.cu for 9.0"


def test_each_gpu_gets_the_image_that_the_driver_would_take(program):
    used = program.call("scale2", "second_gpu", "scale2", FAKE_CUDA_GPUS="86,90")
    assert [architectures_in(module) for module in used.modules] == [{"sm_80"}, {"sm_90"}]

    refused = program.call("scale2", FAKE_CUDA_GPUS="75")
    assert refused.names == []
    assert "the GPU is 7.5, and op_fwd.cu was built for 8.0;9.0;9.0+PTX" in refused.text


def test_a_kernel_that_does_not_compile_raises_with_the_compiler_s_message(program):
    used = program.call("launch_broken", "launch_empty")
    assert re.search(r"caught: the kernel _Z6brokenILi13EEvPf of op_fwd.cu", used.text)
    assert re.search(r"op_fwd.cu\(2\): error.*13 is unlucky", used.text)
    assert used.names == ["_Z5emptyv"]  # the placeholder wasn't launched, and the program goes on


def test_processes_and_threads_share_one_compile(program):
    processes = [program.start("scale2&scale2") for _ in range(4)]
    results = [program.finish(process) for process in processes]
    assert [result.names for result in results] == [[SCALE2] * 2] * 4
    assert sum(len(result.compiled) for result in results) == 1


def test_a_killed_process_blocks_nobody_and_leaves_no_compiler(program):
    process = program.start("scale2", TMPDIR=program.directory)
    assert "on first use" in process.stdout.readline()
    helpers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert program.call("scale2").names == [SCALE2]
    assert [each for each in helpers if each.is_running() and each.status() != "zombie"] == []
    assert list(program.directory.glob("cuda-build-ext-kernel-*")) == []


def test_a_damaged_kernel_is_compiled_again(program):
    good = program.call("scale2").modules[0].read_bytes()
    (stored,) = program.cache.glob("v1/kernels/*/sm_90.?")
    stored.write_bytes(stored.read_bytes()[:-1] + b"?")
    again = program.call("scale2")
    assert len(again.compiled) == 1
    assert again.modules[0].read_bytes() == good


def test_a_damaged_bundle_is_named(program):
    section = read_elf(program.library).section_named(LAZY_SECTION)
    data = bytearray(Path(program.library).read_bytes())
    data[data.index(b"chunks/", section.offset) + 200] ^= 1
    Path(program.library).write_bytes(data)
    used = program.call("scale2", "local_bwd")
    assert re.search(r"caught: the source .* is damaged.*\n  fix:  install its package", used.text)


def test_a_missing_compiler_is_named_with_the_command_that_installs_it(program):
    used = program.call("query5", **no_compiler(program))
    assert used.names == []
    assert "it needs the compiler of CUDA 13.0, which isn't here" in used.text
    assert 'fix:  pip install "cuda-toolkit[' in used.text


def test_never_names_the_kernel_and_the_warm_that_it_advises_mends_it(program):
    missed = program.call("scale2", **NEVER)
    assert missed.names == []
    assert f"caught: the kernel {SCALE2} of op_fwd.cu can't be used" in missed.text
    assert f"fix:  cuda-build-ext warm '{program.library}'" in missed.text

    assert "1 had to be compiled" in program.command("warm", program.library)
    shutil.rmtree(program.cache)
    assert program.call("scale2", **NEVER, **no_compiler(program)).names == [SCALE2]


@pytest.mark.needs("bwrap")
def test_a_read_only_package_and_cache(program):
    program.cache.mkdir()
    (program.directory / "tmp").mkdir()
    program.prefix = ["bwrap", "--dev-bind", "/", "/"]
    for directory in (Path(program.library).parent, program.cache):
        program.prefix += ["--ro-bind", directory, directory]
    variables = {"TMPDIR": program.directory / "tmp"}
    assert len(program.call("scale2", **variables).compiled) == 1
    assert program.call("scale2", **variables, **NEVER).names == [SCALE2]
    assert "can't be written" in program.command("warm", program.library, **variables)


@pytest.mark.slow
def test_another_release_of_the_compiler_is_not_used(program, tmp_path_factory):
    nvcc = next(Path(install_toolkit("13.2", tmp_path_factory)).rglob("bin/nvcc"))
    used = program.call("scale2", **no_compiler(program), CUDA_HOME=nvcc.parent.parent)
    assert used.names == []
    assert "has another release, 13.2." in used.text


@pytest.mark.slow
def test_the_backward_kernel_is_compiled_on_a_guess(program, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1024))
    room = available_on_linux()
    if room.cpus < 3 or room.memory < 9 * 1024**3:
        pytest.skip("a CPU quota, or too little memory, leaves no room for a guess")
    process = program.start("scale2", "wait_for_a_signal", MAX_JOBS=None, FAKE_MANY_CPUS=1)
    try:
        deadline = time.monotonic() + 120
        while not program.call("gradient2", **NEVER).names:
            assert time.monotonic() < deadline
            time.sleep(1)
    finally:
        process.kill()
        process.communicate()
