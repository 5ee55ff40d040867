"""Start, signal and wait for the processes that run steps."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import psutil

from ... import _files
from ..._errors import MachineError
from . import watchdog
from .step import CommandRunner, Step, StepResult

_DEATH_TIMEOUT = 5  # seconds; a process that is stuck in the kernel may never end


class Worker:
    """The process that runs one step. It leads the process group that the compilers are in."""

    def __init__(self, channel: socket.socket, step: Step, runner: CommandRunner) -> None:
        self.channel = channel
        self.pid: int = pickle.loads(channel.recv(64))
        channel.sendall(pickle.dumps((step.action, runner)))

    def signal(self, number: int) -> None:
        """Send a signal to the worker and its compilers."""
        watchdog.signal_group(self.pid, number)

    def result(self) -> StepResult:
        """Wait for the result. A worker that ends without one was killed."""
        # It may have been paused halfway through sending a result that the socket can't hold.
        self.signal(signal.SIGCONT)
        try:
            with self.channel.makefile("rb") as stream:
                result: StepResult = pickle.load(stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            result = StepResult(status=-signal.SIGKILL)
        self.end()
        return result

    def end(self) -> None:
        """Kill the worker, and any compiler that it left running."""
        self.signal(signal.SIGKILL)
        self.channel.close()


def memory_in_use(workers: Collection[Worker], *, exactly: bool = False) -> dict[Worker, int]:
    """Return the resident bytes of each worker, together with its compilers.

    A page that several processes share counts for each of them. With `exactly`, which is slower,
    it is divided among them.
    """
    used = dict.fromkeys(workers, 0)
    for worker, process in _processes_of(workers):
        with contextlib.suppress(psutil.Error):
            used[worker] += process.memory_full_info().pss if exactly else process.memory_info().rss
    return used


def wait_until_dead(workers: Collection[Worker]) -> None:
    """Wait for killed workers and their compilers. Until they are dead, they can write files."""
    deadline = time.monotonic() + _DEATH_TIMEOUT
    for _, process in _processes_of(workers):
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)


def _processes_of(workers: Collection[Worker]) -> Iterator[tuple[Worker, psutil.Process]]:
    """Yield each process in the group of one of these workers."""
    by_group = {worker.pid: worker for worker in workers}
    for pid in psutil.pids() if workers else ():
        try:
            found = by_group[os.getpgid(pid)], psutil.Process(pid)
        except (KeyError, OSError, psutil.Error):
            continue
        yield found


class Workers:
    """Starts workers through the watchdog, which is itself started for the first of them."""

    def __init__(self) -> None:
        self._watchdog: _Watchdog | None = None

    def prepare(self, modules: Iterable[str], variables: Mapping[str, str]) -> None:
        """Have the watchdog start now, and import these modules for every worker to come."""
        with contextlib.suppress(OSError):  # the first step will say what is wrong
            if self._watchdog is None:
                self._watchdog = _Watchdog(variables)
            for module in modules:
                self._watchdog.send(module)

    def start(self, step: Step, threads: int) -> Worker:
        """Start a worker that runs this step with this many threads."""
        function = step.action.func if isinstance(step.action, partial) else step.action
        runner = CommandRunner(step.task.root, step.task.variables, threads)
        with contextlib.ExitStack() as on_failure:
            try:
                if self._watchdog is None:
                    self._watchdog = _Watchdog(step.task.variables)
                channel = on_failure.enter_context(self._watchdog.fork(function.__module__))
                worker = Worker(channel, step, runner)
            except (EOFError, OSError) as error:
                printed = self.close().splitlines()[-3:] or [str(error)]
                raise MachineError(
                    "the process that starts the compilers has ended", *filter(None, printed)
                ) from None
            on_failure.pop_all()
        return worker

    def close(self) -> str:
        """End the watchdog and every worker, and return what the watchdog printed."""
        process, self._watchdog = self._watchdog, None
        return process.close() if process else ""


class _Watchdog:
    """The build's end of the process that `watchdog.py` runs in."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._directories: list[str] = []  # the temporary ones that it has been told of
        self._control, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # With -I and -S it starts quickly, and nothing that the user has installed can affect it.
        python = [sys.executable, "-I", "-S", f"-Xutf8={sys.flags.utf8_mode}"]
        with its_end:
            self.process = subprocess.Popen(
                [*python, watchdog.__file__, str(os.getpid())],
                env=variables,
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # it must outlive a signal to our process group
            )

    def send(self, text: str) -> None:
        """Name a module for it to import, or a directory for it to clean up."""
        self._control.send(os.fsencode(text), socket.MSG_NOSIGNAL)

    def fork(self, module: str) -> socket.socket:
        """Have it fork a worker that has imported this module. Return the socket to that worker."""
        known, self._directories = self._directories, _files.live_directories()
        for directory in self._directories:
            if directory not in known:
                self.send(directory)
        channel, workers_end = socket.socketpair()
        with workers_end:
            try:
                socket.send_fds(self._control, [module.encode()], [workers_end.fileno()])
            except OSError:
                channel.close()
                raise
        return channel

    def close(self) -> str:
        """End it, and return what it printed."""
        with contextlib.suppress(OSError), self._control:
            self._control.send(watchdog.FINISHED, socket.MSG_NOSIGNAL)
        _, printed = self.process.communicate()
        return printed.decode(errors="replace")
