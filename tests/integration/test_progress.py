import itertools
import json
import os
import pty
import re
import subprocess

import pytest
from fakes import Transcript
from projects import function

from cuda_build_ext._engine import progress
from cuda_build_ext._steps.step import Step, StepResult

COLOUR = re.compile(rb"\x1b\[[\d;]*[34]\d[\d;]*m")


def on_a_terminal(project, **variables):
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
    with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert process.wait() == 0, shown
    return shown


def test_a_terminal_gets_a_live_bar_with_the_running_steps(project):
    project.cuda()
    shown = on_a_terminal(project)
    assert re.search(rb"\d/6 steps, 0:\d\d", shown)
    assert b"a.cu (front end)" in shown
    assert COLOUR.search(shown)
    plain = on_a_terminal(project, NO_COLOR=1)
    assert b"/6 steps" in plain
    assert not COLOUR.search(plain)
    assert b"\x1b" not in on_a_terminal(project, TERM="dumb")


def test_a_log_gets_plain_lines_a_summary_and_a_timeline(project):
    project.cuda().write("b.cpp", function(2, "other"))
    project.setup("CUDAExtension('ext', ['a.cu', 'b.cpp'])")
    output = project.build(
        CUDA_BUILD_EXT_VERBOSE=None, CUDA_BUILD_EXT_TIMELINE="t.json", MAX_JOBS=2
    )
    assert "\x1b" not in output
    assert re.search(
        r"2 compiled, 0 from the cache, in [\d.]+ s\n.*slowest: a.cu [\d.]+ s, b.cpp", output
    )
    events = json.loads((project.root / "t.json").read_text())["traceEvents"]
    assert {"a.cu (compute_80)", "b.cpp", "link ext"} < {each["name"] for each in events}
    assert {each["tid"] for each in events} <= {1, 2}
    for lane in (1, 2):
        spans = [(each["ts"], each["ts"] + each["dur"]) for each in events if each["tid"] == lane]
        assert all(a[1] <= b[0] + 1 for a, b in itertools.pairwise(spans))


def test_the_heartbeat_comes_only_after_silence(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    transcript = Transcript()
    with progress.showing(
        [Step("a.cu", print, started=1000)], 1, transcript, is_dumb=False
    ) as tick:
        for _ in range(70):
            now[0] += 1
            tick()
    assert transcript.lines == [
        f"cuda-build-ext: 0/1 steps, {time}; running a.cu\n" for time in ("0:30", "1:00")
    ]


def test_the_time_left_follows_the_pace_the_jobs_and_the_longest_chain():
    done = Step("done", print, result=StepResult(seconds=10))
    waiting = [Step(str(n), print) for n in range(4)]
    assert progress.state_of(waiting, 2, 0, 10).left is None
    assert progress.state_of([done, *waiting], 2, 0, 10).left == 20
    last = Step("last", print, (waiting[0],), weight=0.5)
    assert progress.state_of([done, *waiting, last], 16, 0, 10).left == 15
