"""A bar and a few lines that are redrawn in place on a terminal, below the messages."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from typing import IO

from .reporter import encodable, write_message

_BAR_WIDTH = 24
_MAX_ROWS = 8
_GREEN, _DIM, _PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"
# Wrapping is off meanwhile, as a line that wrapped would throw off the count of lines to erase.
_NO_WRAP, _WRAP, _ERASE_LINE_ABOVE = "\x1b[?7l", "\x1b[?7h", "\x1b[A\x1b[2K"


class ProgressBar:
    def __init__(self, terminal: IO[str]) -> None:
        self._terminal = terminal
        self._height = 0

    def draw(self, fraction: float, summary: str, rows: Sequence[tuple[str, str]]) -> None:
        """Replace the last picture. Each row is a time and a label."""
        green, dim, plain = ("", "", "") if os.environ.get("NO_COLOR") else (_GREEN, _DIM, _PLAIN)
        filled = round(fraction * _BAR_WIDTH)
        lines = [f"[{green}{'=' * filled:<{_BAR_WIDTH}}{plain}] {summary}"]
        room = max(10, shutil.get_terminal_size().columns - 10)
        for time, label in rows[:_MAX_ROWS]:
            label = "".join(filter(str.isprintable, encodable(label, self._terminal)))
            shown = label if len(label) <= room else f"...{label[3 - room :]}"
            lines.append(f"{dim}{time:>6}  {shown}{plain}")
        if len(rows) > _MAX_ROWS:
            lines.append(f"{dim}        and {len(rows) - _MAX_ROWS} more{plain}")
        self.replace_with(_NO_WRAP + "".join(f"{line}\n" for line in lines) + _WRAP)
        self._height = len(lines)

    def replace_with(self, text: str) -> None:
        """Erase the picture, and write text that stays."""
        write_message(f"\r{_ERASE_LINE_ABOVE * self._height}{text}", self._terminal)
        self._height = 0
