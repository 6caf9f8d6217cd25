"""A worker for another process, on this node or on a cluster."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from stagein.destination.layout import Destination
from stagein.destination.room import Room
from stagein.errors import raise_if_set
from stagein.progress import Progress, Tally
from stagein.sources import ReadPolicy, open_source
from stagein.staging.job import SyncOptions
from stagein.staging.steps import Step
from stagein.staging.worker import Worker
from stagein.transfer.stream import Link
from stagein.transfer.window import Window


@dataclass(frozen=True)
class RemoteWorker:
    """Can be pickled, for a process that sees the destination at the same path."""

    destination: Destination
    options: SyncOptions
    data_urls: tuple[str, ...] = field(repr=False)

    def run(self, step: Step, stop: threading.Event) -> int:
        """Returns the bytes fetched."""
        with self.opened(stop) as (worker, tally):
            worker.run(step)
        return tally.total

    @contextmanager
    def opened(self, stop: threading.Event) -> Iterator[tuple[Worker, Tally]]:
        """It resumes no file: a lost worker may still be writing."""
        tally = Tally()
        policy = ReadPolicy(self.options.stall_timeout, self.options.limit_rate, stop, tally.add)
        room = Room(self.destination.work, self.options.min_free)
        with closing(open_source(self.data_urls, policy)) as source, closing(Window()) as window:
            link = Link(source, window, room, partial(raise_if_set, stop))
            yield Worker(self.destination, link, Progress(), resumes=lambda _: False), tally
