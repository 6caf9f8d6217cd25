"""How far a run has come. Workers update it; a terminal or the Prefect UI looks at it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace


@dataclass
class Bar:
    title: str
    total: int | None = None  # bytes; None for a phase that has no measure
    done: int = 0
    started: float = field(default_factory=time.monotonic)


class Progress:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._phase = Bar("")
        self._bars: dict[int, Bar] = {}
        self._received = 0

    def start(self, phase: str, total: int | None = None) -> None:
        with self._mutex:
            self._phase = Bar(phase, total)
            self._received = 0

    def receive(self, count: int) -> None:
        """Bytes that have arrived. On a slow link they move the phase long before a piece does."""
        with self._mutex:
            self._received += count

    def advance(self, count: int, bar: Bar | None = None) -> None:
        """A negative count takes back bytes that must be fetched again."""
        with self._mutex:
            self._phase.done += count
            if bar:
                bar.done += count

    @contextmanager
    def bar(self, title: str, total: int | None) -> Iterator[Bar]:
        """A part of the phase, shown while it lasts."""
        bar = Bar(title, total)
        with self._mutex:
            self._bars[id(bar)] = bar
        try:
            yield bar
        finally:
            with self._mutex:
                del self._bars[id(bar)]

    def snapshot(self) -> tuple[Bar, list[Bar]]:
        """The phase, and its parts that are under way."""
        with self._mutex:
            done = max(self._phase.done, min(self._received, self._phase.total or 0))
            return replace(self._phase, done=done), [replace(bar) for bar in self._bars.values()]


_current: ContextVar[Progress] = ContextVar("progress")


@contextmanager
def progress_scope(progress: Progress | None = None) -> Iterator[Progress]:
    """Makes the work inside report to `progress`, or by default where it reports already."""
    token = _current.set(progress or current_progress())
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current_progress() -> Progress:
    return _current.get(None) or Progress()


class Tally:
    """Counts the bytes fetched."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.total = 0
        self._progress = progress or Progress()
        self._mutex = threading.Lock()

    def add(self, count: int) -> None:
        with self._mutex:
            self.total += count
        self._progress.receive(count)
