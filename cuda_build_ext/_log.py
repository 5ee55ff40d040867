"""Print a build's messages, or hand them to an application's `logging` handlers."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from ._errors import BuildError

_LOGGER = logging.getLogger("cuda_build_ext")
_PREFIX = "cuda-build-ext: "


def escape_unencodable(text: str, stream: IO[str]) -> str:
    """Return the text with an escape for each character that the stream can't encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_message(text: str, stream: IO[str] | None = None) -> None:
    """Write to a stream, by default standard error. If it is closed or full, drop the text."""
    stream = stream or sys.stderr
    if stream is None:  # the process was started with no standard error
        return
    try:
        stream.write(escape_unencodable(text, stream))
        stream.flush()
    except (OSError, ValueError):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            _discard_unwritten(stream)


def _discard_unwritten(stream: IO[str]) -> None:
    """Flush a stream's buffer into /dev/null.

    Otherwise Python would fail to flush standard error at exit, and exit with status 120.
    """
    descriptor = stream.fileno()
    with open(os.dup(descriptor), "wb") as original, open(os.devnull, "wb") as null:
        is_inheritable = os.get_inheritable(descriptor)
        os.dup2(null.fileno(), descriptor)
        try:
            stream.flush()
        finally:
            os.dup2(original.fileno(), descriptor, is_inheritable)


class Reporter:
    """Prints a build's messages. Each is printed once, however many extensions it applies to.

    A handler on the logger `cuda_build_ext` takes the place of printing, and that logger's level
    then takes the place of `verbose` and `quiet`.
    """

    def __init__(
        self,
        write: Callable[[str], object],
        *,
        verbose: bool = False,
        quiet: bool = False,
        tools: bool = True,
        terminal: IO[str] | None = None,
        screen: IO[str] | None = None,
        write_tool_output: Callable[[str], object] | None = None,
    ) -> None:
        self._write = write
        self._write_tool_output = write_tool_output  # if that has another place than messages
        self._verbose = verbose
        self._quiet = quiet
        self._shows_tool_output = tools
        self._seen: set[str] = set()
        # The stream on which a progress bar may be drawn, if there is one.
        self.terminal = None if _LOGGER.handlers else terminal
        # The stream on which one line may be written over and over: a terminal or a notebook.
        self.screen = None if _LOGGER.handlers else screen
        self.edit: Callable[[str], str] = str  # applied to each message, and to tools' output
        self.last_message_time = 0.0  # by time.monotonic()

    @contextlib.contextmanager
    def redirected(self, write: Callable[[str], object]) -> Iterator[None]:
        """Print through another function inside this block."""
        original = self._write
        self._write = write
        try:
            yield
        finally:
            self._write = original

    def detail(self, message: str) -> None:
        """Print a message only if `verbose` is on."""
        self._emit_once(logging.DEBUG, message, _PREFIX, self._verbose)

    def info(self, message: str) -> None:
        """Print a message unless the reporter is quiet."""
        self._emit_once(logging.INFO, message, _PREFIX, self._verbose or not self._quiet)

    def notice(self, message: str) -> None:
        """Print a message even if the reporter is quiet."""
        self._emit_once(logging.INFO, message, _PREFIX, True)

    def warn(self, message: str) -> None:
        """Print a warning, even if the reporter is quiet."""
        self._emit_once(logging.WARNING, message, f"{_PREFIX}warning: ", True)

    def warn_or_raise(self, problem: BuildError, *, strict: bool) -> None:
        """Warn of a problem that a build can survive, or raise it if `strict` is on."""
        if strict:
            raise BuildError(
                problem.summary, *problem.details, "this is an error under strict", fix=problem.fix
            )
        self.warn(str(problem))

    def tool_output(self, text: str) -> None:
        """Pass on what a compiler or linker printed."""
        text = self.edit(text)
        if not text.strip():
            return
        if self._write_tool_output and not _LOGGER.handlers:
            self._write_tool_output(text.rstrip("\n") + "\n")
        else:
            self._emit(logging.INFO, text.rstrip("\n"), "", self._shows_tool_output)

    def _emit_once(self, level: int, message: str, prefix: str, is_shown: bool) -> None:
        if message not in self._seen:
            self._seen.add(message)
            self._emit(level, self.edit(message), prefix, is_shown)

    def _emit(self, level: int, message: str, prefix: str, is_shown: bool) -> None:
        if _LOGGER.handlers or _root_logs_elsewhere():
            _LOGGER.log(level, "%s", message)
        if is_shown and not _LOGGER.handlers:
            self.last_message_time = time.monotonic()
            self._write(f"{prefix}{message}\n")


def _root_logs_elsewhere() -> bool:
    """Return whether the root logger has handlers, and none of them writes to the console.

    setuptools gives the root logger handlers that do, and those would repeat every message.
    """
    streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
    return bool(streams) and sys.stdout not in streams and sys.stderr not in streams


def reporter_for(
    *,
    verbose: bool,
    quiet: bool,
    tools: bool = True,
    stream: IO[str] | None = None,
    tools_to_stderr: bool = False,
    always_progress: bool = False,
) -> Reporter:
    """Make a reporter that prints to a stream, by default standard error.

    `tools` says whether to pass on what the compilers print. With `tools_to_stderr`, that goes to
    standard error even if there is a stream. With `always_progress`, even a quiet reporter has a
    line for progress.
    """
    destination = stream or sys.stderr
    is_terminal = not quiet and _is_terminal(destination)
    can_redraw = _is_terminal(destination) and os.environ.get("TERM") not in ("dumb", "unknown")
    has_screen = (can_redraw or is_notebook(destination)) and (always_progress or not quiet)
    # A given stream is the terminal that pip draws its spinner on, so write over the spinner.
    line_start = "\r" if stream and is_terminal else ""
    return Reporter(
        lambda text: write_message(line_start + text, stream),
        verbose=verbose,
        quiet=quiet,
        tools=tools,
        terminal=destination if can_redraw and not quiet else None,
        screen=destination if has_screen else None,
        write_tool_output=write_message if stream and tools_to_stderr else None,
    )


def is_notebook(stream: IO[str]) -> bool:
    """Return whether a stream leads to a cell of a Jupyter notebook."""
    return any(base.__module__.startswith("ipykernel.") for base in type(stream).__mro__)


def _is_terminal(stream: IO[str]) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # standard error is missing, replaced or closed
        return False
