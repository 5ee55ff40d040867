"""The process that forks a build's workers, and ends them all when the build ends.

A process can't clean up after SIGKILL, so this one does it for the build. It runs as a script,
`watchdog.py BUILD_PID`, with a socket as its standard input. A message on that socket names the
module of a step's action, and carries the socket on which the step's worker is to talk. With no
socket, the module is only imported. Or the message names a temporary directory, which is removed if
the build goes away without sending `FINISHED`.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import signal
import socket
import sys
import time
import traceback
from typing import Any

FINISHED = b"."
_POLL = 0.1  # seconds
_MAX_MESSAGE = 4096  # bytes, as in the longest path


def main(build_pid: str) -> None:
    """Fork a worker for each message until the build ends, and then kill those that are left."""
    gc.disable()  # a step is short, and makes many small objects that all stay alive
    sys.path.append(__file__.rsplit(os.sep, 4)[0])  # the directory that holds this package
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the build's own process may ignore it
    control = socket.socket(fileno=0)
    control.settimeout(_POLL)
    workers: set[int] = set()
    directories: list[bytes] = []
    message = None
    try:
        # A child that the build forked may hold the socket open, so watch the parent too.
        while os.getppid() == int(build_pid) and message not in (b"", FINISHED):
            workers = {pid for pid in workers if os.waitpid(pid, os.WNOHANG)[0] == 0}
            with contextlib.suppress(TimeoutError):
                message, descriptors, _, _ = socket.recv_fds(control, _MAX_MESSAGE, 1)
                if os.path.isabs(message):
                    directories = [*filter(os.path.isdir, directories), message]
                elif message not in (b"", FINISHED):
                    importlib.import_module(message.decode())  # once, and not in every worker
                for descriptor in descriptors:
                    workers.add(_fork_worker(descriptor, control))
    finally:
        for pid in workers:
            signal_group(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if message != FINISHED:
            for directory in directories:
                shutil.rmtree(directory, ignore_errors=True)


def signal_group(pid: int, number: int) -> None:
    """Signal a worker and every compiler under it, if any of them is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _fork_worker(descriptor: int, control: socket.socket) -> int:
    """Fork a worker that runs the step that it is sent on this socket. Return its process id."""
    with socket.socket(fileno=descriptor) as channel:
        pid = os.fork()
        if pid:
            os.setpgid(pid, pid)
            with contextlib.suppress(OSError):  # the worker waits until the build has read this
                channel.sendall(pickle.dumps(pid))
            return pid
        try:
            control.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            action, runner = pickle.load(channel.makefile("rb"))
            channel.sendall(_run_step(action, runner))
        finally:
            os._exit(0)  # freeing every object first would only take time


def _run_step(action: Any, runner: Any) -> bytes:
    """Run a step's action with its `CommandRunner`, and return the pickled `StepResult`."""
    started = time.monotonic()
    try:
        os.chdir(runner.root)
        runner.result.follow_up = action(runner)
        runner.wait_for_background()
    except OSError as error:
        runner.failure(str(error))
        runner.result.is_machines_fault = True
    except Exception:
        if not runner.result.status:  # a fault in our own code, where no command has failed
            runner.failure(traceback.format_exc())
            runner.result.may_be_strategys_fault = True
    runner.result.seconds = time.monotonic() - started
    return pickle.dumps(runner.result)


if __name__ == "__main__":
    main(*sys.argv[1:])
