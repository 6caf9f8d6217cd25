"""What another process needs to do a run's work: a child of this one, or a Dask worker."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from stagein.destination.disk_space import DiskSpace
from stagein.destination.layout import Destination
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources import ReadPolicy, open_source
from stagein.staging.concurrency import AdaptiveConcurrency
from stagein.staging.job import SyncOptions
from stagein.staging.peering import NamedFolders
from stagein.staging.step_runner import StepRunner
from stagein.staging.steps import Step
from stagein.transfer.context import TransferContext
from stagein.transfer.proof import Proofs
from stagein.transfer.window import Window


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
    proofs: Proofs = field(default_factory=Proofs)

    def only_for(self, step: Step) -> Self:
        return replace(self, proofs=self.proofs.only_for(todo.item for todo in step.pending))

    def run(self, step: Step) -> Fetched:
        tally = Tally()
        with (
            self.opened(self.options.read_policy(tally.add)) as (context, from_peers),
            closing(AdaptiveConcurrency()) as concurrency,
        ):
            self.runner(context, concurrency).run(step)
        return Fetched(tally.total, from_peers)

    def runner(self, context: TransferContext, concurrency: AdaptiveConcurrency) -> StepRunner:
        """It resumes no file, since a lost worker may still be writing."""
        return StepRunner(self.destination, context, Progress(), lambda _: False, concurrency)

    @contextmanager
    def opened(
        self, policy: ReadPolicy, sharers: int = 1
    ) -> Iterator[tuple[TransferContext, Counter[str]]]:
        """Also yields the bytes from each peer."""
        space = DiskSpace(self.destination.work, self.options.min_free)
        with (
            closing(open_source(self.data_urls, policy)) as source,
            closing(Window(sharers)) as window,
            closing(self.folders.parents(policy)) as parents,
        ):
            how = raise_if_cancelled, None, self.options.keep_mtimes
            peers = parents if self.folders.urls else None, None
            yield (
                TransferContext(source, window, space, *how, *peers, self.proofs),
                parents.received,
            )
