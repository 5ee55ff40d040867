"""The scheduler, with real workers. Steps wait for one another's files, so nothing is timed."""

import contextlib
import os
import select
import signal
import sys
from functools import partial
from pathlib import Path

import fakes
import psutil
import pytest
from projects import HAS_FAST_PATH, run

import cuda_build_ext
from cuda_build_ext._build.compile import _run_nvcc
from cuda_build_ext._build.scheduler.queue import Budget, Scheduler
from cuda_build_ext._build.scheduler.step import Step, run_command
from cuda_build_ext._build.scheduler.task import Task
from cuda_build_ext._build.scheduler.worker import Workers
from cuda_build_ext._errors import BuildTimeoutError, MachineError, MemoryLimitError
from cuda_build_ext._toolchain import resources
from cuda_build_ext._toolchain.resources import Resources

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="other platforms use torch's builder"
)
GIB = 1024**3


def shell(name, script=":", *after, **properties):
    """Make a step that notes its start and its process id, and then runs a script."""
    argv = ["sh", "-c", f"echo {name} >> starts; echo $$ > {name}.pid; {script}"]
    return Step(name, partial(run_command, argv), after, **properties)


def until(name):
    """Return a script that waits until a file has contents."""
    return f"for n in $(seq 3000); do [ -s {name} ] && exit 0; sleep 0.02; done; exit 1"


