"""Who carries out a run's steps: its own threads and children, or a Dask cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from stagein.destination.activity import sharing_progress
from stagein.destination.disk_space import DiskSpace
from stagein.destination.receipt import read_marks
from stagein.manifests import piece_list
from stagein.model import BY_ALL, BY_PIECES, PIECE_BYTES
from stagein.progress import Progress, Tally
from stagein.runtime.processes import Processes
from stagein.runtime.threads import io_threads
from stagein.sources import Source
from stagein.staging.children import Children
from stagein.staging.concurrency import AdaptiveConcurrency
from stagein.staging.job import Job
from stagein.staging.peering import NamedFolders, Peering
from stagein.staging.plan import Plan
from stagein.staging.remote import RemoteRunner
from stagein.staging.step_runner import StepRunner
from stagein.staging.steps import Step
from stagein.transfer.context import TransferContext
from stagein.transfer.proof import Proofs
from stagein.transfer.untar_reuse import Earlier
from stagein.transfer.window import Window


@dataclass(frozen=True)
class Transferring:
    job: Job
    source: Source
    space: DiskSpace
    peering: Peering
    progress: Progress
    tally: Tally
    checkpoint: Callable[[], None]

    def open(
        self, plan: Plan, steps: Sequence[Step], resources: ExitStack
    ) -> tuple[Callable[[Step], None], int]:
        """Returns what runs a step, and how many steps to run at once."""
        job, keep = self.job, resources.enter_context
        keep(sharing_progress(job.destination, self.progress))
        peers = keep(self.peering.fetching(job, plan, job.options.read_policy(self.tally.add)))
        places = plan.manifest.data_urls, NamedFolders.of(plan.manifest)
        proofs = self._proofs(plan, steps)
        remote = RemoteRunner(job.destination, job.options, *places, proofs)
        if job.options.dask is not None:
            from stagein.staging.dask import Cluster, dask_client

            client = keep(dask_client(job.options.dask))
            cluster = Cluster(client, remote, self.tally, self.progress, self.peering)
            return cluster.run, cluster.width
        window, processes = keep(closing(Window())), keep(closing(Processes()))
        how = self.checkpoint, processes, job.options.keep_mtimes
        context = TransferContext(self.source, window, self.space, *how, *peers, proofs)
        children = keep(closing(Children(remote, context, self.tally, self.progress, steps)))
        context = replace(context, children=children, earlier=self._earlier(plan))
        concurrency = keep(closing(AdaptiveConcurrency()))
        runner = StepRunner(
            job.destination, context, self.progress, job.can_resume, concurrency, children.fetch
        )
        return runner.complete, io_threads()

    def _earlier(self, plan: Plan) -> Earlier | None:
        if not plan.receipt or (options := self.job.options).force:
            return None
        mutable = (*options.mutable_globs, *plan.receipt.origin.mutable)
        return Earlier(self.job.destination.root, mutable, options.keep_mtimes)

    def _proofs(self, plan: Plan, steps: Sequence[Step]) -> Proofs:
        options, file = self.job.options, plan.manifest.piece_list
        is_wanted = file and any(step.size > PIECE_BYTES for step in steps)
        listed = piece_list.read(file, options.read_policy()) if file and is_wanted else {}
        if read_marks(self.job.destination):  # the damage may be what a quicker way let pass
            return Proofs(BY_ALL, listed)
        return Proofs(options.verify or BY_PIECES, listed)
