"""Make the reporter for standard error, or for another stream."""

from __future__ import annotations

import os
import sys
from typing import IO

from .reporter import Reporter, write_message


def reporter_for(
    *, verbose: bool, quiet: bool, tools: bool = True, stream: IO[str] | None = None
) -> Reporter:
    target = stream or sys.stderr
    is_open = not getattr(target, "closed", False)
    is_terminal = not quiet and is_open and getattr(target, "isatty", bool)()
    can_redraw = is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
    lead = "\r" if stream and is_terminal else ""  # over the spinner that pip draws meanwhile
    return Reporter(
        lambda text: write_message(lead + text, stream),
        verbose=verbose,
        quiet=quiet,
        tools=tools,
        terminal=target if can_redraw else None,
    )
