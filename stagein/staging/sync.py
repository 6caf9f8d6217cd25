"""The phases of a sync: plan, transfer, catalog, publish. A Prefect task calls each of them."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from stagein.destination import journal, work
from stagein.destination.aside import bring_back, discard_aside
from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import NoAccess, disk_errors
from stagein.destination.hold import make_holdable
from stagein.destination.inventory import Inventory
from stagein.destination.layout import Destination
from stagein.destination.lock import read_locked
from stagein.destination.publish import Published, Version, publish
from stagein.destination.receipt import Receipt, read_marks, read_receipt, write_marks
from stagein.destination.records import Record, version_of
from stagein.destination.upgrade import writable
from stagein.destination.waiting import Wait
from stagein.errors import (
    SHOWN_IN_A_MESSAGE,
    Cancelled,
    ItemsFailed,
    RotFound,
    StageinError,
    result_or_raise,
)
from stagein.model import Manifest
from stagein.progress import Tally, current_progress
from stagein.runtime.cancellation import is_cancelled, raise_if_cancelled
from stagein.runtime.threads import in_background, io_threads, parallel_map, result_of
from stagein.sources import open_source
from stagein.spool import Spool
from stagein.staging.catalog import catalog
from stagein.staging.changes import Change, fetches
from stagein.staging.copied_version import copied_version
from stagein.staging.first import first_part_of, first_then_rest, require_first_items
from stagein.staging.idle import Idle, idle_state, is_worth_a_note, leave_note, with_source_digest
from stagein.staging.job import Job
from stagein.staging.peering import Peering
from stagein.staging.plan import Plan, by_identity, is_up_to_date, make_plan
from stagein.staging.preflight import preflight, reserve_space
from stagein.staging.proofs import unproven_files
from stagein.staging.reading import read_source, require_same_listing
from stagein.staging.retry import RetryPolicy
from stagein.staging.reuse import with_reuse
from stagein.staging.selection import named_items
from stagein.staging.staged_source import original_of
from stagein.staging.steps import Step, steps_of
from stagein.staging.transferring import Transferring
from stagein.staging.unrelated import is_judged_early, require_related
from stagein.staging.versions import allowed_plan, is_unconfirmed, may_publish
from stagein.staging.whole import plan_keeping_whole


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
    changes: Sequence[Change] = ()  # why an update had to fetch its first few items
    unproven: int = 0  # files that no hash of the source has proven
    peers: Mapping[str, int] = field(default_factory=dict)  # the bytes from each, by its URL

    @property
    def bytes_from_peers(self) -> int:
        return sum(self.peers.values())

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def warnings(self) -> Sequence[str]:
        """What is wrong in the shards of the version that the destination holds."""
        return self.receipt.warnings if self.receipt else []

    @property
    def version(self) -> str | None:
        return self.receipt.version if self.receipt else None


class SyncRun:
    """One sync, as a context manager. It holds the destination's lock from `prepare` to its end.

    An error that leaves the block after planning carries the run's counts as its `result`.
    """

    plan: Plan

    def __init__(self, job: Job, flow_run_id: object = None) -> None:
        self._flow_run_id = str(flow_run_id) if flow_run_id else None
        self.job, self.progress = job, current_progress()
        self.tally, self.peering = Tally(self.progress), Peering()
        self.retries = RetryPolicy(job.options.retry_for, self.progress)
        self.width = io_threads()  # how many steps run at once
        self.is_up_to_date = False
        self.changes: list[Change] = []
        self._resources, self._transferring = ExitStack(), ExitStack()
        self._records: Sequence[Record] | None = None  # in the items' order, once it is prepared
        self._staged = 0  # the pending items among them
        self._second_listing: Future[None] | None = None
        self._idle: SyncResult | None = None
        self._published: Published | None = None
        self._deleted = 0  # files of dropped items that have gone without a publish

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StageinError) and self._records is not None:
            error.result = replace(self.result, error=error)
        self._resources.close()

    def prepare(self) -> Sequence[Step]:
        """Locks, plans and reserves the disk. Raises what is known before the first byte."""
        self._resources.close()  # of an earlier try
        self.lock_and_plan()
        if self._idle:
            return ()
        if not self.is_up_to_date:
            with self._guard("Cannot publish"):
                self.plan = with_reuse(self.job, preflight(self.job, self.plan))
                if is_judged_early(self.job, self.plan):
                    require_related(self.job, self.plan)
        with disk_errors(self.job.destination.root):
            steps = steps_of(self.job, self.plan)
            if self.plan.receipt and self.plan.pending:
                self.changes = list(islice(fetches(self.job, self.plan), SHOWN_IN_A_MESSAGE))
            if self.plan.pending:
                self._open_transfer(steps)
                self._deleted = reserve_space(self.job, self.plan, self._space)
            if self.job.options.dask is not None:
                self._space.release()  # the workers each take their own
        self._records = self.plan.present
        self.progress.start("fetch", sum(step.size for step in steps))
        return steps

    def lock_and_plan(self, manifest: Manifest | None = None) -> None:
        job, destination, keep = self.job, self.job.destination, self._resources.enter_context
        if os.path.exists(destination.journal):  # a publish that was cut off needs no source
            with writable(destination), disk_errors("Cannot finish the last publish"):
                journal.replay(destination)
        self.progress.start("plan")
        if not manifest and self._is_idle(None):
            return
        manifest = manifest or read_manifest(job)
        if self._is_idle(manifest):
            return
        self._space = DiskSpace(destination.work, job.options.min_free)
        self._inventory = Inventory(destination, job.options.mutable_globs)
        try:
            self._lease = keep(writable(destination))
        except NoAccess:
            if self._is_up_to_date_for_a_reader(manifest):
                return
            raise
        with self._guard("Cannot finish the last publish"):
            journal.replay(destination)
        if self._lease.waited:
            manifest = read_manifest(job)
        with self._guard(destination.root):
            self._make_plan(manifest)
            if bring_back(destination, self.plan.present):
                self._inventory.offers_aside = False
                self._make_plan(manifest)
            self.is_up_to_date = is_up_to_date(job, self.plan)
            self._resources.callback(work.clear_if_empty, destination)
            self._resources.callback(self._space.release)
            self._resources.callback(self._transferring.close)
            self._tidy_work_area()
            if self.is_up_to_date and self.plan.receipt:
                if job.options.prune:
                    self._deleted = discard_aside(destination, self.plan.unselected)
                self._leave_note(self.plan.receipt, self.plan.present)

    def transfer(self, step: Step) -> None:
        """One try at those of the step's items that are not here yet."""
        if step.pending:
            with self._lease.guard():
                self._run_step(step)

    def transfer_all(self, steps: Sequence[Step]) -> list[StageinError]:
        """Transfers with retries in threads, for a run without Prefect. Returns what failed."""
        positions, errors = iter(range(len(steps))), dict[int, StageinError]()

        def take_steps(_: int) -> None:
            for position in positions:
                raise_if_cancelled()
                step = steps[position]
                try:
                    self.retries.call(step.title, partial(self.transfer, step))
                except StageinError as error:
                    errors[position] = error

        with suppress(Cancelled):  # `require_complete` reports it, with what was done
            list(parallel_map(take_steps, range(min(self.width, len(steps))), self.width))
        return [errors[position] for position in sorted(errors)]

    def require_complete(self, errors: Sequence[StageinError]) -> None:
        """Raises unless every item is on the disk. Whatever a task says, only a record counts."""
        self.peering.is_complete = not (errors or is_cancelled())
        self._transferring.close()  # so that nothing writes while the records are read
        missing = Spool[str]()
        if self.plan.pending:
            if self.peering.is_complete:  # the store lists while the records are read
                listing = in_background(self._require_same_listing)
                self._second_listing = self._resources.enter_context(listing)
            with self._guard(self.job.destination.root):
                self._space.release()
                missing = self._collect_records()
                self._lease.renew()
        raise_if_cancelled()
        causes: dict[str, StageinError] = {}
        for error in errors:
            causes |= error.failures if isinstance(error, ItemsFailed) else {}
        general = next((error for error in errors if not isinstance(error, ItemsFailed)), None)
        if missing:
            general = general or work.missing_work(self.job.destination)
            raise ItemsFailed({path: causes.get(path) or general for path in missing})

    def catalog(self) -> Version:
        assert self._records is not None
        self.progress.start("catalog")
        manifest, ordered = self.plan.manifest, self._records
        begun, self._second_listing = self._second_listing, None  # a retry lists anew
        if begun:
            result_of(begun)
        else:
            self._require_same_listing()
        destination, origin = self.job.destination, self.plan.origin
        with self._guard("Cannot write the catalogs"), _marking_rot(destination):
            if (original := original_of(manifest)) and not origin.part:
                with self.peering.reading(manifest, self._data_policy) as parents:
                    self._version = copied_version(destination, origin, ordered, original, parents)
            else:
                allow_damage = self.job.options.allow_damage
                self._version = catalog(destination, origin, manifest, ordered, allow_damage)
        return self._version

    def publish(self) -> None:
        options, records = self.job.options, chain(self._version.records, [self._version.derived])
        with self._guard("Cannot publish"):
            if not may_publish(self.job, self.plan, version_of(records)):
                return
        if not is_judged_early(self.job, self.plan):
            with self._guard("Cannot publish"):
                require_related(self.job, self.plan, self._version.records)
        self.progress.start("publish")
        raise_if_cancelled()
        with self._guard("Cannot publish"):
            self._published = publish(
                self.job.destination,
                self._lease,
                self._version,
                overwrite=options.overwrite,
                prune=options.prune,
                unselected=self.plan.unselected,
                sources=self.plan.sources,
                wait=Wait(options.wait, options.drain),
                keep_previous=options.keep_previous,
                is_resumed=any(r.root != self.job.destination.root for r in self.plan.present),
            )
        self._leave_note(self._published.receipt, self._version.records)

    @property
    def result(self) -> SyncResult:
        if self._idle:
            return self._idle
        result = SyncResult(
            staged=self._staged,
            cached=len(self.plan.present),
            failed=len(self.plan.pending) - self._staged,
            bytes_fetched=self.tally.total,
            seconds=time.monotonic() - self._started,
            receipt=self.plan.receipt,
            flow_run_id=self._flow_run_id,
            changes=self.changes,
            peers=self.peering.received,
            unproven=unproven_files(self._records or self.plan.present),
        )
        result = replace(result, **self._published._asdict()) if self._published else result
        return replace(result, pruned=result.pruned + self._deleted)

    @contextmanager
    def _guard(self, subject: object) -> Iterator[None]:
        """Explains the disk's errors, by a removed destination if that is their cause."""
        with self._lease.guard(), disk_errors(subject):
            yield

    def _is_idle(self, manifest: Manifest | None) -> bool:
        """If so, the run has its result, and a plan without items."""
        if (idle := _idle_result(self.job, manifest)) and (receipt := idle.receipt):
            origin, self.is_up_to_date = receipt.origin, True
            nothing = Manifest(origin.kind, origin.host, origin.created, (), ())
            self.plan = Plan(nothing, origin, frozenset(), receipt, (), (), Spool())
            self._idle = replace(idle, flow_run_id=self._flow_run_id)
        return self._idle is not None

    def _require_same_listing(self) -> None:
        require_same_listing(self.job, self.plan.manifest, self.plan.origin.part)

    def _collect_records(self) -> Spool[str]:
        """Returns the paths of the items that have none."""
        finished, root = by_identity(self._inventory.finished()), self.job.destination.root
        records, missing, staged = Spool[Record](), Spool[str](), 0
        for item, present in self.plan.with_records():
            # Work that an earlier run finished may have been purged or changed meanwhile.
            record = present if present and present.root == root else finished.get(item.identity)
            if record:
                records.append(record)
                staged += present is None
            else:
                missing.append(item.path)
        self._records, self._staged = records, staged
        return missing

    def _leave_note(self, receipt: Receipt, records: Sequence[Record]) -> None:
        if receipt.origin == self.plan.origin and is_worth_a_note(self.job, self.plan):
            idle = Idle(receipt, len(records), unproven_files(records))
            leave_note(self.job, self.plan.manifest, idle)

    def _make_plan(self, manifest: Manifest) -> None:
        self._started = time.monotonic()
        self._data_policy = self.job.options.read_policy(self.tally.add)
        source = open_source(manifest.data_urls, self._data_policy)
        self._source = self._resources.enter_context(closing(source))
        plan = plan_keeping_whole(self.job, manifest, self._source, self._inventory)
        self.plan = allowed_plan(self.job, plan, partial(plan_anew, self._inventory))
        if not is_unconfirmed(self.job, self.plan):  # or a part of any version would be published
            self.plan = first_part_of(self.job, self.plan, self._source, self._inventory)

    def _is_up_to_date_for_a_reader(self, manifest: Manifest) -> bool:
        """Plans without the right to write, which a sync with nothing to change does not need."""
        destination = self.job.destination
        with (
            read_locked(destination),
            disk_errors(destination.root),
            TemporaryDirectory() as folder,
        ):
            if destination.receipt.exists() and not destination.journal.exists():
                self._inventory.scratch = Path(folder)
                self._make_plan(manifest)
                is_current = is_up_to_date(self.job, self.plan, read_only=True)
                self.is_up_to_date = is_current and not self._inventory.is_unsaved
        return self.is_up_to_date

    def _open_transfer(self, steps: Sequence[Step]) -> None:
        counters = self.peering, self.progress, self.tally
        opener = Transferring(self.job, self._source, self._space, *counters, self._checkpoint)
        self._run_step, self.width = opener.open(self.plan, steps, self._transferring)

    def _tidy_work_area(self) -> None:
        destination, plan = self.job.destination, self.plan
        pending = plan.pending if destination.work.exists() else ()
        resumable = (todo.item.identity for todo in pending if todo.resumed_bytes)
        finished = (record for record in plan.present if record.root != destination.root)
        unselected = work.folders_for(destination, plan.unselected)
        work.tidy(destination, work.folders_of(finished, resumable).union(unselected))
        make_holdable(destination)

    def _checkpoint(self) -> None:
        raise_if_cancelled()
        self._lease.confirm()


