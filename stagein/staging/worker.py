"""Carries out steps, in this process or on a cluster. Its results are records on the disk."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from stagein.destination.collisions import in_the_way
from stagein.destination.durable import disk_errors
from stagein.destination.layout import Destination
from stagein.destination.room import Room
from stagein.destination.work import Attempt
from stagein.errors import Cancelled, ItemsFailed, StageinError
from stagein.model import Item
from stagein.progress import Bar, Progress
from stagein.sources import ReadPolicy, open_source
from stagein.staging.job import SyncOptions
from stagein.staging.pace import Pace
from stagein.staging.plan import Pending
from stagein.staging.steps import Step
from stagein.transfer.adopt import adopt
from stagein.transfer.fetch import Fetch
from stagein.transfer.stream import Link
from stagein.transfer.window import Window


class Meter:
    """Counts the bytes fetched."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.total = 0
        self._progress = progress or Progress()
        self._mutex = threading.Lock()

    def add(self, count: int) -> None:
        with self._mutex:
            self.total += count
        self._progress.receive(count)


class Worker:
    def __init__(
        self,
        destination: Destination,
        link: Link,
        progress: Progress,
        resumes: Callable[[Item], bool],
    ) -> None:
        self._destination, self._link, self._progress = destination, link, progress
        self._resumes, self._pace = resumes, Pace()
        self._committed: set[str] = set()

    def run(self, step: Step) -> None:
        """Raises ItemsFailed or Cancelled. Run again, it does only what is left."""
        left = [todo for todo in step.pending if todo.item.identity not in self._committed]
        if not left:
            return
        failures: dict[str, StageinError] = {}
        self._link.checkpoint()
        with self._progress.bar(step.title, step.size) as bar:
            if adoptable := [todo for todo in left if todo.adoptable]:
                self._attempt(adoptable, partial(self._adopt, bar), failures)
            left = [
                todo
                for todo in left
                if todo.item.identity not in self._committed and todo.item.path not in failures
            ]
            if left:
                resumable = len(left) == 1 and self._resumes(left[0].item)
                resumes = left[0].item.identity if resumable else None
                self._attempt(left, partial(self._fetch, bar), failures, resumes)
        self._link.checkpoint()
        if failures:
            raise ItemsFailed(failures)

    def _attempt(
        self,
        pending: Sequence[Pending],
        bring: Callable[[Attempt, Pending], None],
        failures: dict[str, StageinError],
        resumes: str | None = None,
    ) -> None:
        def bring_one(attempt: Attempt, todo: Pending) -> None:
            try:
                self._link.checkpoint()
                with disk_errors(todo.item.path):
                    bring(attempt, todo)
            except StageinError as error:
                failures[todo.item.path] = error

        try:
            with disk_errors(pending[0].item.path), self._committing(resumes) as attempt:
                if len(pending) == 1:
                    bring_one(attempt, pending[0])
                else:
                    self._pace.each(partial(bring_one, attempt), pending)
        except StageinError as error:
            for todo in pending:
                failures.setdefault(todo.item.path, error)

    @contextmanager
    def _committing(self, resumes: str | None) -> Iterator[Attempt]:
        attempt = Attempt(self._destination.work, resumes)
        try:
            yield attempt
            if attempt.recorded:
                attempt.commit()
                self._committed.update(attempt.recorded)
        finally:
            attempt.close()

    def _adopt(self, bar: Bar, attempt: Attempt, todo: Pending) -> None:
        def on_bytes(count: int) -> None:
            self._link.checkpoint()
            self._progress.advance(count, bar)

        root = self._destination.root
        if adopt(todo.item, root, attempt, on_bytes) is False and todo.foreign:
            raise in_the_way(root, [todo.item.path])

    def _fetch(self, bar: Bar, attempt: Attempt, todo: Pending) -> None:
        if todo.refusal:
            raise todo.refusal
        Fetch(todo.item, attempt, self._link, partial(self._progress.advance, bar=bar)).run()


@dataclass(frozen=True)
class RemoteWorker:
    """Can be pickled, for a process that sees the destination at the same path."""

    destination: Destination
    options: SyncOptions
    data_urls: tuple[str, ...] = field(repr=False)

    def run(self, step: Step, stop: threading.Event | None = None) -> int:
        """Returns the bytes fetched. It resumes no file: a lost worker may still be writing."""
        meter, stop = Meter(), stop or threading.Event()
        policy = ReadPolicy(self.options.stall_timeout, self.options.limit_rate, stop, meter.add)
        room = Room(self.destination.work, self.options.min_free)
        with closing(open_source(self.data_urls, policy)) as source, closing(Window()) as window:
            link = Link(source, window, room, partial(raise_if_set, stop))
            Worker(self.destination, link, Progress(), resumes=lambda _: False).run(step)
        return meter.total


def raise_if_set(stop: threading.Event) -> None:
    if stop.is_set():
        raise Cancelled
