"""Progress bars for a terminal."""

import threading

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stagein.cli.display import harmless
from stagein.progress import Progress

_REFRESH_SECONDS = 0.25


def show_bars(progress: Progress, ended: threading.Event) -> None:
    console = Console(stderr=True, highlight=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while True:
            live.update(_table(progress), refresh=True)
            if ended.wait(_REFRESH_SECONDS) or not progress.snapshot()[0].title:
                return


def _table(progress: Progress) -> Table:
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(ratio=3, no_wrap=True, overflow="ellipsis")
    table.add_column(ratio=1)
    table.add_column(min_width=45, no_wrap=True)
    bars = progress.shown_bars()
    for bar in bars:
        style = "bold" if bar is bars[-1] else ""
        title = Text(harmless(bar.title).replace("\n", " "), style=style)
        table.add_row(title, ProgressBar(bar.total, bar.done), Text(bar.status))
    return table
