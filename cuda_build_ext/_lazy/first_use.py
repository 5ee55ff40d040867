"""The program that `runtime.c` starts for a kernel that it can't find.

It runs from the library's bundle, which is its standard input. Its reply on standard output is the
directory that now has the kernel, or else an error's text, and then a zero byte.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .._environment import read_environment
from .._errors import BuildError
from .._settings import read_settings
from .._toolchain.architectures import Arch, format_list
from . import kernel_lists
from .bundle import WHOLE, Bundle, Kernel
from .kernel_store import KernelDirectory, KernelStore, file_name
from .toolkit import Tools, find_tools

_MAX_GUESSES = 12
_MEMORY_PER_GUESS = 4 * 1024**3
_MAX_COMPILER_OUTPUT = 20_000  # characters; `runtime.c` reads 64 KiB at most


def main() -> None:
    """Answer one request. The arguments are those of `start_program` in `runtime.c`."""
    caller = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends this process without a traceback
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the caller may ignore it
    # The caller's own descriptors, such as its sockets, must close when it closes them.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    library, cuda_runtime, digest, number, gpu = sys.argv[1:]
    kernel = Kernel(digest, Arch.from_number(gpu), int(number))
    try:
        bundle = Bundle(Path(sys.argv[0]).read_bytes(), library)
        _Request(bundle, kernel, cuda_runtime, caller).answer()
    except BuildError as error:
        _reply(str(error))


def _reply(text: str) -> None:
    sys.stdout.buffer.write(os.fsencode(text) + b"\0")
    sys.stdout.flush()


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # standard error may be closed
        os.write(2, os.fsencode(f"cuda-build-ext: {message}\n"))


class _Request:
    """A program's need for one kernel."""

    def __init__(self, bundle: Bundle, kernel: Kernel, cuda_runtime: str, caller: int) -> None:
        self._bundle = bundle
        self._kernel = kernel
        self._source = bundle.source(kernel.digest)
        self._cuda_runtime = cuda_runtime
        self._caller = caller
        self._environment = read_environment()
        self._settings = read_settings(self._environment)
        self._store = KernelStore(bundle, self._settings)

    def answer(self) -> None:
        """Reply with the kernel's directory, after compiling the kernel if that is necessary."""
        kernel, store = self._kernel, self._store
        if self._source.target_for(kernel.gpu) is None:
            built = format_list(sorted(target.arch for target in self._source.targets))
            raise self._error(
                f"the GPU is {kernel.gpu}, and {self._source.path} was built for {built}",
                fix=f"install its package again, with TORCH_CUDA_ARCH_LIST={kernel.gpu}",
            )
        kernel_lists.note_use(store, kernel)
        holder = store.holder_of(kernel)
        if holder:
            _reply(str(holder.path))
            return
        if self._settings.compile == "never" and store.find(kernel) is None:
            raise self._error(
                "it hasn't been compiled, and CUDA_BUILD_EXT_COMPILE is never",
                fix=f"cuda-build-ext warm {shlex.quote(self._bundle.library)}",
            )
        if store.writable is None:
            raise self._error(
                "neither the cache nor the temporary directory can be written",
                fix="set CUDA_BUILD_EXT_CACHE_DIR to a directory that can",
            )
        # This process stays in the caller's group, so that Ctrl-C ends it, and with it the work.
        work = partial(self._compile_and_reply, store.writable)
        os.waitpid(_start(work, while_alive=[self._caller, os.getpid()]), 0)

    def _compile_and_reply(self, cache: KernelDirectory) -> None:
        kernel = self._kernel
        try:
            with cache.locked(file_name(kernel)):
                fatbin = self._store.find(kernel)
                if fatbin is None:
                    tools = self._find_tools()
                    self._announce(tools)
                    self._start_guesses(cache, tools)
                    fatbin = self._compile(kernel, tools)
                cache.write(kernel, fatbin)
        except OSError as error:
            _reply(str(self._error(str(error), fix="make room, or set CUDA_BUILD_EXT_CACHE_DIR")))
        except BuildError as error:
            _reply(str(error))
        else:
            _reply(str(cache.path))

    def _find_tools(self) -> Tools:
        near = [self._bundle.library, self._cuda_runtime]
        try:
            return find_tools(self._source, near, self._settings, self._environment)
        except BuildError as error:
            raise self._error(error.summary, *error.details, fix=error.fix) from None

    def _announce(self, tools: Tools) -> None:
        from .guesses import template_name

        if self._store.warning:
            _say(f"warning: {self._store.warning}")
        kernel, source = self._kernel, self._source
        what = f"all {len(source.kernels)} kernels"
        if kernel.number != WHOLE:
            what = template_name(kernel.name_in(self._bundle))
        line = f"compiling {what} of {source.path} for {kernel.gpu}, on first use"
        if tools.version != source.nvcc_version:
            line += f", with CUDA {tools.version} in place of {source.nvcc_version}"
        _say(line)

    def _compile(self, kernel: Kernel, tools: Tools) -> bytes:
        """Return a kernel's fatbin. Raises `BuildError` with the compiler's message."""
        # Not at the top: most requests find their kernel in the cache, and must be quick.
        from .._build.scheduler.step import CommandRunner, StepFailedError
        from .compiler import compile_kernels

        variables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
        with tempfile.TemporaryDirectory(prefix="cuda-build-ext-kernel-") as directory:
            runner = CommandRunner(directory, variables, threads=1)
            try:
                [(_, fatbin)] = compile_kernels(
                    self._bundle, [kernel], tools, Path(directory), runner
                )
            except StepFailedError:
                if runner.result.was_killed:
                    raise self._error("its compiler was killed, as for lack of memory") from None
                output = runner.result.output[:_MAX_COMPILER_OUTPUT].rstrip()
                raise self._error(f"it doesn't compile:\n{output}") from None
        if self._settings.verbose:
            for remark in runner.result.remarks:
                _say(remark)
        return fatbin

    def _start_guesses(self, cache: KernelDirectory, tools: Tools) -> None:
        """Compile the kernels that are likely to be next, as far as the machine has room."""
        from .guesses import likely_next

        if self._kernel.number == WHOLE:
            return
        slots = _room_for_guesses(self._environment.get("MAX_JOBS"))
        guesses = [
            guess
            for guess in likely_next(self._bundle, self._kernel)
            if self._bundle.source(guess.digest).target_for(guess.gpu)
        ]
        for guess in guesses[:slots]:
            if self._store.find(guess) is None:
                work = partial(self._compile_guess, guess, cache, tools, slots)
                _start(work, while_alive=[self._caller], is_detached=True)

    def _compile_guess(
        self, guess: Kernel, cache: KernelDirectory, tools: Tools, slots: int
    ) -> None:
        # The slots bound the guesses of all ranks on this machine together.
        for slot in range(slots):
            with cache.locked(f"{os.uname().nodename}.{slot}", wait=False) as has_slot:
                if not has_slot:
                    continue
                with cache.locked(file_name(guess), wait=False) as is_ours:
                    if is_ours and self._store.find(guess) is None:
                        cache.write(guess, self._compile(guess, tools), is_guess=True)
                return

    def _error(self, *details: str, fix: str = "") -> BuildError:
        return BuildError(f"{self._kernel.describe(self._bundle)} can't be used", *details, fix=fix)


