"""What `sync` would do, without a lock and without a change."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from stagein.destination.collisions import InTheWay
from stagein.destination.disk_space import free_bytes
from stagein.destination.durable import disk_errors
from stagein.destination.inventory import Inventory
from stagein.destination.journal import require_no_journal
from stagein.errors import DestinationError
from stagein.manifests.locate import load
from stagein.model import Item, Kind, Manifest
from stagein.sources import open_source
from stagein.staging.job import Job, SyncOptions, source_url
from stagein.staging.plan import disk_estimate, make_plan, select
from stagein.staging.preflight import preflight
from stagein.staging.sync import read_manifest


@dataclass(frozen=True)
class Preview:
    kind: Kind
    host: str
    created: str
    samples: int | None
    to_fetch: Sequence[Item]
    cached: int
    bytes_to_fetch: int | None
    peak_disk_bytes: int | None  # beyond what the destination takes now
    free_bytes: int | None = None
    warnings: Sequence[str] = ()  # what would make the sync fail
    ok = True  # a plan that cannot be made is an error


def preview_manifest(source: str, options: SyncOptions) -> Preview:
    """Previews from the manifest alone, as for an empty destination."""
    policy = options.read_policy()
    mirrors = [source_url(url) for url in options.mirrors]
    whole = load(source_url(source), policy, mirrors, options.keep_compressed, alone=True)
    manifest = select(whole, options.only) if whole.complete else whole
    sized = manifest.complete and all(item.size is not None for item in manifest.items)
    size = sum(item.size or 0 for item in manifest.items) if sized else None
    peak = sum(map(disk_estimate, manifest.items)) if sized else None
    return Preview(*_described(manifest), manifest.items, 0, size, peak)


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
        plan = make_plan(job, manifest, source, inventory)
        free = free_bytes(job.destination.root)
        problems = [str(todo.refusal) for todo in plan.pending if todo.refusal]
        try:
            with disk_errors("Cannot publish"):
                plan = preflight(job, plan, reads_files=False) if plan.pending else plan
        except InTheWay:
            raise
        except DestinationError as error:  # someone who can only read may still plan
            problems.append(str(error))
    if plan.pending and plan.disk_needed + job.options.min_free > free:
        problems.append("The destination's disk has too little room.")
    return Preview(
        *_described(plan.manifest),
        to_fetch=[todo.item for todo in plan.pending],
        cached=len(plan.present),
        bytes_to_fetch=plan.bytes_to_fetch,
        peak_disk_bytes=plan.disk_needed,
        free_bytes=free,
        warnings=problems,
    )


def _described(manifest: Manifest) -> tuple[Kind, str, str, int | None]:
    counts = [item.shard.samples for item in manifest.items if item.shard]
    total = sum(filter(None, counts)) if counts and None not in counts else None
    samples = total if manifest.samples is None else manifest.samples
    return manifest.kind, manifest.host, manifest.created, samples