@pytest.fixture
def schedule(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def make(cpus, memory=100 * GIB, **overrides):
            workers = Workers()
            cleanup.callback(workers.close)
            budget = Budget(Resources(cpus, memory), **overrides)
            scheduler = Scheduler(workers, budget, fakes.Transcript())
            task = Task("task", root=str(tmp_path), variables=dict(os.environ))
            scheduler.tasks.append(task)
            scheduler.submit = partial(scheduler.add, task=task)
            cleanup.callback(lambda: scheduler.cancel(scheduler.steps))
            return scheduler

        yield make


def finished_steps(scheduler, tick=lambda: None):
    """Yield each step as it finishes, until none is left or a task has an error."""
    while any(step.result is None for step in scheduler.steps):
        if step := scheduler.next_finished():
            yield step
        scheduler.enforce_limits()
        tick()
        for task in scheduler.tasks:
            if task.error:
                raise task.error


def finish(scheduler, tick=lambda: None):
    finished = list(finished_steps(scheduler, tick))
    assert all(step.succeeded for step in finished)
    return [step.label for step in finished]


def running(scheduler):
    return [step.label for step in scheduler.steps if step.started and not step.result]


def test_the_longest_chain_starts_first(schedule):
    scheduler = schedule(1)
    head = shell("head", weight=1)
    scheduler.submit(
        [
            shell("small", weight=2),
            shell("large", weight=3),
            head,
            shell("tail", ":", head, weight=2.5),
        ]
    )
    assert finish(scheduler) == ["head", "large", "tail", "small"]


def test_a_task_keeps_its_core_for_the_step_that_it_adds_next(schedule, tmp_path):
    scheduler = schedule(1)
    scheduler.submit([shell("compile")])
    scheduler.add([shell("hang", "sleep 600")], Task("later", rank=1, root=str(tmp_path)))
    assert next(finished_steps(scheduler)).label == "compile"
    scheduler.submit([shell("link")])
    assert running(scheduler) == ["link"]
    assert next(finished_steps(scheduler)).label == "link"
    scheduler.next_finished(0)
    assert running(scheduler) == ["hang"]


def test_steps_are_admitted_by_cpus_and_by_memory(schedule):
    def started(scheduler, sizes):
        scheduler.submit([shell(f"s{n}", memory=size * GIB) for n, size in enumerate(sizes)])
        return running(scheduler)

    assert started(schedule(2), [1, 1, 1]) == ["s0", "s1"]
    assert started(schedule(64, 8 * GIB), [3, 3, 3, 1]) == ["s0", "s1", "s3"]
    assert started(schedule(4, GIB), [3, 3]) == ["s0"]
    assert started(schedule(1, GIB, jobs=3), [3, 3, 3, 3]) == ["s0", "s1", "s2"]


@pytest.mark.parametrize(
    ("machine", "sources", "threads"),
    [
        ({"cpus": 16}, 1, [6]),
        ({"cpus": 8}, 3, [2, 3, 3]),
        ({"cpus": 2}, 2, [1, 1]),
        ({"cpus": 64, "memory": 8 * GIB}, 1, [2]),
        ({"cpus": 16, "jobs": 2}, 1, [2]),
        ({"cpus": 1, "jobs": 2, "threads": 5}, 2, [5, 5]),
    ],
)
def test_idle_cores_become_threads(machine, sources, threads, schedule, tmp_path):
    scheduler = schedule(**machine)
    action = partial(_run_nvcc, str(tmp_path), True, ["echo"])
    steps = [Step("nvcc", action, memory=3 * GIB, max_threads=6) for _ in range(sources)]
    scheduler.submit(steps)
    assert len(running(scheduler)) == sources
    finish(scheduler)
    assert [step.result.output for step in steps] == [f"--threads {n}\n" for n in threads]


def test_steps_are_added_and_cancelled_while_others_run(schedule, tmp_path):
    scheduler = schedule(3)
    fails, doomed = shell("fails", f"({until('doomed.pid')}); exit 1"), shell("doomed", "sleep 600")
    never = shell("never", ":", fails)
    scheduler.submit([shell("patient", until("replacement.pid")), fails, doomed, never])
    for step in finished_steps(scheduler):
        if step is fails:
            process = psutil.Process(int((tmp_path / "doomed.pid").read_text()))
            scheduler.cancel([doomed, never])
            scheduler.submit([shell("replacement")])
    assert {step.label: step.succeeded for step in scheduler.steps} == {
        "patient": True,
        "fails": False,
        "replacement": True,
    }
    assert sorted((tmp_path / "starts").read_text().split()) == [
        "doomed",
        "fails",
        "patient",
        "replacement",
    ]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert process.status() == psutil.STATUS_ZOMBIE


def is_stopped(pid):
    """A shell that is stopped inside vfork waits for its child, and only the child shows as stopped."""
    process = psutil.Process(pid)
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(each.status() == "stopped" for each in (process, *process.children()))
    return False


@pytest.mark.parametrize(("free", "starts"), [(200 * 1024**2, 1), (0, 2)], ids=["low", "exhausted"])
def test_low_memory_pauses_the_newest_step_and_ends_it_only_as_a_last_resort(
    free, starts, schedule, tmp_path, monkeypatch
):
    scheduler = schedule(2)
    scheduler.submit([shell("old", until("go"), weight=2), shell("new", until("go"))])
    pid = tmp_path / "new.pid"

    def tick():
        if (tmp_path / "go").exists() or not (pid.exists() and pid.read_text()):
            return
        monkeypatch.setattr(resources, "available", lambda: Resources(2, free))
        was_ended = running(scheduler) == ["old"]
        if was_ended or (free and is_stopped(int(pid.read_text()))):
            (tmp_path / "go").write_text("now")

    assert finish(scheduler, tick) == ["old", "new"]
    assert sorted((tmp_path / "starts").read_text().split()) == ["new"] * starts + ["old"]


def test_a_step_that_is_paused_while_it_sends_its_result_ends(schedule, tmp_path, monkeypatch):
    scheduler = schedule(2)
    noisy = shell("noisy", f"({until('print')}); seq 1000000")  # far more than a socket holds
    scheduler.submit([shell("old", until("go"), weight=2), noisy])
    worker = scheduler._running[noisy]

    def once_it_is_sending():
        monkeypatch.undo()
        (tmp_path / "print").write_text("now")
        assert select.select([worker.channel], [], [], 60)[0]
        return Resources(2, 0)

    monkeypatch.setattr(resources, "available", once_it_is_sending)
    worker.channel.settimeout(20)  # in place of a hang, the step counts as killed
    for _ in finished_steps(scheduler):
        (tmp_path / "go").write_text("now")
    assert noisy.result.output.endswith("\n1000000\n")
    assert sorted((tmp_path / "starts").read_text().split()) == ["noisy", "old"]


def test_a_killed_step_runs_again_with_nothing_beside_it(schedule, tmp_path):
    scheduler = schedule(2)
    victim = shell("victim", "mkdir once 2>/dev/null && kill -9 $$; test -e other.done")
    scheduler.submit(
        [victim, shell("other", f"({until('victim.pid')}); sleep 0.3; touch other.done")]
    )
    assert finish(scheduler) == ["other", "victim"]


def test_a_watchdog_that_is_killed_is_named_and_leaves_no_compiler(schedule):
    scheduler = schedule(1)
    scheduler.submit([shell("first", until("never")), shell("second")])
    watchdog = scheduler._workers._watchdog.process
    watchdog.send_signal(signal.SIGKILL)
    scheduler.cancel(scheduler.steps[:1])
    with pytest.raises(MachineError, match="the process that starts the compilers has ended"):
        finish(scheduler)


def further_task(scheduler, **properties):
    first = scheduler.tasks[0]
    task = Task(
        "further", len(scheduler.tasks), root=first.root, variables=first.variables, **properties
    )
    scheduler.tasks.append(task)
    return task


def test_an_older_task_goes_first(schedule):
    scheduler = schedule(1)
    scheduler.submit([shell("first")])
    scheduler.add([shell("heavy", weight=9)], further_task(scheduler))
    scheduler.submit([shell("light")])
    assert finish(scheduler) == ["first", "light", "heavy"]


def test_a_timeout_does_not_count_the_wait_for_other_tasks(schedule, tmp_path):
    scheduler = schedule(1)
    scheduler.submit([shell("other", "sleep 0.5")])
    other, task = scheduler.steps[0], further_task(scheduler, timeout=0.2)
    scheduler.add([shell("hangs", "sleep 600")], task)
    with pytest.raises(BuildTimeoutError, match="still running: hangs"):
        finish(scheduler)
    assert other.succeeded


def test_a_task_is_not_charged_for_the_time_that_its_result_lies_unread(schedule):
    scheduler = schedule(1)
    task = further_task(scheduler, timeout=1000)
    scheduler.add([shell("quick")], task)
    (step,) = scheduler.steps
    assert select.select([scheduler._running[step].channel], [], [], 60)[0]
    task.started = step.started = scheduler._last_look = step.started - 2000
    scheduler.enforce_limits()
    assert task.error is None


def holds_memory(name, megabytes, until_file):
    code = f"import os, time; held = b'x' * ({megabytes} << 20)\nwhile not os.path.exists('{until_file}'): time.sleep(0.02)"
    return shell(name, f'exec {sys.executable} -I -S -c "{code}"')


def test_a_step_that_passes_the_memory_limit_ends_its_task(schedule, tmp_path):
    scheduler = schedule(2)
    task = further_task(scheduler, memory_limit=100 << 20)
    scheduler.add([holds_memory("hog", 150, "never")], task)
    with pytest.raises(MemoryLimitError, match=r"100 MiB\n.* hog"):
        finish(scheduler)
    hog = psutil.Process(int((tmp_path / "hog.pid").read_text()))
    scheduler.remove(task)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert hog.status() == psutil.STATUS_ZOMBIE


def test_steps_that_pass_the_memory_limit_only_together_take_turns(schedule, tmp_path):
    scheduler = schedule(2)
    task = further_task(scheduler, memory_limit=200 << 20)
    scheduler.add([holds_memory("one", 100, "go"), holds_memory("two", 100, "go")], task)

    def tick():
        if task.is_serial:
            assert len(running(scheduler)) <= 1
            (tmp_path / "go").touch()

    assert sorted(finish(scheduler, tick)) == ["one", "two"]


IMPORT_AND_LIST_PACKAGES = """
import importlib, sys
sys.path += sys.argv[1:3]
for name in sys.argv[3:]:
    importlib.import_module(name)
print(*{name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names)
"""


def test_workers_import_only_the_standard_library_and_this_package():
    """A worker has no site-packages, and each import would delay the first compile."""
    modules = ["_build.scheduler.watchdog", "_build.compile", "_build.link", "_build.launcher"]
    if HAS_FAST_PATH:
        modules.append("_fastpath.steps")
    # With our dependencies in reach, an import that guards against their absence is caught too.
    directories = [Path(package.__file__).parents[1] for package in (cuda_build_ext, psutil)]
    python = [sys.executable, "-I", "-S", "-c", IMPORT_AND_LIST_PACKAGES, *directories]
    packages = run([*python, *(f"cuda_build_ext.{name}" for name in modules)]).split()
    assert sorted(packages) == ["__main__", "cuda_build_ext"]