def _room_for_guesses(max_jobs: str | None) -> int:
    """Return how many compilers can run beside the program, and the one that it waits for."""
    from .._toolchain.resources import available_on_linux

    room = available_on_linux()
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    idle = min(room.cpus, (os.cpu_count() or 1) - running + 1)  # this process is one of the running
    if max_jobs and max_jobs.isdecimal():
        idle = min(idle, int(max_jobs) + 1)
    return max(0, min(_MAX_GUESSES, idle - 2, room.memory // _MEMORY_PER_GUESS - 1))


def _start(work: Callable[[], None], *, while_alive: list[int], is_detached: bool = False) -> int:
    """Call `work` in a forked process, and return its id.

    The process and its compilers end as soon as one of the processes in `while_alive` has. One
    that may outlast the request must be detached, so that it keeps neither its lock nor its pipes.
    """
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setsid()
        if is_detached:  # before the thread starts, which opens files of its own
            os.closerange(3, 256)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for descriptor in (1, 2):
                os.dup2(nowhere, descriptor)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # which removes temporary files
        threading.Thread(target=_watch, args=[while_alive], daemon=True).start()
        work()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _watch(pids: list[int]) -> None:
    while all(map(_is_running, pids)):
        time.sleep(0.2)
    os.killpg(0, signal.SIGTERM)


def _is_running(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b") ")[2][:1] != b"Z"  # a zombie only waits for its parent
