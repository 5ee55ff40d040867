"""Import torch once for a whole `install`, however often the installer runs a setup.py.

The installer starts a new Python for a project's metadata, and another for its wheel. If setup.py
needs torch, each of those hands its command to a server that has imported torch, and waits. The
server runs the command in a fork of itself, so no run sees what another has changed.

The server imports nothing else that a project could want another release of.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from .. import _environment

_SERVER_SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from cuda_build_ext._run import torch_server
del sys.path[0]
torch_server.serve(int(sys.argv[2]), is_eager=sys.argv[3] == "True")
"""
_IMPORT_HOOK = Path(__file__).with_name("site") / "import_hook.py"
_STREAMS = [0, 1, 2]
_ACCEPTED = b"!"


# In the process of `install`.


@contextlib.contextmanager
def running(address: str, variables: Mapping[str, str], *, is_eager: bool) -> Iterator[None]:
    """Run a server at this path during the block. Without one, each process imports torch itself.

    An eager server imports torch at once, while the installer starts. Another waits for a client.
    """
    server = _start(address, variables, is_eager) if sys.platform == "linux" else None
    if server is None:
        yield
        return
    with server:
        try:
            yield
        finally:
            server.kill()


def _start(
    address: str, variables: Mapping[str, str], is_eager: bool
) -> subprocess.Popen[bytes] | None:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:  # the path is too long for a socket
            return None
        listener.listen()
        arguments = [Path(__file__).parents[2], listener.fileno(), is_eager]
        return subprocess.Popen(
            [sys.executable, "-c", _SERVER_SCRIPT, *map(str, arguments)],
            cwd=os.path.dirname(address),
            env={name: variables[name] for name in variables.keys() - {_environment.RUN_VARIABLE}},
            stdin=subprocess.PIPE,  # its end tells the server that `install` was killed
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )


# In a process that the installer has started.


def hand_over(address: str) -> None:
    """Have the server run this process's command, and exit with its status. Return if it won't."""
    if sys.platform != "linux":
        return
    request = {
        "prefix": sys.prefix,
        "orig_argv": sys.orig_argv,
        "argv": sys.argv,
        "path": sys.path,
        "directory": os.getcwd(),
        "variables": dict(os.environ),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"\0"], _STREAMS)
            connection.sendall(json.dumps(request).encode())
            connection.shutdown(socket.SHUT_WR)
            if connection.recv(1) != _ACCEPTED:
                return
        except OSError:  # there is no server, or its torch can't be imported
            return
        status = connection.makefile("rb").read()  # this ends when the fork has exited
    if not status:
        print("error: the build's process was killed", file=sys.stderr, flush=True)
    os._exit(status[0] if status else 1)


# In the server.


def serve(descriptor: int, *, is_eager: bool) -> None:
    """Import torch, and fork for each client of this listening socket."""
    listener = socket.socket(fileno=descriptor)
    if not is_eager:
        _wait_for_a_client(listener)
    gc.disable()  # an import makes many objects and little garbage
    importlib.import_module("torch")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, _collect_children)
    while True:
        _wait_for_a_client(listener)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            sys.exit(_serve_one(connection))
        connection.close()


def _wait_for_a_client(listener: socket.socket) -> None:
    ready, _, _ = select.select([listener, sys.stdin], [], [])
    if sys.stdin in ready:
        sys.exit()


def _collect_children(_number: int, _frame: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve_one(connection: socket.socket) -> int:
    """Run a client's command in this fork, unless that would give it other modules."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(_STREAMS))
    with connection.makefile("rb") as file:
        request = json.load(file)
    if request["prefix"] != sys.prefix or _would_import_others(request["path"]):
        return 0
    connection.sendall(_ACCEPTED)
    client = connection.detach()  # it stays open until this process has exited
    _become(request, streams)
    status = _run_command()
    os.write(client, bytes([status]))
    return status


def _would_import_others(path: list[str]) -> bool:
    """Return whether a client's `sys.path` has its own copy of a module that is imported here."""
    added = [entry for entry in path if entry not in sys.path]
    return any(PathFinder.find_spec(name, added) for name in list(sys.modules) if "." not in name)


def _become(request: dict[str, Any], streams: list[int]) -> None:
    """Give this process the streams, the directory, the variables and the arguments of a client."""
    for descriptor, received in zip(_STREAMS, streams, strict=True):
        os.dup2(received, descriptor)
        os.close(received)
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["variables"])
    _environment.set_initial_environment(request["variables"])
    sys.orig_argv, sys.argv, sys.path[:] = request["orig_argv"], request["argv"], request["path"]


def _run_command() -> int:
    """Do as Python does with `sys.orig_argv`: a script's path from pip, or `-c` from uv."""
    try:
        runpy.run_path(str(_IMPORT_HOOK))["install"]()
        if sys.argv[0] == "-c":
            sys.path.insert(0, "")
            exec(sys.orig_argv[sys.orig_argv.index("-c") + 1], {"__name__": "__main__"})
        else:
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) % 256
        print(error.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0
