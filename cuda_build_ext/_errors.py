"""The errors that users see. Each says what was found, why it can't work, and what to type."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple


class Diagnostic(NamedTuple):
    """One error, warning or note from a compiler or linker."""

    file: str | None
    line: int | None
    column: int | None
    severity: str
    message: str

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return ": ".join(filter(None, (place, self.severity, self.message)))


def for_command_prompt(fix: str) -> str:
    """Respell the `export` and `unset` commands in a piece of advice for Windows' prompt."""

    def unset(found: re.Match[str]) -> str:
        commands = " & ".join(f'set "{name}="' for name in found[1].split())
        return f"{commands} & " if found[2] else commands

    fix = re.sub(r"\bunset((?: [A-Z_]{2,}\b)+)(; )?", unset, fix)
    return re.sub(r"\bexport ([A-Z_]+=.*?)(?=, | && |  \(|$)", r'set "\1"', fix)


class BuildError(RuntimeError):
    """A build can't go ahead. This is the base class of the package's errors.

    It is a `RuntimeError`, which is what torch's builder raises. `str()` gives the summary, the
    details, the fix and the log, on a line each.
    """

    log = ""

    def __init__(self, summary: str, *details: str, fix: str = "") -> None:
        super().__init__(summary, *details)
        self.summary = summary
        self.details = details
        self.fix = for_command_prompt(fix) if sys.platform == "win32" else fix

    def __str__(self) -> str:
        lines = [self.summary, *self.details]
        if self.fix:
            lines.append(f"fix:  {self.fix}")
        if self.log:
            lines.append(f"log:  {self.log}")
        return "\n  ".join(lines)


class SettingError(BuildError, ValueError):
    """A setting, variable or argument has a value that can't be used."""


class NothingToVerifyError(SettingError):
    """`verify` is on, and the build has nothing to compare.

    This error ends the build even if the extension is optional.
    """


class CompileError(BuildError):
    """A compiler or the linker refused the sources."""

    def __init__(
        self,
        summary: str,
        *details: str,
        fix: str = "",
        output: str = "",
        log: str = "",
        diagnostics: tuple[Diagnostic, ...] = (),
    ) -> None:
        super().__init__(summary, *details, fix=fix)
        self.output = output
        self.log = log
        self.diagnostics = diagnostics


class BuildTimeoutError(BuildError, TimeoutError):
    """A build took longer than its `timeout`, and was stopped."""


class MemoryLimitError(BuildError):
    """A build needed more memory than its `memory_limit`, and was stopped."""


class MachineError(BuildError):
    """This machine can't build: a disk is full, a compiler was killed, or a tool is missing.

    The same sources may build elsewhere, or later.
    """
