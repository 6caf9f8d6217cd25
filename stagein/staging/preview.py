"""What `sync` would do, without a lock and without a change."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stagein.destination.collisions import InTheWay
from stagein.destination.disk_space import bytes_under, free_bytes
from stagein.destination.durable import disk_errors
from stagein.destination.inventory import Inventory
from stagein.destination.journal import require_no_journal
from stagein.destination.previous import kept_bytes
from stagein.destination.waiting import WaitingUpdate, waiting_update
from stagein.errors import DestinationError
from stagein.model import Kind, Manifest, Untar
from stagein.sources import open_source
from stagein.spool import Spool
from stagein.staging.changes import Change, fetches, leftovers
from stagein.staging.job import Job, SyncOptions
from stagein.staging.plan import is_up_to_date
from stagein.staging.preflight import preflight
from stagein.staging.reading import read_source
from stagein.staging.reuse import with_reuse
from stagein.staging.selection import disk_estimate, select
from stagein.staging.sync import plan_anew, read_manifest
from stagein.staging.unrelated import is_judged_early, require_related
from stagein.staging.versions import allowed_plan, foreseen_version
from stagein.staging.whole import plan_keeping_whole
from stagein.transfer.unzip import may_be_zip, zip_sizes
from stagein.units import counted


@dataclass(frozen=True)
class Preview:
    kind: Kind
    host: str
    created: str
    samples: int | None
    changes: Sequence[Change]
    cached: int
    bytes_to_fetch: int | None
    peak_disk_bytes: int | None  # beyond what the destination takes now
    free_bytes: int | None = None
    warnings: Sequence[str] = ()  # what would make the sync fail
    notes: Sequence[str] = ()
    version: str | None = None  # if it can be known before staging
    waiting: WaitingUpdate | None = None
    ok = True  # a plan that cannot be made is an error

    @property
    def add(self) -> list[str]:
        return [change.path for change in self.changes if change.action == "add"]

    @property
    def replace(self) -> list[str]:
        return [change.path for change in self.changes if change.action == "replace"]

    @property
    def delete(self) -> list[str]:
        return [change.path for change in self.changes if change.action == "delete"]


def preview_manifest(source: str, options: SyncOptions) -> Preview:
    """Previews from the manifest alone, as for an empty destination."""
    whole = read_source(source, options, alone=options.split is None)  # a split needs the sizes
    manifest = select(whole, options).manifest if whole.complete else whole
    changes = Spool(Change("add", item.path, "new", item.size) for item in manifest.items)
    sized = manifest.complete and all(change.size is not None for change in changes)
    size = sum(change.size or 0 for change in changes) if sized else None
    peak = _peak_disk(manifest, options) if sized else None
    version = foreseen_version(manifest, ((item, None) for item in manifest.items))
    return Preview(*_described(manifest), changes, 0, size, peak, version=version)


def _peak_disk(manifest: Manifest, options: SyncOptions) -> int | None:
    """None if it rests on a zip whose central directory cannot be read."""
    sizes: dict[str, int] = {}
    if zips := list(filter(may_be_zip, manifest.items)):
        with closing(open_source(manifest.data_urls, options.read_policy())) as source:
            sizes, _ = zip_sizes(source, zips)
    if any(".zip" in item.path.lower() and item.path not in sizes for item in zips):
        return None
    return sum(sizes.get(item.path, disk_estimate(item)) for item in manifest.items)


def preview(job: Job) -> Preview:
    manifest = read_manifest(job)
    require_no_journal(job.destination)
    policy = job.options.read_policy()
    with (
        closing(open_source(manifest.data_urls, policy)) as source,
        disk_errors(job.destination.root),
        TemporaryDirectory() as scratch,
    ):
        inventory = Inventory(job.destination, job.options.mutable_globs, Path(scratch))
        plan = plan_keeping_whole(job, manifest, source, inventory)
        plan = allowed_plan(job, plan, partial(plan_anew, inventory))
        free = free_bytes(job.destination.root)
        problems = [str(todo.refusal) for todo in plan.pending if todo.refusal]
        try:
            with disk_errors("Cannot publish"):
                plan = preflight(job, plan, reads_files=False) if plan.pending else plan
        except InTheWay:
            raise
        except DestinationError as error:  # someone who can only read may still plan
            problems.append(str(error))
        if is_judged_early(job, plan):
            require_related(job.with_options(prune=False), plan)
        plan = with_reuse(job, plan)
        is_current = is_up_to_date(job, plan, read_only=True)
        version = foreseen_version(plan.manifest, plan.with_records())
        changes, dropped = Spool(fetches(job, plan)), Spool(leftovers(job, plan))
        changes.extend(dropped if job.options.prune else ())
    missing = plan.disk_needed + job.options.min_free - free if plan.pending else 0
    kept = kept_bytes(job.destination) if missing > 0 else 0
    if missing > kept:
        problems.append("The destination's disk has too little room.")
    waiting = waiting_update(job.destination)
    notes = [str(waiting)] if waiting else []
    if 0 < missing <= kept and missing > bytes_under(job.destination.aside):
        notes.append("It would delete the kept previous version, to make room.")
    if dropped and not job.options.prune:
        left = counted(len(dropped), "file")
        notes.append(f"It would set aside {left} that this version lacks; --prune deletes those.")
    tarballs = (todo for todo in plan.pending if isinstance(todo.item.sink, Untar))
    if job.options.prune and plan.receipt and any(tarballs):
        notes.append("What a new tarball has dropped, or brings back, shows only once it is read.")
    return Preview(
        *_described(plan.manifest),
        changes=changes,
        cached=len(plan.present),
        bytes_to_fetch=plan.bytes_to_fetch,
        peak_disk_bytes=plan.disk_needed,
        free_bytes=free,
        warnings=problems,
        notes=notes,
        waiting=waiting,
        version=plan.receipt.version if is_current and plan.receipt else version,
    )


def _described(manifest: Manifest) -> tuple[Kind, str, str, int | None]:
    counts = [item.shard.samples for item in manifest.items if item.shard]
    total = sum(filter(None, counts)) if counts and None not in counts else None
    samples = total if manifest.samples is None else manifest.samples
    return manifest.kind, manifest.host, manifest.created, samples


def preview_of(source: str, dest: str | None, options: Mapping[str, Any]) -> Preview:
    """Its `changes` lie on disk if they are many."""
    if dest is None:
        return preview_manifest(source, SyncOptions.from_keywords(**options))
    return preview(Job.from_keywords(source, dest, **options))
