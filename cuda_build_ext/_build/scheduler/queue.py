"""Decide which steps run when, within the machine's CPUs and memory."""

from __future__ import annotations

import selectors
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..._environment import Environment
from ..._errors import MachineError
from ..._log import Reporter
from ..._toolchain import resources
from ..._toolchain.resources import Resources
from .step import WHOLE_PASS_MEMORY, Step
from .task import Task
from .worker import Worker, Workers, memory_in_use, wait_until_dead

if TYPE_CHECKING:
    from .shared_slots import SharedSlots  # it needs Linux

TICK = 0.1  # seconds between two looks at the limits and the free memory
_RESERVE_PER_JOB = 128 * 1024**2  # about the bytes that a compiler can allocate in that time


@dataclass(frozen=True)
class Budget:
    """The machine's resources, and the numbers of jobs and nvcc threads that the user has set."""

    resources: Resources
    jobs: int | None = None
    threads: int | None = None
    shared: SharedSlots | None = None  # set where other processes schedule steps beside us

    @classmethod
    def measure(cls, environment: Environment, jobs: int | None = None) -> Budget:
        """Return the CPUs and memory that are free now, with the user's limits."""
        count = environment.count
        return cls(resources.available(), jobs or count("MAX_JOBS"), count("NVCC_THREADS"))

    @property
    def max_jobs(self) -> int:
        return self.jobs or self.resources.cpus

    def slots(self, memory_per_pass: int = WHOLE_PASS_MEMORY) -> int:
        """Return how many compiler passes can run at once."""
        return max(1, min(self.resources.cpus, self.resources.memory // memory_per_pass))

    def nvcc_threads(self, files: int, architectures: int) -> int:
        """Return the threads to give each of `files` sources, where another builder runs nvcc."""
        if self.threads:
            return self.threads
        # A low MAX_JOBS is how people rein a build in, so it bounds the threads too.
        slots = min(self.slots(), self.max_jobs)
        return max(1, min(architectures, slots // max(files, 1)))


class Scheduler:
    """Starts each step once the steps before it have succeeded.

    The oldest task goes first, and within a task the longest chain. Steps can be added and
    cancelled while others run. A task that can't go on gets an `error`, and its owner must then
    remove its steps.
    """

    def __init__(self, workers: Workers, budget: Budget, reporter: Reporter) -> None:
        self.tasks: list[Task] = []  # those whose time is counted
        self.steps: list[Step] = []  # all that were added, and not cancelled or removed
        self.jobs = budget.max_jobs  # lowered while memory is short
        self.remote_jobs = 0  # how many steps a cluster can take, on top of `jobs`
        self._workers = workers
        self._budget = budget
        self._reporter = reporter
        self._waiting: list[Step] = []
        self._running: dict[Step, Worker] = {}  # the oldest first, including the paused ones
        self._paused: set[Step] = set()
        self._last_look = time.monotonic()  # at the limits

    def add(self, steps: Sequence[Step], task: Task) -> None:
        """Add steps, and start those that can start. List each after the steps it waits for."""
        for step in reversed(steps):
            step.task = task
            step.added = time.monotonic()
            for earlier in step.after:
                earlier.chain = max(earlier.chain, step.weight + step.chain)
        self.steps += steps
        self._queue(steps)
        self._start_steps()

    def steps_of(self, task: Task) -> list[Step]:
        """Return a task's steps, whether or not they have finished."""
        return [step for step in self.steps if step.task is task]

    def cancel(self, steps: Iterable[Step]) -> None:
        """Kill or drop those of these steps that haven't finished."""
        unfinished = {step for step in steps if step.result is None}
        workers = [self._release(step) for step in unfinished.intersection(self._running)]
        for worker in workers:
            worker.end()
        self.steps = [step for step in self.steps if step not in unfinished]
        self._waiting = [step for step in self._waiting if step not in unfinished]
        wait_until_dead(workers)

    def remove(self, task: Task) -> None:
        """Cancel a task's steps, and forget those that have finished."""
        self.cancel(self.steps_of(task))
        self.steps = [step for step in self.steps if step.task is not task]

    def next_finished(self, timeout: float = TICK) -> Step | None:
        """Return a step that has just finished, or None if none does within these seconds.

        After a step has failed, the caller must cancel the steps that wait for it.
        """
        self._start_steps()
        step = next(iter(self._answering_steps(timeout)), None)
        if step is None or not self._collect(step):
            return None
        # Steps start now, so that no core waits for the caller. But a task with no step left is
        # about to add one, such as its link, which must not wait for a later task that hangs.
        if step.succeeded and any(other.result is None for other in self.steps_of(step.task)):
            self._start_steps()
        return step

    def enforce_limits(self) -> None:
        """Act on each task's time and memory, and on the machine's. Call this at every tick."""
        self.count_time()
        limited = [worker for step, worker in self._running.items() if step.task.memory_limit]
        used = memory_in_use(limited)
        for task in self.tasks:
            running = [step for step in self._running if step.task is task]
            if task.timeout is not None and task.seconds > task.timeout:
                task.error = task.timeout_error([step.label for step in running])
            elif task.memory_limit:
                if sum(used[self._running[step]] for step in running) > task.memory_limit:
                    self._limit_memory(task, running)
        self._pause_if_memory_is_low()

    def count_time(self) -> None:
        """Add the time since the last look to each task that didn't only wait for other tasks.

        That look may be long ago, if another build or thread has kept this process busy. A step
        that ended meanwhile is not charged for the delay.
        """
        before = self._last_look
        now = self._last_look = time.monotonic()
        if len(self.tasks) == 1:
            self.tasks[0].seconds += now - max(before, self.tasks[0].started)
            return
        at_work = self._running.keys() - self._paused - set(self._answering_steps(0))
        for task in self.tasks:
            starts = [step.started for step in at_work if step.task is task]
            if starts:
                task.seconds += now - max(before, min(starts))
            elif not self._running:  # each waits for a lock, or for header work
                task.seconds += min(now - before, 2 * TICK)

    def _limit_memory(self, task: Task, running: Sequence[Step]) -> None:
        """End a task if one step passes its limit. If several do together, let them take turns.

        So the number of cores doesn't decide whether a task fits.
        """
        assert task.memory_limit is not None
        by_worker = memory_in_use([self._running[step] for step in running], exactly=True)
        used = {step: by_worker[self._running[step]] for step in running}
        if sum(used.values()) <= task.memory_limit:
            return
        largest = max(used, key=used.__getitem__)
        if used[largest] > task.memory_limit and largest.cpus == 1:
            task.error = task.memory_error(largest.label)
            return
        task.is_serial = True
        for step in used:
            if step is not largest or step.cpus > 1:
                self._restart(step)

    def _restart(self, step: Step) -> None:
        """Kill a running step, and queue it again."""
        self._release(step).end()
        self._queue([step])

    def _answering_steps(self, timeout: float) -> list[Step]:
        """Wait up to these seconds for steps whose workers have ended or are sending a result."""
        with selectors.PollSelector() as selector:
            for step, worker in self._running.items():
                selector.register(worker.channel, selectors.EVENT_READ, step)
            return [key.data for key, _ in selector.select(timeout)]

    def _queue(self, steps: Iterable[Step]) -> None:
        for step in steps:
            step.started = 0.0
            self._waiting.append(step)
        self._waiting.sort(key=lambda step: (step.task.rank, -(step.weight + step.chain)))

    def _release(self, step: Step) -> Worker:
        """Stop counting a step as running, and return its worker."""
        self._paused.discard(step)
        if self._budget.shared:
            self._budget.shared.release(step)
        return self._running.pop(step)

    def _collect(self, step: Step) -> bool:
        """Give a step its result. If it was killed, queue it again instead and return False."""
        result = self._release(step).result()
        if result.was_killed and not step.runs_alone:
            self._reporter.warn(f"{step.label} was killed, probably for memory; retrying it alone")
            step.runs_alone = True
            self.jobs = max(1, (len(self._local_steps()) + 1) // 2)
            self._queue([step])
            return False
        if self.jobs < self._budget.max_jobs and resources.available().memory > WHOLE_PASS_MEMORY:
            self.jobs += 1
        step.result = result
        return True

    def _is_remote(self, step: Step) -> bool:
        return step.is_remote and self.remote_jobs > 0

    def _local_steps(self) -> list[Step]:
        """Return the steps that are running on this machine, and aren't paused."""
        unpaused = (step for step in self._running if step not in self._paused)
        return [step for step in unpaused if not self._is_remote(step)]

    def _start_steps(self) -> None:
        """Resume and start as many steps as fit."""
        for step, worker in self._running.items():
            if step in self._paused and len(self._local_steps()) < self.jobs:
                self._paused.remove(step)
                worker.signal(signal.SIGCONT)
        ready = [step for step in self._waiting if _is_ready(step)]
        for position, step in enumerate(ready):
            if not self._may_start(step.task):
                continue
            threads = self._threads_for(step, len(ready) - position)
            if threads and self._budget.shared and not self._is_remote(step):
                threads = self._budget.shared.acquire(step, min(threads, step.max_threads or 1))
            if threads:
                self._start(step, 1 if step.task.is_serial else threads)
                continue
            is_full = not self.remote_jobs and len(self._running) >= self.jobs
            # If later steps started, one that must run alone would wait for as long as more come.
            if is_full or step.runs_alone:
                break

    def _may_start(self, task: Task) -> bool:
        if task.error is not None:
            return False
        return not (task.is_serial and any(step.task is task for step in self._running))

    def _start(self, step: Step, threads: int) -> None:
        try:
            self._running[step] = self._workers.start(step, threads)
        except MachineError as error:
            step.task.error = error
            return
        self._waiting.remove(step)
        if self._budget.jobs and self._budget.threads:
            # Someone who sets both numbers means that many jobs, of that many threads each.
            step.cpus = 1
        else:
            step.cpus = max(1, min(threads, step.max_threads))
        step.started = time.monotonic()

    def _threads_for(self, step: Step, ready_count: int) -> int:
        """Return how many threads a step may start with, or 0 if it must wait.

        The idle cores are shared among the `ready_count` steps that could start now.
        """
        if self._is_remote(step):
            remote_count = sum(map(self._is_remote, self._running))
            return 1 if remote_count < self.remote_jobs else 0
        budget = self._budget
        local = self._local_steps()
        if self._paused or any(other.runs_alone for other in (step, *local)):
            return 0 if local else 1
        busy_cpus = sum(other.cpus for other in local)
        free_memory = budget.resources.memory - sum(other.cpus * other.memory for other in local)
        threads_that_fit = free_memory // step.memory
        # A number of jobs that the user has chosen overrides our estimates of memory.
        lacks_memory = threads_that_fit < 1 and not budget.jobs
        if local and (busy_cpus >= self.jobs or lacks_memory):
            return 0
        if budget.threads:
            return budget.threads
        idle_cpus = min(self.jobs, budget.resources.cpus) - busy_cpus
        share = min(idle_cpus, threads_that_fit) // ready_count
        return max(1, min(step.max_threads, share))

    def _pause_if_memory_is_low(self) -> None:
        """Pause the newest step before the kernel acts: in a container it may kill the whole build.

        A paused step keeps its work, and its memory. Only when the last running step needs that
        memory too is a paused step killed, to be started again later.
        """
        local = self._local_steps()
        if len(local) + len(self._paused) < 2:
            return
        if resources.available().memory > len(local) * _RESERVE_PER_JOB:
            return
        if len(local) > 1:
            self._paused.add(local[-1])
            self._running[local[-1]].signal(signal.SIGSTOP)
            self.jobs = len(local) - 1
            noun = "job" if self.jobs == 1 else "jobs"
            self._reporter.warn(f"memory is running out; going on with {self.jobs} {noun}")
        else:
            self._restart(max(self._paused, key=lambda step: step.started))


def _is_ready(step: Step) -> bool:
    return all(earlier.succeeded for earlier in step.after)
