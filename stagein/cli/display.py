"""Logs and progress on standard error: bars at a terminal, plain lines in a pipe."""

import logging
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import TextIO

from stagein.confirmation import asking
from stagein.paths import printable
from stagein.progress import Progress
from stagein.runtime.threads import interruptibly, spawn

_QUIET_START_SECONDS = 0.3  # a quick command shows nothing
_LINE_EVERY_SECONDS = 5.0
_terminal = threading.Lock()
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """A file's name must not be able to move the cursor or set the window's title."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], printable(text))


def say(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    with suppress(OSError):  # a closed pipe, a full disk or a lost terminal changes no result
        stream.write(harmless(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage(), sys.stderr)


@contextmanager
def displaying(progress: Progress) -> Iterator[None]:
    logger, handler = logging.getLogger("stagein"), _LogLines()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    ended = threading.Event()
    thread = spawn(lambda: _show(progress, ended))
    is_attended = sys.stdin.isatty() and sys.stderr.isatty()
    try:
        with asking(partial(_ask, progress) if is_attended else None):
            yield
    finally:
        ended.set()
        wait([thread])
        logger.removeHandler(handler)


def _ask(progress: Progress, warning: str) -> bool:
    progress.start("")  # the bars leave the terminal to the question
    with _terminal:
        say(f"{warning}\nGo on? [y/N]", sys.stderr)
        return interruptibly(sys.stdin.readline).strip().lower() in ("y", "yes")


def _show(progress: Progress, ended: threading.Event) -> None:
    while not ended.wait(_QUIET_START_SECONDS):
        if not progress.snapshot()[0].title:
            continue
        if sys.stderr.isatty():
            from stagein.cli.bars import show_bars

            with _terminal:
                show_bars(progress, ended)
        else:
            _show_lines(progress, ended)


def _show_lines(progress: Progress, ended: threading.Event) -> None:
    due = time.monotonic() + 1  # an earlier rate means little
    while not ended.wait(0.5):
        phase, _ = progress.snapshot()
        if (phase.note or phase.done not in (0, phase.total)) and time.monotonic() >= due:
            say(str(phase), sys.stderr)
            due = time.monotonic() + _LINE_EVERY_SECONDS
