"""The slots that schedulers in several processes share."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

from cuda_build_ext._build.scheduler.shared_slots import SharedSlots
from cuda_build_ext._build.scheduler.step import Step

GIB = 1024**3
HOLDER = f"""
from cuda_build_ext._build.scheduler.shared_slots import SharedSlots, Step
print(SharedSlots.open(None, 4, 4 * {GIB}).acquire(Step("", print), 3), flush=True)
input()
"""


@pytest.fixture
def slots(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return SharedSlots.open(None, 4, 4 * GIB)


def test_a_step_takes_slots_for_its_threads_and_its_memory(slots):
    large, threaded = Step("", print, memory=3 * GIB), Step("", print)
    assert slots.acquire(large, 2) == 1
    assert slots.acquire(threaded, 8) == 1
    assert slots.acquire(Step("", print), 1) == 0
    slots.release(large)
    slots.release(threaded)
    assert slots.acquire(Step("", print, memory=64 * GIB), 1) == 1


def test_another_process_holds_slots_until_it_is_stopped_or_dead(slots, tmp_path):
    large = Step("", print, memory=2 * GIB)
    variables = {**os.environ, "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=variables, **pipes) as holder:
        try:
            assert holder.stdout.readline() == b"3\n"
            assert slots.acquire(large, 2) == 0
            holder.send_signal(signal.SIGSTOP)
            os.waitpid(holder.pid, os.WUNTRACED)
            assert slots.acquire(large, 2) == 1
        finally:
            holder.kill()
    slots.release(large)
    assert slots.acquire(large, 2) == 2
