"""The one sequence: lock, plan, execute the steps, catalog, publish."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from stagein.destination import journal, work
from stagein.destination.durable import disk_errors
from stagein.destination.hold import is_held, make_holdable
from stagein.destination.lock import Lease, locked
from stagein.destination.publish import Published, Version, publish
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import Receipt, read_marks
from stagein.destination.records import Record
from stagein.destination.room import Room
from stagein.errors import DestinationError, ItemsFailed, StageinError, raise_if_set
from stagein.manifests.locate import load
from stagein.model import Manifest
from stagein.processes import Processes
from stagein.progress import Progress, Tally
from stagein.sources import ReadPolicy, Source, open_source
from stagein.staging.catalog import catalog
from stagein.staging.executor import Executor, ThreadExecutor
from stagein.staging.helpers import BatchHelpers
from stagein.staging.job import Job
from stagein.staging.plan import make_plan, select
from stagein.staging.remote import RemoteWorker
from stagein.staging.space import claim_room
from stagein.staging.steps import steps_of
from stagein.staging.worker import Worker
from stagein.transfer.stream import Link
from stagein.transfer.window import Window


@dataclass(frozen=True)
class SyncResult:
    staged: int = 0  # counts of items
    cached: int = 0
    failed: int = 0
    bytes_fetched: int = 0
    seconds: float = 0.0
    receipt: Receipt | None = None  # what the destination holds now
    pruned: int = 0  # counts of files
    left_over: int = 0
    displaced: Sequence[str] = ()
    error: StageinError | None = None  # why nothing was published
    flow_run_id: str | None = None


class Run:
    """A sync that holds the lock and has its plan and its room. Made by `open_run`."""

    def __init__(
        self,
        job: Job,
        manifest: Manifest,
        source: Source,
        lease: Lease,
        window: Window,
        tally: Tally,
        progress: Progress,
        stop: threading.Event,
    ) -> None:
        self.job, self.progress, self.stop, self.tally = job, progress, stop, tally
        self._lease, self._started = lease, time.monotonic()
        self._room = Room(job.destination.work, job.options.min_free)
        self.plan = make_plan(job, manifest, source)
        self.steps = steps_of(job, self.plan)
        self._processes = Processes()
        self._remote = RemoteWorker(job.destination, job.options, manifest.data_urls)
        link = Link(source, window, self._room, self._checkpoint, self._processes)
        self._helpers = BatchHelpers(self._remote, link, tally, self.steps)
        self.worker = Worker(job.destination, link, progress, job.can_resume, self._helpers.bring)
        self._has_begun = False
        self.is_idle = self._has_nothing_to_do()

    def remote_worker(self) -> RemoteWorker:
        """For steps on a cluster, whose bytes the executor adds to `tally`."""
        self._room.release()
        return self._remote

    def begin_fetching(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.progress.start("fetch", self.plan.bytes_to_fetch)

    def complete(self, executor: Executor) -> SyncResult:
        """Failures are in the result."""
        self.begin_fetching()
        if self.worker.committed and len(self.worker.committed) == len(self.plan.pending):
            self._started += time.monotonic() - self.worker.committed_at  # it waited for a server
        errors = executor.run_steps(self)
        self._end_processes()  # so that nothing writes while the records are read
        records: dict[str, Record] = {}
        published = error = None
        try:
            with disk_errors(self.job.destination.root):
                self._room.release()
                records = self._records_on_disk()
            raise_if_set(self.stop)
            self._require_all(records, errors)
            if not self.is_idle:
                version = executor.call("catalog", lambda: self._catalog(records))
                published = executor.call("publish", lambda: self._publish(version))
        except StageinError as failure:
            error = failure
        return self._result(records, published, error)

    def prepare_work_area(self) -> None:
        resumable = [todo.item.identity for todo in self.plan.pending if todo.resumed_bytes]
        root = self.job.destination.root
        finished = [record for record in self.plan.present.values() if record.root != root]
        unselected = work.folders_for(self.job.destination, self.plan.unselected)
        work.tidy(self.job.destination, work.folders_of(finished, resumable).union(unselected))
        make_holdable(self.job.destination)
        if self.plan.pending:
            claim_room(self.job, self.plan, self._room)

    def close(self) -> None:
        self._end_processes()
        self._room.release()
        work.clear_if_empty(self.job.destination)

    def _end_processes(self) -> None:
        self._helpers.close()
        self._processes.close()

    def _checkpoint(self) -> None:
        raise_if_set(self.stop)
        self._lease.confirm()

    def _has_nothing_to_do(self) -> bool:
        plan, destination = self.plan, self.job.destination
        if plan.pending or plan.receipt is None or read_marks(destination):
            return False
        staged = plan.receipt.origin
        if staged != plan.origin and is_held(destination):
            # Who asked, and by which URL, is no reason to wait for a job to end.
            asked = plan.origin
            staged = replace(staged, node=asked.node, source=asked.source, mirrors=asked.mirrors)
        data = [record for record in plan.published if record.header.role == "data"]
        derived = [record for record in plan.published if record.header.role == "derived"]
        spare = {record.header.item for record in plan.published if record.header.role == "spare"}
        return (
            staged == plan.origin
            and len(data) == len(plan.present)
            and all(plan.present.get(record.header.identity) is record for record in data)
            and all(is_intact(record, {}, plan.origin.mutable) for record in derived)
            and not (self.job.options.prune and spare - plan.unselected)
        )

    def _records_on_disk(self) -> dict[str, Record]:
        """The disk is the truth: whatever an executor says, only a record counts."""
        records = dict(self.plan.present)
        wanted = {todo.item.identity for todo in self.plan.pending}
        for record in work.finished_records(self.job.destination) if wanted else ():
            if record.header.identity in wanted and is_intact(record, {}, self.plan.origin.mutable):
                records[record.header.identity] = record
        return records

    def _require_all(self, records: dict[str, Record], errors: list[StageinError]) -> None:
        causes: dict[str, StageinError] = {}
        for error in errors:
            causes |= error.failures if isinstance(error, ItemsFailed) else {}
        general = next((error for error in errors if not isinstance(error, ItemsFailed)), None)
        failures = {
            item.path: causes.get(item.path) or general or _unrecorded(item.path)
            for item in self.plan.manifest.items
            if item.identity not in records
        }
        if failures:
            raise ItemsFailed(failures)

    def _catalog(self, records: dict[str, Record]) -> Version:
        self.progress.start("catalog")
        manifest = self.plan.manifest
        ordered = [records[item.identity] for item in manifest.items]
        with disk_errors("Cannot write the catalogs"):
            return catalog(self.job.destination, self.plan.origin, manifest, ordered, self.stop)

    def _publish(self, version: Version) -> Published:
        self.progress.start("publish")
        raise_if_set(self.stop)
        options = self.job.options
        with disk_errors("Cannot publish"):
            return publish(
                self.job.destination,
                self._lease,
                version,
                overwrite=options.overwrite,
                prune=options.prune,
                unselected=self.plan.unselected,
            )

    def _result(
        self, records: dict[str, Record], published: Published | None, error: StageinError | None
    ) -> SyncResult:
        staged = sum(todo.item.identity in records for todo in self.plan.pending)
        result = SyncResult(
            staged=staged,
            cached=len(self.plan.present),
            failed=len(self.plan.pending) - staged,
            bytes_fetched=self.tally.total,
            seconds=time.monotonic() - self._started,
            receipt=self.plan.receipt,
            error=error,
        )
        return replace(result, **published._asdict()) if published else result


def _unrecorded(path: str) -> DestinationError:
    return DestinationError(
        f"{path} is not in the work area, though no error was reported. "
        "Every worker must see the destination at the same path. Run the same command again."
    )


def read_manifest(job: Job, stop: threading.Event) -> Manifest:
    policy = ReadPolicy(job.options.stall_timeout, stop=stop)
    manifest = load(job.source, policy, job.mirrors, job.options.keep_compressed)
    select(manifest, job.options.only)  # so that a mistyped glob creates no destination
    return manifest


@contextmanager
def open_run(
    job: Job, progress: Progress | None = None, stop: threading.Event | None = None
) -> Iterator[Run]:
    """Raises whatever can be known before the first byte. Setting `stop` cancels the run."""
    progress, stop = progress or Progress(), stop or threading.Event()
    tally = Tally(progress)
    destination, options = job.destination, job.options
    if os.path.exists(destination.journal):  # a publish that was cut off needs no source
        with locked(destination, stop), disk_errors("Cannot finish the last publish"):
            journal.replay(destination)
    progress.start("plan")
    manifest = read_manifest(job, stop)
    with locked(destination, stop) as lease:
        with disk_errors("Cannot finish the last publish"):
            journal.replay(destination)
        if lease.waited:
            manifest = read_manifest(job, stop)
        policy = ReadPolicy(options.stall_timeout, options.limit_rate, stop, tally.add)
        with (
            closing(open_source(manifest.data_urls, policy)) as source,
            closing(Window()) as window,
        ):
            with disk_errors(destination.root):
                run = Run(job, manifest, source, lease, window, tally, progress, stop)
            with closing(run):
                with disk_errors(destination.root):
                    run.prepare_work_area()
                yield run


def sync(
    job: Job, progress: Progress | None = None, stop: threading.Event | None = None
) -> SyncResult:
    """The sequence without Prefect."""
    with open_run(job, progress, stop) as run:
        return run.complete(ThreadExecutor())
