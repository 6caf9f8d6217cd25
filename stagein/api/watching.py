"""Shows a call's progress: to a function of the caller's, or as bars in a notebook."""

import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from stagein.paths import printable
from stagein.progress import Progress, progress_scope
from stagein.runtime.threads import repeating

if TYPE_CHECKING:
    from stagein.api.keywords import Watcher

_REFRESH_SECONDS = 0.5
_NOTHING = {"text/html": "", "text/plain": ""}


@contextmanager
def watched(watcher: "Watcher") -> Iterator[None]:
    """Shows the progress of the work inside. With None, that is only in a notebook."""
    with progress_scope() as progress:
        if callable(watcher):

            def tell() -> None:
                if (phase := progress.snapshot()[0]).title:
                    watcher(phase)

            with repeating(tell, _REFRESH_SECONDS):
                yield
            tell()
        elif watcher is not False and _is_in_notebook():
            with _notebook_bars(progress):
                yield
        else:
            yield


def _is_in_notebook() -> bool:
    """IPython is never imported for this: a notebook has done that. A terminal's has no kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def _notebook_bars(progress: Progress) -> Iterator[None]:
    """Draws in one output of the cell, and empties it at the end.

    It is plain HTML, since rich's live display needs ipywidgets, which many kernels lack.
    """
    output = sys.modules["IPython.display"].display(_NOTHING, raw=True, display_id=True)
    draw = partial(output.update, raw=True)
    try:
        with repeating(lambda: draw(_drawing(progress)), _REFRESH_SECONDS):
            yield
    finally:
        draw(_NOTHING)


def _drawing(progress: Progress) -> dict[str, str]:
    """The bars by MIME type, of which a notebook shows the best that it can."""
    bars, rows = progress.shown_bars(), ""
    for bar in bars:
        extent = f' max="{bar.total}" value="{bar.done}"' if bar.total else ""
        cells = html.escape(printable(bar.title)), f"<progress{extent}></progress>", bar.status
        rows += "<tr>" + "".join(f'<td style="text-align:left">{c}</td>' for c in cells) + "</tr>"
    text = printable("\n".join(map(str, bars)))
    return {"text/html": f"<table>{rows}</table>", "text/plain": text}
