"""What a build shows of its progress: on a terminal, in a log, and in a timeline."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess
from types import SimpleNamespace

import pytest
from fakes import Transcript
from projects import function

from cuda_build_ext._build import progress
from cuda_build_ext._build.scheduler.step import Step, StepResult

COLOUR = re.compile(rb"\x1b\[[\d;]*[34]\d[\d;]*m")


def on_a_terminal(project, **variables):
    """Build with a pseudo-terminal for output, and return the bytes that were sent to it."""
    usual = {"CUDA_BUILD_EXT_VERBOSE": None, "CUDA_BUILD_EXT_CACHE": 0, "NO_COLOR": None}
    environment = project.environment(
        **{**usual, "TERM": "xterm-256color", "COLUMNS": 80, **variables}
    )
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        project.command(), cwd=project.root, env=environment, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    # Reading fails once the build has closed its end.
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert process.wait() == 0, shown
    return shown


@pytest.mark.integration
def test_a_terminal_gets_a_live_bar_with_the_running_steps(project):
    project.cuda()
    shown = on_a_terminal(project)
    assert re.search(rb"\d/\d steps, 0:\d\d", shown)
    assert re.search(rb"0:\d\d  a\.cu", shown)
    assert COLOUR.search(shown)
    plain = on_a_terminal(project, NO_COLOR=1)
    assert b" steps, 0:" in plain
    assert not COLOUR.search(plain)
    assert b"\x1b" not in on_a_terminal(project, TERM="dumb")


@pytest.mark.integration
def test_a_log_gets_plain_lines_a_summary_and_a_timeline(project):
    project.cuda().write("b.cpp", function(2, "other"))
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'])")
    output = project.build(
        CUDA_BUILD_EXT_VERBOSE=None, CUDA_BUILD_EXT_TIMELINE="t.json", MAX_JOBS=2
    )
    assert "\x1b" not in output
    assert re.search(
        r"2 compiled, 0 from the cache, in [\d.]+ s\n.*slowest: .*a\.cu [\d.]+ s", output
    )
    events = json.loads((project.root / "t.json").read_text())["traceEvents"]
    assert {each["name"].split(" (")[0] for each in events} == {"a.cu", "b.cpp", "link ext"}
    assert {each["tid"] for each in events} <= {1, 2}
    for row in (1, 2):
        spans = [(each["ts"], each["ts"] + each["dur"]) for each in events if each["tid"] == row]
        for (_, end), (next_start, _) in itertools.pairwise(spans):
            assert end <= next_start + 1


def test_the_heartbeat_comes_only_after_silence(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    transcript = Transcript()
    scheduler = SimpleNamespace(steps=[Step("a.cu", print, started=1000)], jobs=1, remote_jobs=0)
    with progress.showing(scheduler, transcript, "ext") as tick:
        for _ in range(70):
            now[0] += 1
            tick()
    assert transcript.lines[1:] == [
        f"cuda-build-ext: 0/1 steps, {time}; running a.cu\n" for time in ("0:30", "1:00")
    ]


def test_the_time_left_follows_the_pace_the_jobs_and_the_longest_chain():
    done = Step("done", print, result=StepResult(seconds=10))
    waiting = [Step(str(n), print) for n in range(4)]
    assert progress.measure(waiting, 2, 0, 10).left is None
    assert progress.measure([done, *waiting], 2, 0, 10).left == 20
    last = Step("last", print, (waiting[0],), weight=0.5)
    assert progress.measure([done, *waiting, last], 16, 0, 10).left == 15
