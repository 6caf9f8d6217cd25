"""Workers in other processes: on a cluster, or beside this one on the node's other cores."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from stagein.destination.layout import Destination
from stagein.destination.room import Room
from stagein.errors import StageinError, raise_if_set
from stagein.processes import awaited
from stagein.progress import Meter, Progress
from stagein.sources import ReadPolicy, open_source
from stagein.staging.job import SyncOptions
from stagein.staging.plan import Pending
from stagein.staging.steps import Step
from stagein.staging.worker import Worker
from stagein.transfer.stream import Link
from stagein.transfer.window import Window

ITEMS_FOR_A_PROCESS = 1000  # fewer do not pay for its start
_kept_open = ExitStack()


@dataclass(frozen=True)
class RemoteWorker:
    """Can be pickled, for a process that sees the destination at the same path."""

    destination: Destination
    options: SyncOptions
    data_urls: tuple[str, ...] = field(repr=False)

    def run(self, step: Step, stop: threading.Event) -> int:
        """Returns the bytes fetched."""
        with self.opened(stop) as (worker, meter):
            worker.run(step)
        return meter.total

    @contextmanager
    def opened(self, stop: threading.Event) -> Iterator[tuple[Worker, Meter]]:
        """It resumes no file: a lost worker may still be writing."""
        meter = Meter()
        policy = ReadPolicy(self.options.stall_timeout, self.options.limit_rate, stop, meter.add)
        room = Room(self.destination.work, self.options.min_free)
        with closing(open_source(self.data_urls, policy)) as source, closing(Window()) as window:
            link = Link(source, window, room, partial(raise_if_set, stop))
            yield Worker(self.destination, link, Progress(), resumes=lambda _: False), meter


class _Brought(NamedTuple):
    identities: set[str]
    bytes_fetched: int


class BatchHelpers:
    """Child processes have the first try at batches of tiny items, from the first mirror.

    What they do not bring is left to the run's own worker, so every error, warning and change of
    mirror is that worker's.
    """

    def __init__(
        self, remote: RemoteWorker, link: Link, meter: Meter, steps: Sequence[Step]
    ) -> None:
        self._remote = RemoteWorker(remote.destination, remote.options, remote.data_urls[:1])
        self._link, self._meter = link, meter
        items = sum(len(step.pending) for step in steps if len(step.pending) > 1)
        self.count = min(
            link.processes.width if link.processes else 0, items // ITEMS_FOR_A_PROCESS
        )
        if self.count < 2 or remote.options.limit_rate:  # one process keeps the rate
            self.count = 0
        self._turns = threading.Semaphore(self.count)

    def bring(self, pending: Sequence[Pending]) -> set[str]:
        """The identities of those that are now committed."""
        link = self._link
        with self._turns if self.count else ExitStack():
            if not (self.count and link.processes and pending):
                return set()
            link.room.take(sum(todo.item.disk_size or 0 for todo in pending))
            future = link.processes.submit(_bring, self._remote, tuple(pending))
            try:
                brought = awaited(future, link.checkpoint)
            except OSError:
                brought = _Brought(set(), 0)
            if not brought.identities:  # it may lack what only this process has, such as a login
                self.count = 0
        self._meter.add(brought.bytes_fetched)
        return brought.identities


def _bring(remote: RemoteWorker, pending: tuple[Pending, ...]) -> _Brought:
    try:
        worker, meter = _worker_for(remote)
    except StageinError:
        return _Brought(set(), 0)
    before = meter.total
    with suppress(StageinError):
        worker.run(Step("", "", pending))
    identities = {todo.item.identity for todo in pending} & worker.committed
    return _Brought(identities, meter.total - before)


@cache
def _worker_for(remote: RemoteWorker) -> tuple[Worker, Meter]:
    """A child keeps its connections from batch to batch."""
    return _kept_open.enter_context(remote.opened(threading.Event()))
