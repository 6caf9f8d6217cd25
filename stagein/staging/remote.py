"""Runs steps in another process: a child of this one, or a Dask worker."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from stagein.destination.disk_space import DiskSpace
from stagein.destination.layout import Destination
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources import open_source
from stagein.staging.job import SyncOptions
from stagein.staging.step_runner import StepRunner
from stagein.staging.steps import Step
from stagein.transfer.stream import TransferContext
from stagein.transfer.window import Window


@dataclass(frozen=True)
class RemoteRunner:
    """What a step needs, pickled for a process that sees the destination at the same path."""

    destination: Destination
    options: SyncOptions
    data_urls: tuple[str, ...] = field(repr=False)

    def run(self, step: Step) -> int:
        """Returns the bytes fetched."""
        with self.opened() as (runner, tally):
            runner.run(step)
        return tally.total

    @contextmanager
    def opened(self) -> Iterator[tuple[StepRunner, Tally]]:
        """Yields a runner that resumes no file, since a lost worker may still be writing."""
        tally = Tally()
        policy = self.options.read_policy(tally.add)
        space = DiskSpace(self.destination.work, self.options.min_free)
        with closing(open_source(self.data_urls, policy)) as source, closing(Window()) as window:
            context = TransferContext(
                source, window, space, raise_if_cancelled, keep_mtimes=self.options.keep_mtimes
            )
            yield StepRunner(self.destination, context, Progress(), lambda _: False), tally
