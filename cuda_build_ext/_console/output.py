"""Where a front's messages go."""

from __future__ import annotations

import sys
from typing import IO

from .reporter import Reporter, write_message


def reporter_for(
    *, verbose: bool, quiet: bool, tools: bool = True, stream: IO[str] | None = None
) -> Reporter:
    target = stream or sys.stderr
    is_terminal = not quiet and getattr(target, "isatty", bool)()
    lead = "\r" if stream and is_terminal else ""  # over the spinner that pip draws meanwhile
    return Reporter(
        lambda text: write_message(lead + text, stream),
        verbose=verbose,
        quiet=quiet,
        tools=tools,
        terminal=target if is_terminal else None,
    )
