"""Where a build's messages go."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from .._model.errors import BuildError


def encodable(text: str, stream: IO[str]) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_message(text: str, stream: IO[str] | None = None) -> None:
    stream = stream or sys.stderr
    stream.write(encodable(text, stream))
    stream.flush()


class Reporter:
    """Says each thing once, however many extensions it applies to."""

    def __init__(
        self,
        write: Callable[[str], object],
        *,
        verbose: bool = False,
        quiet: bool = False,
        tools: bool = True,
        terminal: IO[str] | None = None,
    ) -> None:
        self._write = write
        self._verbose = verbose
        self._quiet = quiet
        self._shows_tools = tools
        self._said: set[str] = set()
        self.terminal = terminal  # where a live bar may be drawn
        self.last_spoke = 0.0

    @contextlib.contextmanager
    def diverted(self, write: Callable[[str], object]) -> Iterator[None]:
        usual, self._write = self._write, write
        try:
            yield
        finally:
            self._write = usual

    def detail(self, message: str) -> None:
        if self._verbose:
            self._once(message)

    def info(self, message: str) -> None:
        if self._verbose or not self._quiet:
            self._once(message)

    def notice(self, message: str) -> None:
        """Said even when quiet."""
        self._once(message)

    def warn(self, message: str) -> None:
        self._once(f"warning: {message}")

    def concern(self, problem: BuildError, *, strict: bool) -> None:
        """A problem that a build can survive: a warning, or an error under `strict`."""
        if strict:
            raise BuildError(
                problem.summary, *problem.details, "this is an error under strict", fix=problem.fix
            )
        self.warn(str(problem))

    def tool_output(self, text: str) -> None:
        if self._shows_tools and text.strip():
            self._write(text.rstrip("\n") + "\n")

    def _once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.last_spoke = time.monotonic()
            self._write(f"cuda-build-ext: {message}\n")
