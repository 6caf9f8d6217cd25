"""Decides what a sync has to do. It changes no data."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from stagein.destination import work
from stagein.destination.hold import is_held
from stagein.destination.inventory import Inventory
from stagein.destination.part import Part, parse_split
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import Origin, Receipt, read_marks, read_receipt
from stagein.destination.records import Record
from stagein.errors import DataError, ManifestError, StageinError
from stagein.manifests.created import is_older, is_unclear
from stagein.manifests.lists import require_no_fallback
from stagein.model import Copy, FileEntry, Item, Manifest
from stagein.sources import Source, redact
from stagein.staging.job import Job
from stagein.staging.proofs import require_hashes
from stagein.staging.selection import disk_estimate, select
from stagein.staging.staged_source import at_origin, manifest_digest
from stagein.staging.survey import Survey
from stagein.transfer.reuse import LocalCopy
from stagein.transfer.unzip import zip_sizes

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
    unpacked_bytes: int | None = None  # of a zip, by its central directory
    local: Mapping[int, LocalCopy] = field(default_factory=dict)  # parts in the staged version
    same_as: Item | None = None  # a pending item with the same bytes

    @property
    def bytes_to_fetch(self) -> int:
        if self.same_as:
            return 0
        return (self.item.size or 0) - sum(self.item.objects[part].size or 0 for part in self.local)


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
        return sum(todo.bytes_to_fetch for todo in self.pending)

    @property
    def disk_needed(self) -> int:
        return sum(
            (todo.unpacked_bytes or disk_estimate(todo.item)) - todo.resumed_bytes
            for todo in self.pending
            if not todo.adoptable and not todo.refusal
        )


def make_plan(job: Job, whole: Manifest, source: Source, inventory: Inventory) -> Plan:
    manifest, unselected, part = select(whole, job.options)
    origin = _origin(job, whole, part)
    receipt = read_receipt(job.destination)
    if receipt:
        require_no_fallback(origin, receipt.origin)
    if receipt and not job.options.allow_older:
        _require_not_older(origin, receipt.origin)
    is_same = receipt is not None and receipt.origin.manifest_digest == origin.manifest_digest
    is_lost = is_same and not job.destination.records.exists()
    identities = {item.path: item.identity for item in whole.items if is_lost and item.is_hashed}
    published, intact = inventory.published(identities)

    survey = Survey(source)
    sizes = {} if job.options.force else {r.header.identity: r.header.size for r in intact}
    items = survey.complete([_with_staged_size(item, sizes) for item in manifest.items])
    names_content = whole.kind not in ("urls", "wids", "folder")  # a list of names outlives data
    same_version = receipt is not None and receipt.origin.names_same_version(origin)
    same_version &= names_content
    present = {}
    if not job.options.force:
        present = _present(job.destination.root, items, inventory.finished(), intact, same_version)
    survey.look_at(at_origin(whole, [item for item in items if item.identity not in present]))
    survey.require_all()

    if job.options.require_hashes:
        require_hashes(items, present, source)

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
        unselected=unselected,
        receipt=read_receipt(job.destination),  # it changes with its records
        published=published,
        present=present,
        pending=_with_zip_sizes(pending, source, whole),
    )


def _with_zip_sizes(pending: list[Pending], source: Source, whole: Manifest) -> list[Pending]:
    fetched = at_origin(whole, [todo.item for todo in pending if not todo.refusal])
    sizes, refusals = zip_sizes(source, fetched)
    return [
        replace(todo, unpacked_bytes=sizes.get(path), refusal=refusals.get(path))
        if (path := todo.item.path) in sizes or path in refusals
        else todo
        for todo in pending
    ]


def is_up_to_date(job: Job, plan: Plan, read_only: bool = False) -> bool:
    """Whether there is nothing to fetch, and nothing to publish either."""
    if plan.pending or plan.receipt is None or read_marks(job.destination):
        return False
    staged, asked = plan.receipt.origin, plan.origin
    if staged != asked and (read_only or is_held(job.destination)):
        # Who asked, and by which URL, is no reason to need a job's end or the right to write.
        staged = replace(staged, node=asked.node, source=asked.source, mirrors=asked.mirrors)
        if asked.kind == "folder" and asked.part:  # nor is a change outside the part
            staged = replace(staged, created=asked.created, manifest_digest=asked.manifest_digest)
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


def _origin(job: Job, whole: Manifest, part: Part) -> Origin:
    split = job.options.split
    return Origin(
        source=job.shown_source,
        mirrors=[redact(url) for url in job.mirrors],
        node=job.options.node,
        kind=whole.kind,
        host=whole.host,
        created=whole.created,
        manifest_digest=manifest_digest(whole),
        only=list(part.only),
        exclude=list(part.exclude),
        split=None if split is None else str(parse_split(split)),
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


def _with_staged_size(item: Item, sizes: Mapping[str, int]) -> Item:
    """Spares the request for the size of a hashed file that is here already."""
    if item.size is None and item.is_hashed and item.sink == Copy() and len(item.objects) == 1:
        return replace(item, objects=(replace(item.objects[0], size=sizes.get(item.identity)),))
    return item


def _resumed(job: Job, item: Item) -> int:
    if job.options.force or not job.can_resume(item):
        return 0
    return work.partial_bytes(job.destination, item.identity, item.path)
