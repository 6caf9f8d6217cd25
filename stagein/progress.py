"""How far a run has come. Workers update it; a terminal, a notebook or Prefect shows it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from stagein.units import format_duration, format_size

_STALLED_SECONDS = 4.0
_MOST_PARTS_SHOWN = 8


@dataclass
class Bar:
    title: str
    total: int | None = None  # bytes; None for a phase that has no measure
    done: int = 0
    started: float = field(default_factory=time.monotonic)
    note: str = ""  # why it stands still, in place of a rate that no longer holds

    @property
    def status(self) -> str:
        """How much is done, how fast, and how long the rest will take."""
        if not self.total:
            return format_size(self.done) if self.done else self.note
        text = f"{format_size(self.done)} of {format_size(self.total)}"
        if self.note:
            return f"{text}, {self.note}"
        rate = self.done / max(time.monotonic() - self.started, 1e-3)
        text += f", {format_size(rate)}/s"
        if rate > 0:
            text += f", {format_duration(max(0, self.total - self.done) / rate)} left"
        return text

    def __str__(self) -> str:
        return f"{self.title}: {status}" if (status := self.status) else self.title


class Progress:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._phase = Bar("")
        self._bars: dict[int, Bar] = {}
        self._received = 0
        self._furthest: dict[str, int] = {}  # by title: a retry may take bytes back
        self.advanced_at = self._moved_at = time.monotonic()
        self._retry_deadline: float | None = None
        self.retries = 0  # of requests and of steps

    def start(self, phase: str, total: int | None = None) -> None:
        with self._mutex:
            if phase != self._phase.title:
                self._note_movement()
            self._phase = Bar(phase, total)
            self._received = 0

    def receive(self, count: int) -> None:
        """Bytes that have arrived. On a slow link they move the phase long before a piece does."""
        with self._mutex:
            self._received += count
            self._note_movement()

    def advance(self, count: int, bar: Bar | None = None) -> None:
        """A negative count takes back bytes that must be fetched again."""
        with self._mutex:
            self._phase.done += count
            if bar:
                bar.done += count
            if count > 0:
                self._note_movement()
                if bar and bar.done > self._furthest.get(bar.title, 0):
                    self._furthest[bar.title], self.advanced_at = bar.done, self._moved_at

    def count_retry(self, count: int = 1) -> None:
        with self._mutex:
            self.retries += count

    def wait_until(self, deadline: float) -> None:
        """Shows that the run is retrying, until anything moves again."""
        self._retry_deadline = deadline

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
            now, note = time.monotonic(), ""
            if self._retry_deadline:
                left = format_duration(max(0, self._retry_deadline - now))
                note = f"waiting for the source, {left} more at most"
            elif now - self._moved_at > _STALLED_SECONDS and done < (self._phase.total or 0):
                note = f"no progress for {format_duration(now - self._moved_at)}"
            parts = [replace(bar, note="waiting" if note else "") for bar in self._bars.values()]
            return replace(self._phase, done=done, note=note), parts

    def shown_bars(self) -> list[Bar]:
        """What a display draws: the first few parts, and the phase last. None between phases."""
        phase, parts = self.snapshot()
        return [*parts[:_MOST_PARTS_SHOWN], phase] if phase.title else []

    def _note_movement(self) -> None:
        self._moved_at, self._retry_deadline = time.monotonic(), None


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
