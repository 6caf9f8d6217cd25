"""Child processes that have the first try at batches of tiny items, from one mirror.

What they do not bring is left to the run's own worker, so every error, warning and change of
mirror is that worker's.
"""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from stagein.errors import StageinError
from stagein.processes import Processes, awaited
from stagein.progress import Tally
from stagein.staging.plan import Pending
from stagein.staging.remote import RemoteWorker
from stagein.staging.steps import Step
from stagein.staging.worker import Worker
from stagein.transfer.stream import Link

ITEMS_FOR_A_PROCESS = 1000  # fewer do not pay for its start
# More would pass the 5,500 requests a second that S3 allows a prefix, and outrun the planning.
MOST_PROCESSES = 16
_kept_open = ExitStack()


class _Brought(NamedTuple):
    identities: set[str]
    bytes_fetched: int = 0


class BatchHelpers:
    def __init__(
        self, remote: RemoteWorker, link: Link, tally: Tally, steps: Sequence[Step]
    ) -> None:
        self._remote = replace(remote, data_urls=(remote.data_urls[link.source.leading_mirror],))
        self._link, self._tally = link, tally
        items = sum(len(step.pending) for step in steps if len(step.pending) > 1)
        wanted = min(MOST_PROCESSES, items // ITEMS_FOR_A_PROCESS)
        # A pool of their own, so that a slow source holds up no tarball. One process keeps a rate.
        self._processes = Processes(1 if remote.options.limit_rate else max(1, wanted))
        self._turns = threading.Semaphore(self._processes.width)

    def bring(self, pending: Sequence[Pending]) -> set[str]:
        """The identities of those that are now committed."""
        with self._turns:
            if not (self._processes.is_of_use and pending):
                return set()
            self._link.checkpoint()
            self._link.room.take(sum(todo.item.disk_size or 0 for todo in pending))
            future = self._processes.submit(_bring, self._remote, tuple(pending))
            try:
                brought = awaited(future, self._link.checkpoint)
            except OSError:
                brought = _Brought(set())
            if not brought.identities:  # it may lack what only this process has, such as a login
                self._processes.is_of_use = False
        self._tally.add(brought.bytes_fetched)
        return brought.identities

    def close(self) -> None:
        self._processes.close()


def _bring(remote: RemoteWorker, pending: tuple[Pending, ...]) -> _Brought:
    try:
        worker, tally = _worker_for(remote)
    except StageinError:
        return _Brought(set())
    before = tally.total
    with suppress(StageinError):
        worker.run(Step("", "", pending))
    identities = {todo.item.identity for todo in pending} & worker.committed
    return _Brought(identities, tally.total - before)


@cache
def _worker_for(remote: RemoteWorker) -> tuple[Worker, Tally]:
    """A child keeps its connections from batch to batch."""
    return _kept_open.enter_context(remote.opened(threading.Event()))
