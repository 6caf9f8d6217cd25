"""Repairs damage by the cheapest way that works: from the receipt, by ranges, or by the item."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from stagein.auditing.fixes import beyond_ranges, bytes_in, strategy_for
from stagein.auditing.inspector import Damage, Inspector
from stagein.auditing.job import AuditJob
from stagein.auditing.patching import NeedsRestage, Patcher
from stagein.auditing.refetch import PieceFetcher
from stagein.auditing.target import AuditTarget
from stagein.destination.durable import disk_errors
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import version_of
from stagein.errors import DataError, ItemsFailed, NotReady, SourceError, StageinError
from stagein.manifest_kinds import traits_of
from stagein.model import Copy, Item, Manifest, Untar
from stagein.options import InRepair
from stagein.paths import matches
from stagein.progress import Progress, Tally
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import ThreadPool, io_threads, parallel_map
from stagein.sources import open_source
from stagein.spool import Keys, Spool
from stagein.staging.job import DEFAULT_MUTABLE, SYNC_OPTIONS, Job, SyncOptions
from stagein.staging.peering import Peering
from stagein.staging.retry import RetryPolicy
from stagein.staging.staged_source import at_origin, manifest_digest
from stagein.staging.survey import Survey
from stagein.staging.sync import SyncResult, SyncRun, read_manifest


@dataclass
class Repair:
    """Repairs damage that is marked already. A mark goes when its file has read back right."""

    _job: AuditJob
    _target: AuditTarget
    _inspector: Inspector
    _found: dict[str, Damage]
    _progress: Progress

    def __post_init__(self) -> None:
        min_free = self._job.options.min_free if self._job.options else 0
        self._patcher = Patcher(self._job.destination, min_free, self._checkpoint)
        self.left = {path: each for path, each in self._found.items() if each.kind != "touched"}
        self._touched = [each for each in self._found.values() if each.kind == "touched"]
        self._mutable = self._target.receipt.origin.mutable  # no repair changes those files
        self.tally, self._peering = Tally(), Peering()
        self.bytes_from_peers, self.displaced = 0, self._patcher.displaced

    def run(self) -> None:
        try:
            for damage in [each for each in self.left.values() if strategy_for(each) == "receipt"]:
                self._try([damage], partial(self._patcher.restore, damage))
            if not self.left:
                return
            staging = _staging_job(self._job, self._target.receipt.origin)
            retries = RetryPolicy(staging.options.retry_for, self._progress)
            retries.call("repair", partial(self._repair_by_ranges, staging))
        finally:
            self.bytes_from_peers = sum(self._peering.received.values())
            self._record_mtimes()
            self._target.mark(self.left.values(), clear_others=True, but=self._mutable)
        if self.left:
            self._stage_again(staging)

    def _record_mtimes(self) -> None:
        try:
            self._target.record_mtimes(self._touched)
        except BaseException:
            self.left |= {each.entry.path: each for each in self._touched}
            raise

    def _checkpoint(self) -> None:
        raise_if_cancelled()
        self._target.confirm()

    def _repair_by_ranges(self, staging: Job) -> None:
        manifest = _read_same_manifest(staging, self._target.receipt)
        damaged = {damage.item for damage in self.left.values()}
        items = {item.path: item for item in manifest.items if item.path in damaged}
        wanted = self._suited_to_ranges(items)
        if not wanted:
            return
        same_file: dict[object, list[Damage]] = defaultdict(list)
        for damage in wanted:
            same_file[self._patcher.identity_of(damage.entry)].append(damage)
        size = sum(bytes_in(names[0]) for names in same_file.values())
        self._progress.start("repair", size)
        origin = self._target.receipt.origin
        policy = staging.options.read_policy(self.tally.add)
        with (
            closing(open_source(manifest.data_urls, policy)) as source,
            self._peering.following(manifest, origin, size, policy, is_repair=True) as parents,
            ThreadPool(io_threads()) as readers,
        ):
            survey = Survey(source)
            unknown = (items[each.item] for each in wanted)
            survey.look_at([i for i in unknown if i.size is None or (parents and not i.is_hashed)])
            survey.require_all()

            def repair(names: list[Damage]) -> None:
                item = survey.completed(items[names[0].item])
                peers = parents, bool(at_origin(manifest, [item]))
                on_bytes = self._progress.advance
                fetcher = PieceFetcher(item, names[0].entry, source, readers, on_bytes, *peers)
                try:
                    self._try(names, partial(self._patcher.rewrite, names, fetcher))
                except StageinError as error:
                    failures[names[0].entry.path] = error

            failures: dict[str, StageinError] = {}
            list(parallel_map(repair, same_file.values(), io_threads()))
            self._peering.is_complete = not failures
        raise_if_cancelled()
        if failures:
            raise ItemsFailed(failures)

    def _suited_to_ranges(self, items: dict[str, Item]) -> list[Damage]:
        """The damage to repair by ranges: none in an item that is staged again in any case."""

        def lies_in_source(damage: Damage) -> bool:
            sink = Copy if damage.entry.offset is None else Untar
            item = items.get(damage.item)
            return (
                strategy_for(damage) == "ranges"
                and item is not None
                and isinstance(item.sink, sink)
            )

        whole = beyond_ranges(self.left.values())
        whole.update(damage.item for damage in self.left.values() if not lies_in_source(damage))
        return [damage for damage in self.left.values() if damage.item not in whole]

    def _try(self, names: Sequence[Damage], repair: Callable[[], Sequence[int] | None]) -> None:
        """Calls `repair`, and reads back the pieces that it wrote. What fails stays in `left`."""
        self._checkpoint()
        try:
            with disk_errors(f"Cannot repair {names[0].entry.path}"):
                written = repair() or ()
        except NeedsRestage:
            return
        for item, entry, *_ in names:
            damage = self._inspector.inspect(item, entry, suspects=written)
            if damage and damage.kind == "touched":
                self._touched.append(damage)
            if not damage or damage.kind == "touched":
                del self.left[entry.path]

    def _stage_again(self, staging: Job) -> None:
        target = self._target
        receipt, before = target.receipt, Keys(repr(record.header) for record in target.records)
        with target.unlocked():
            done = _restage(staging, receipt, self.tally)
        self.bytes_from_peers += done.bytes_from_peers
        self.displaced += done.displaced
        items = {damage.item for damage in self.left.values()}
        fresh = Spool(
            r for r in target.records if r.header.item in items or repr(r.header) not in before
        )
        self._progress.start("audit", sum(record.header.size for record in fresh))
        inspected = (
            self._inspector.inspect(record.header.item, entry, self._progress.advance)
            for record in fresh
            for entry in record.entries()
            if not matches(entry.path, receipt.origin.mutable)
        )
        self.left = {damage.entry.path: damage for damage in inspected if damage}
        target.mark(self.left.values(), clear_others=False)


def _staging_job(job: AuditJob, staged: Origin) -> Job:
    """The sync that made the receipt."""
    given = job.options or SyncOptions()
    holders = {InRepair.ASKED: given, InRepair.INHERITED: given, InRepair.STAGED: staged}
    values = {
        name: getattr(holders[option.in_repair], name)
        for name, option in SYNC_OPTIONS.items()
        if option.in_repair is not InRepair.OFF
    }
    values["mirrors"] = given.mirrors or staged.mirrors
    values["mutable"] = [glob for glob in staged.mutable if glob not in DEFAULT_MUTABLE]
    values["allow_damage"] = True  # it stages only the very files that were accepted before
    options = SyncOptions.from_keywords(**values)
    staging = Job(job.source or staged.source, job.destination.root, options)
    staging.is_repair = True
    return staging


def _read_same_manifest(job: Job, receipt: Receipt) -> Manifest:
    try:
        manifest = read_manifest(job)
    except SourceError as error:
        advice = "If the source has moved, or its URL held a secret, give it with --source."
        error.args = (f"{error} {advice}",)
        raise
    # A folder's other files may change: the receipt proves each piece.
    if not traits_of(manifest.kind).is_listing:
        _require_same(job, receipt, manifest.created, manifest_digest(manifest))
    return manifest


def _restage(job: Job, receipt: Receipt, tally: Tally) -> SyncResult:
    """Stages the marked items and the catalogs anew, only ever to the version that is there."""
    with SyncRun(job) as run:
        steps, plan = run.retries.call("plan", run.prepare), run.plan
        if not receipt.is_same_publish(plan.receipt):
            raise NotReady(
                f"Another run published in {job.destination.root} during the repair. "
                "Run the same command again."
            )
        # A folder's tags also move with a chmod, so its bytes decide.
        if not traits_of(plan.origin.kind).is_listing:
            _require_same(job, receipt, plan.origin.created, plan.origin.manifest_digest)
        errors = run.transfer_all(steps)
        tally.add(run.tally.total)
        run.require_complete(errors)
        if not run.is_up_to_date:
            # Under a manifest without hashes, the data can change while the manifest does not.
            staged = version_of(record for record in plan.published if record.header.role == "data")
            if version_of(run.catalog().records) != staged:
                raise _another_version(job, "its files differ from those that were staged")
            run.publish()
        return run.result


def _require_same(job: Job, receipt: Receipt, created: str, digest: str) -> None:
    staged = receipt.origin
    if created != staged.created:
        raise _another_version(job, f"it was created {created}, and this one {staged.created}")
    if digest != staged.manifest_digest:
        raise _another_version(job, "its manifest names other data")


def _another_version(job: Job, difference: str) -> DataError:
    return DataError(
        f"{job.shown_source} now holds another version than {job.destination.root}: {difference}. "
        "Nothing of it was used. Update with `stagein sync`, or name a copy of the staged version "
        "with --source."
    )
