"""The live bar. Only a build on a terminal imports this, and with it rich."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .._console.reporter import Reporter, encodable
from .progress import State, clock, summary

_MAX_ROWS = 8


@contextlib.contextmanager
def live_bar(reporter: Reporter) -> Iterator[Callable[[State], None]]:
    console = Console(file=reporter.terminal)

    def write(text: str) -> None:
        console.print(Text.from_ansi(encodable(text, console.file).rstrip("\n")), soft_wrap=True)

    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with live, reporter.diverted(write):
        console.show_cursor()  # a build that is killed couldn't restore it
        yield lambda state: live.update(_picture(state, console), refresh=True)


def _picture(state: State, console: Console) -> Group:
    top = Table.grid(padding=(0, 1))
    top.add_column(width=24)  # with no colours, rich draws only the finished part
    top.add_column(no_wrap=True, overflow="crop")
    top.add_row(ProgressBar(1, state.fraction, width=24), Text(summary(state)))
    rows = []
    room = max(10, console.width - 10)
    for label, seconds in state.running[:_MAX_ROWS]:
        shown = label if len(label) <= room else f"...{label[3 - room :]}"
        text = encodable(f"{clock(seconds):>6}  {shown}", console.file)
        rows.append(Text(text, style="dim", no_wrap=True, overflow="crop"))
    if len(state.running) > _MAX_ROWS:
        rows.append(Text(f"        and {len(state.running) - _MAX_ROWS} more", style="dim"))
    return Group(top, *rows)