@contextmanager
def _marking_rot(destination: Destination) -> Iterator[None]:
    try:
        yield
    except RotFound as rot:
        write_marks(destination, read_marks(destination) | {rot.path: "content changed"})
        raise


def read_manifest(job: Job) -> Manifest:
    manifest = read_source(job.source, job.options, False, job.destination, job.is_repair)
    named_items(manifest, job.options)  # so that a mistyped glob creates no destination
    require_first_items(manifest, job.options)
    return with_source_digest(manifest)


def plan_anew(inventory: Inventory, job: Job) -> Plan:
    """Reads the source for a job with other options, since its items depend on those."""
    manifest = read_manifest(job)
    with closing(open_source(manifest.data_urls, job.options.read_policy())) as source:
        return make_plan(job, manifest, source, inventory)


def _idle_result(job: Job, manifest: Manifest | None = None) -> SyncResult | None:
    started = time.monotonic()
    if not (idle := idle_state(job, manifest)):
        return None
    seconds = time.monotonic() - started
    return SyncResult(
        cached=idle.items, seconds=seconds, receipt=idle.receipt, unproven=idle.unproven
    )


def result_if_up_to_date(job: Job) -> SyncResult | None:
    """The result of a sync that has nothing to do, or else None. Raises for a bad manifest."""
    if os.path.exists(job.destination.journal):
        return None
    if idle := _idle_result(job):
        return idle
    manifest = read_manifest(job)
    with disk_errors(job.destination.root):
        receipt = read_receipt(job.destination)
    if job.options.force or not receipt or receipt.origin.created != manifest.created:
        return None
    with SyncRun(job) as run:
        run.lock_and_plan(manifest)
        return run.result if run.is_up_to_date else None


def sync(job: Job) -> SyncResult:
    """The phases of the flow `stage`, without Prefect. Failures as in `result_or_raise`."""

    def phases(job: Job) -> SyncResult:
        with SyncRun(job) as run:
            steps = run.retries.call("plan", run.prepare)
            run.require_complete(run.transfer_all(steps))
            if not run.is_up_to_date:
                run.retries.call("catalog", run.catalog)
                run.publish()
            return run.result

    return result_or_raise(first_then_rest, job, phases)
