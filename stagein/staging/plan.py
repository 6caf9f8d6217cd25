"""Decides what a sync has to do. It changes no data."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stagein.destination import work
from stagein.destination.hold import is_held
from stagein.destination.inventory import Inventory
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import Origin, Receipt, read_marks, read_receipt
from stagein.destination.records import Record
from stagein.errors import DataError, ManifestError, StageinError, UsageError, bullets
from stagein.manifests.created import is_older, is_unclear
from stagein.manifests.locate import digest_of
from stagein.model import CutSamples, FileEntry, Item, Manifest, Untar
from stagein.paths import matches, plain_glob
from stagein.sources import Source, redact
from stagein.staging.job import Job
from stagein.staging.survey import Survey

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pending:
    """An item that is not here yet."""

    item: Item
    refusal: DataError | None = None  # it is known to be wrong at the source
    adoptable: bool = False  # the file in its place is taken, so that it need not be fetched
    found: FileEntry | None = None  # that file, once it has verified
    obstacles: tuple[tuple[str, StageinError], ...] = ()  # folders that a tarball must not make
    resumed_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    manifest: Manifest  # its items are the selection
    origin: Origin
    unselected: frozenset[str]
    receipt: Receipt | None
    published: list[Record]
    present: dict[str, Record]  # intact records by identity, published or in the work area
    pending: list[Pending]

    @property
    def bytes_to_fetch(self) -> int:
        return sum(todo.item.size or 0 for todo in self.pending)

    @property
    def disk_needed(self) -> int:
        return sum(
            disk_estimate(todo.item) - todo.resumed_bytes
            for todo in self.pending
            if not todo.adoptable and not todo.refusal
        )


def disk_estimate(item: Item) -> int:
    size = item.disk_size or 0
    if isinstance(item.sink, CutSamples) and item.sink.source_samples:
        return size * item.sink.samples // item.sink.source_samples
    return size


def select(manifest: Manifest, only: Sequence[str]) -> Manifest:
    """The items that --only names: a tarball by its own name, or by the folder that it makes."""
    if not only:
        return manifest
    for glob in only:
        if not any(_is_named(item, [glob]) for item in manifest.items):
            raise UsageError(
                f"--only {glob!r} matches no item. It chooses whole items, which here are:"
                + bullets(item.path for item in manifest.items)
            )
    items = tuple(item for item in manifest.items if _is_named(item, only))
    return manifest if items == manifest.items else replace(manifest, items=items, samples=None)


def top_folder(sink: Untar) -> str:
    """The folder that holds all of a tarball's members, as far as the manifest tells."""
    return "/".join(filter(None, (sink.extract_to, sink.top)))


def _is_named(item: Item, globs: Sequence[str]) -> bool:
    names = [item.path]
    if isinstance(item.sink, Untar):
        folder = top_folder(item.sink)
        names += [folder, f"{folder}/"] if folder else []
    return any(matches(name, globs) for name in names)


def make_plan(job: Job, whole: Manifest, source: Source, inventory: Inventory) -> Plan:
    manifest = select(whole, job.options.only)
    origin = _origin(job, whole, partial=manifest is not whole)
    receipt = read_receipt(job.destination)
    if receipt and not job.options.allow_older:
        _require_not_older(origin, receipt.origin)
    is_same = receipt is not None and receipt.origin.manifest_digest == origin.manifest_digest
    is_lost = is_same and not job.destination.records.exists()
    identities = {item.path: item.identity for item in whole.items if is_lost and item.is_hashed}
    published, intact = inventory.published(identities)

    survey = Survey(source)
    survey.look_at([item for item in manifest.items if not item.is_hashed])
    items = [item if item.is_hashed else survey.completed(item) for item in manifest.items]
    same_version = receipt is not None and receipt.origin.names_same_version(origin)
    present = {}
    if not job.options.force:
        present = _present(job.destination.root, items, inventory.finished(), intact, same_version)
    survey.look_at([item for item in items if item.identity not in present])
    survey.require_all()

    for item in items:
        if not item.is_hashed and survey.refusal(item):
            present.pop(item.identity, None)
    pending = [
        Pending(item, survey.refusal(item), resumed_bytes=_resumed(job, item))
        for item in items
        if item.identity not in present
    ]
    return Plan(
        manifest=replace(manifest, items=tuple(items)),
        origin=origin,
        unselected=frozenset(item.path for item in whole.items) - {item.path for item in items},
        receipt=read_receipt(job.destination),  # it changes with its records
        published=published,
        present=present,
        pending=pending,
    )


def is_up_to_date(job: Job, plan: Plan, read_only: bool = False) -> bool:
    """Whether there is nothing to fetch, and nothing to publish either."""
    if plan.pending or plan.receipt is None or read_marks(job.destination):
        return False
    staged, asked = plan.receipt.origin, plan.origin
    if staged != asked and (read_only or is_held(job.destination)):
        # Who asked, and by which URL, is no reason to need a job's end or the right to write.
        staged = replace(staged, node=asked.node, source=asked.source, mirrors=asked.mirrors)
    data = [record for record in plan.published if record.header.role == "data"]
    derived = [record for record in plan.published if record.header.role == "derived"]
    spare = {record.header.item for record in plan.published if record.header.role == "spare"}
    return (
        staged == asked
        and len(data) == len(plan.present)
        and all(plan.present.get(record.header.identity) is record for record in data)
        and all(is_intact(record, {}, asked.mutable) for record in derived)
        and not (job.options.prune and spare - plan.unselected)
    )


def _origin(job: Job, whole: Manifest, partial: bool) -> Origin:
    return Origin(
        source=job.shown_source,
        mirrors=[redact(url) for url in job.mirrors],
        node=job.options.node,
        kind=whole.kind,
        host=whole.host,
        created=whole.created,
        manifest_digest=digest_of(whole),
        only=sorted(set(map(plain_glob, job.options.only))) if partial else [],
        mutable=job.options.mutable_globs,
        keep_compressed=job.options.keep_compressed,
        no_manifest=job.options.no_manifest,
        extract=list(job.options.extract),
        decompress=job.options.decompress,
    )


def _require_not_older(new: Origin, staged: Origin) -> None:
    if new.host != staged.host or new.created == staged.created:
        return
    if unclear := [text for text in (new.created, staged.created) if is_unclear(text)]:
        _log.warning(
            "Cannot tell whether this manifest is older than the staged one: `created` is %r. "
            "Write it like 2026-09-18 11:10:37.",
            unclear[0],
        )
    if is_older(new.created, than=staged.created):
        raise ManifestError(
            f"This manifest from {new.host} was created {new.created}, which is older than the "
            f"staged one, created {staged.created}. To go back to it, add --allow-older."
        )


def _present(
    root: Path, items: list[Item], finished: list[Record], intact: list[Record], same_version: bool
) -> dict[str, Record]:
    """The records that serve. A source without hashes or tags is trusted for one `created`."""
    sure = {item.identity for item in items if item.is_identifiable}
    wanted = {item.identity for item in items} if same_version else sure
    # Mutable or not, a shard that the manifest counts on must be there to be indexed.
    wanted = wanted - {i.identity for i in items if i.shard and not os.path.exists(root / i.path)}
    present = {r.header.identity: r for r in reversed(intact) if r.header.identity in wanted}
    return present | {r.header.identity: r for r in finished if r.header.identity in sure}


def _resumed(job: Job, item: Item) -> int:
    if job.options.force or not job.can_resume(item):
        return 0
    return work.partial_bytes(job.destination, item.identity, item.path)
