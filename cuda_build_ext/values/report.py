"""Where a build's messages go."""

from __future__ import annotations

import sys
from collections.abc import Callable

from .errors import BuildError


def write_message(text: str) -> None:
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    sys.stderr.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stderr.flush()


class Reporter:
    """Says each thing once, however many extensions it applies to."""

    def __init__(
        self,
        write: Callable[[str], object],
        *,
        verbose: bool = False,
        quiet: bool = False,
        tools: bool = True,
    ) -> None:
        self._write = write
        self._verbose = verbose
        self._quiet = quiet
        self._shows_tools = tools
        self._said: set[str] = set()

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
            self._write(f"cuda-build-ext: {message}\n")
