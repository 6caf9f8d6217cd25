"""Runs steps in another process: a child of this one, or a Dask worker."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stagein.destination.disk_space import DiskSpace
from stagein.destination.layout import Destination
from stagein.errors import SourceError, StageinError, UsageError
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.processes import Processes
from stagein.runtime.threads import result_of
from stagein.sources import open_source
from stagein.staging.job import SyncOptions
from stagein.staging.peering import NamedFolders
from stagein.staging.plan import Pending
from stagein.staging.step_runner import StepRunner
from stagein.staging.steps import Step
from stagein.transfer.stream import TransferContext
from stagein.transfer.window import Window

ITEMS_FOR_A_PROCESS = 1000  # fewer do not pay for its start
# More would pass the 5,500 requests a second that S3 allows a prefix, and outrun the planning.
MOST_PROCESSES = 16
_kept_open = ExitStack()


class Fetched(NamedTuple):
    size: int
    from_peers: Counter[str]  # a part of it, by the peer's URL


@dataclass(frozen=True)
class RemoteRunner:
    """What a step needs, pickled for a process that sees the destination at the same path."""

    destination: Destination
    options: SyncOptions
    data_urls: tuple[str, ...] = field(repr=False)
    folders: NamedFolders = field(default=NamedFolders(), repr=False)

    def run(self, step: Step) -> Fetched:
        with self.opened() as (runner, tally, from_peers):
            runner.run(step)
        return Fetched(tally.total, from_peers)

    @contextmanager
    def opened(self) -> Iterator[tuple[StepRunner, Tally, Counter[str]]]:
        """Yields a runner that resumes no file, since a lost worker may still be writing."""
        tally = Tally()
        policy = self.options.read_policy(tally.add)
        space = DiskSpace(self.destination.work, self.options.min_free)
        with (
            closing(open_source(self.data_urls, policy)) as source,
            closing(Window()) as window,
            closing(self.folders.parents(policy)) as parents,
        ):
            how = raise_if_cancelled, None, self.options.keep_mtimes
            context = TransferContext(
                source, window, space, *how, parents if self.folders.urls else None
            )
            runner = StepRunner(self.destination, context, Progress(), lambda _: False)
            yield runner, tally, parents.received


class BatchProcesses:
    """Child processes that have the first try at batches of tiny items, from one mirror.

    What they do not fetch is left to the run's own process, so every error, warning and change of
    mirror is reported there.
    """

    def __init__(
        self, remote: RemoteRunner, context: TransferContext, tally: Tally, steps: Sequence[Step]
    ) -> None:
        leading = remote.data_urls[context.source.leading_mirror]
        self._remote = replace(remote, data_urls=(leading,), folders=NamedFolders())
        self._context, self._tally = context, tally
        items = sum(len(step.pending) for step in steps if len(step.pending) > 1)
        wanted = min(MOST_PROCESSES, items // ITEMS_FOR_A_PROCESS)
        # A pool of their own, so that a slow source holds up no tarball. One process keeps a rate.
        self._processes = Processes(1 if remote.options.limit_rate else max(1, wanted))
        self._turns = threading.Semaphore(self._processes.width)

    def fetch(self, pending: Sequence[Pending]) -> dict[str, Path]:
        """Has a child fetch the items. Returns the identities that are now committed."""
        with self._turns:
            if not (self._processes.is_of_use and pending):
                return {}
            self._context.checkpoint()
            self._context.space.take(sum(todo.item.disk_size or 0 for todo in pending))
            future = self._processes.submit(_fetch, self._remote, tuple(pending))
            try:
                identities, size = result_of(future, self._context.checkpoint)
            except (OSError, SourceError, UsageError):
                identities, size = {}, 0
            if not identities:  # it may lack what only this process has, such as a login
                self._processes.is_of_use = False
        self._tally.add(size)
        return identities

    def close(self) -> None:
        self._processes.close()


def _fetch(remote: RemoteRunner, pending: tuple[Pending, ...]) -> tuple[dict[str, Path], int]:
    """In a child: returns the identities that it committed, and the bytes fetched."""
    runner, tally = _runner_for(remote)
    before = tally.total
    with suppress(StageinError):
        runner.run(Step([todo.item for todo in pending], "", pending))
    committed, runner.committed = runner.committed, {}
    return committed, tally.total - before


@cache
def _runner_for(remote: RemoteRunner) -> tuple[StepRunner, Tally]:
    """A child's one runner, which keeps its connections from batch to batch."""
    return _kept_open.enter_context(remote.opened())[:2]
