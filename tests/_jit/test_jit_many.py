"""`build_many`, and the limits on a build. A stand-in for g++ hangs or dies where a test says."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time

import fakes
import psutil
import pytest
from loads import module

from cuda_build_ext import (
    BuildResult,
    BuildTimeoutError,
    CompileError,
    MachineError,
    MemoryLimitError,
    SettingError,
    build_inline,
    build_many,
)

pytestmark = pytest.mark.integration


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Machine:
    """A temporary directory to watch, and a g++ that misbehaves for a flag such as -DHANG."""

    def __init__(self, directory, monkeypatch):
        self.temporary, self.pids = directory / "tmp", directory / "pids"
        self.temporary.mkdir()
        self.pids.touch()
        hog = (
            f"{sys.executable} -I -S -c \"import time; held = b'x' * (400 << 20); time.sleep(600)\""
        )
        body = f"""
            case "$*" in
                *-DHANG*main.cpp*) echo $$ >> {self.pids}; exec sleep 600;;
                *-DHOG*main.cpp*) echo $$ >> {self.pids}; exec {hog};;
                *-DDIE_ONCE*main.cpp*) mkdir {directory}/died 2>/dev/null && kill -9 $PPID;;
                *-DDIE*main.cpp*) kill -9 $PPID;;
            esac
            exec {shutil.which("g++")} "$@"
        """
        monkeypatch.setenv("CXX", str(fakes.script(directory / "g++", body)))
        monkeypatch.setenv("CUDA_BUILD_EXT_FAST", "0")  # one run of g++ for each source
        monkeypatch.setenv("MAX_JOBS", "2")
        monkeypatch.setattr("tempfile.tempdir", str(self.temporary))

    def wait_for_a_hang(self):
        wait_until(self.pids.read_text)

    def assert_nothing_is_left(self):
        pids = self.pids.read_text().split()
        assert pids
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        assert list(self.temporary.iterdir()) == []


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def program(source, *flags, **more):
    more = {"extra_cflags": flags, "no_implicit_headers": True, **more}
    return {"name": "m", "cpp_sources": source, **more}


def test_each_failure_has_its_type_and_stops_no_other_program(machine):
    programs = [
        program("int a;", "-DHANG", timeout=3),
        program("int b;", "-DHOG", memory_limit="300M"),
        program("int c;\nint d = oops;"),
        program("int e;", "-DDIE"),
        program("int f;", "-DDIE_ONCE"),
        program("int g;", nonsense=1),
        program("\ud800"),
        program(module(1)),
        program(module(2)),
        program(module(2)),
    ]
    outcomes = dict(build_many(programs))
    kinds = [BuildTimeoutError, MemoryLimitError, CompileError, MachineError, BuildResult]
    kinds += [SettingError, SettingError, BuildResult, BuildResult, BuildResult]
    assert [type(outcomes[position]) for position in range(len(programs))] == kinds
    assert outcomes[2].diagnostics[0][:4] == ("main.cpp", 2, 9, "error")
    assert [outcomes[position].load().value for position in (7, 8, 9)] == [1, 2, 2]
    assert [outcomes[position].cached for position in (7, 8, 9)] == [False, False, True]
    machine.assert_nothing_is_left()


def test_programs_are_read_as_they_are_needed_and_closing_stops_the_rest(machine):
    read = []

    def endless():
        yield program("int first;")
        while True:
            read.append(None)
            yield program(f"int v{len(read)};", "-DHANG")

    outcomes = build_many(endless())
    position, result = next(outcomes)
    assert position == 0 and os.path.isfile(result.path)
    machine.wait_for_a_hang()
    outcomes.close()
    assert len(read) < 5
    machine.assert_nothing_is_left()


def test_a_limit_holds_while_the_caller_works_on_a_result(machine):
    outcomes = build_many([program("int a;", "-DHANG", timeout=3), program("int b;", nonsense=1)])
    assert next(outcomes)[0] == 1
    machine.wait_for_a_hang()
    wait_until(lambda: not list(machine.temporary.iterdir()))
    assert isinstance(next(outcomes)[1], TimeoutError)
    machine.assert_nothing_is_left()


@pytest.mark.parametrize(
    "start", [lambda one: build_inline(**one), lambda one: [*build_many([one])]]
)
def test_an_interrupt_leaves_nothing(start, machine, request):
    # A test run that was started in the background ignores this signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        machine.wait_for_a_hang()
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        start(program("int a;", "-DHANG"))
    machine.assert_nothing_is_left()


def test_a_timeout_also_ends_the_wait_for_another_build(machine):
    hanging = program("int a;", "-DHANG")
    with contextlib.closing(build_many([hanging, program("", nonsense=1)])) as outcomes:
        next(outcomes)
        machine.wait_for_a_hang()
        with pytest.raises(BuildTimeoutError, match=r"timeout of 0\.3 s"):
            build_inline(**hanging, timeout=0.3)
    assert len(machine.pids.read_text().split()) == 1
    machine.assert_nothing_is_left()
