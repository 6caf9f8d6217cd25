"""What `sync` would do, without a lock and without a change."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from stagein.destination.disk_space import free_bytes
from stagein.destination.durable import disk_errors
from stagein.errors import NotReady
from stagein.manifests.locate import load
from stagein.model import Item, Kind, Manifest
from stagein.sources import open_source
from stagein.staging.job import Job, SyncOptions, source_url
from stagein.staging.plan import disk_estimate, make_plan, select
from stagein.staging.sync import read_manifest


@dataclass(frozen=True)
class Preview:
    kind: Kind
    host: str
    created: str
    to_fetch: Sequence[Item]
    cached: int
    bytes_to_fetch: int | None
    peak_disk_bytes: int | None  # beyond what the destination takes now
    samples: int | None
    free_bytes: int | None = None
    warnings: Sequence[str] = ()  # what would make the sync fail
    ok = True  # a plan that cannot be made is an error


def preview_manifest(source: str, options: SyncOptions) -> Preview:
    """From the manifest alone, as for an empty destination."""
    policy = options.read_policy()
    mirrors = [source_url(url) for url in options.mirrors]
    whole = load(source_url(source), policy, mirrors, options.keep_compressed, alone=True)
    manifest = select(whole, options.only) if whole.complete else whole
    items = manifest.items
    sized = manifest.complete and all(item.size is not None for item in items)
    return Preview(
        kind=manifest.kind,
        host=manifest.host,
        created=manifest.created,
        to_fetch=items,
        cached=0,
        bytes_to_fetch=sum(item.size or 0 for item in items) if sized else None,
        peak_disk_bytes=sum(map(disk_estimate, items)) if sized else None,
        samples=_samples(manifest),
    )


def preview(job: Job) -> Preview:
    manifest = read_manifest(job)
    if os.path.exists(job.destination.journal):
        raise NotReady(
            f"An update of {job.destination.root} is being published, or was cut off. "
            "`stagein sync` finishes it."
        )
    policy = job.options.read_policy()
    with (
        closing(open_source(manifest.data_urls, policy)) as source,
        disk_errors(job.destination.root),
    ):
        plan = make_plan(job, manifest, source)
        free = free_bytes(job.destination.root)
    problems = [str(todo.refusal) for todo in plan.pending if todo.refusal]
    if plan.pending and plan.disk_needed + job.options.min_free > free:
        problems.append("The destination's disk has too little room.")
    return Preview(
        kind=manifest.kind,
        host=manifest.host,
        created=manifest.created,
        to_fetch=[todo.item for todo in plan.pending],
        cached=len(plan.present),
        bytes_to_fetch=plan.bytes_to_fetch,
        peak_disk_bytes=plan.disk_needed,
        samples=_samples(plan.manifest),
        free_bytes=free,
        warnings=problems,
    )


def _samples(manifest: Manifest) -> int | None:
    if manifest.samples is not None:
        return manifest.samples
    counts = [item.shard.samples for item in manifest.items if item.shard]
    known = [count for count in counts if count is not None]
    return sum(known) if counts and known == counts else None
