"""Decides what a sync has to do, and changes nothing."""

import logging
import os
import stat
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from stagein.destination import work
from stagein.destination.collisions import in_the_way
from stagein.destination.hold import is_held
from stagein.destination.ownership import Ownership
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import Origin, Receipt, published_records, read_marks, read_receipt
from stagein.destination.records import Record
from stagein.errors import DataError, ManifestError, UsageError, bullets
from stagein.manifests.created import is_older, is_unclear
from stagein.manifests.locate import digest_of
from stagein.model import Copy, CutSamples, Item, Manifest, Untar
from stagein.paths import matches, plain_glob
from stagein.sources import Source, redact
from stagein.staging.job import Job
from stagein.staging.survey import Survey
from stagein.tree import lstat

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pending:
    """An item that is not here yet."""

    item: Item
    refusal: DataError | None = None  # it is known to be wrong at the source
    adoptable: bool = False  # a file in its place may be this item
    foreign: bool = False  # that file is someone else's, and may not be replaced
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


def _is_named(item: Item, globs: Sequence[str]) -> bool:
    names = [item.path]
    if isinstance(item.sink, Untar):
        folder = "/".join(filter(None, (item.sink.extract_to, item.sink.top)))
        names += [folder, f"{folder}/"] if folder else []
    return any(matches(name, globs) for name in names)


def make_plan(job: Job, whole: Manifest, source: Source) -> Plan:
    manifest = select(whole, job.options.only)
    origin = _origin(job, whole, partial=manifest is not whole)
    receipt = read_receipt(job.destination)
    if receipt and not job.options.allow_older:
        _require_not_older(origin, receipt.origin)
    published = published_records(job.destination, receipt)

    survey = Survey(source)
    survey.look_at([item for item in manifest.items if not item.is_hashed])
    items = [item if item.is_hashed else survey.completed(item) for item in manifest.items]
    same_version = receipt is not None and receipt.origin.names_same_version(origin)
    present = {} if job.options.force else _intact(job, items, published, same_version)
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
        receipt=receipt,
        published=published,
        present=present,
        pending=_with_places_checked(job, pending, published),
    )


def is_up_to_date(job: Job, plan: Plan) -> bool:
    """Whether there is nothing to fetch, and nothing to publish either."""
    if plan.pending or plan.receipt is None or read_marks(job.destination):
        return False
    staged, asked = plan.receipt.origin, plan.origin
    if staged != asked and is_held(job.destination):
        # Who asked, and by which URL, is no reason to wait for a job to end.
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


def _intact(
    job: Job, items: Sequence[Item], published: Sequence[Record], same_version: bool
) -> dict[str, Record]:
    """The records that serve. A source without hashes or tags is trusted for one `created`."""
    marks, mutable = read_marks(job.destination), job.options.mutable_globs
    sure = {item.identity for item in items if item.is_identifiable}
    wanted = {item.identity for item in items} if same_version else sure
    present = {
        record.header.identity: record
        for record in work.finished_records(job.destination)
        if record.header.identity in sure and is_intact(record, {}, mutable)
    }
    # Mutable or not, a shard that the manifest counts on must be there to be indexed.
    root = job.destination.root
    wanted = wanted - {i.identity for i in items if i.shard and not os.path.exists(root / i.path)}
    for record in published:
        identity = record.header.identity
        if identity in wanted and identity not in present and is_intact(record, marks, mutable):
            present[identity] = record
    return present


def _resumed(job: Job, item: Item) -> int:
    if job.options.force or not job.can_resume(item):
        return 0
    return work.partial_bytes(job.destination, item.identity, item.path)


def _with_places_checked(
    job: Job, pending: list[Pending], published: list[Record]
) -> list[Pending]:
    """Finds what is sure to be in the way before anything is fetched, and what may be adopted."""
    root, options = job.destination.root, job.options
    blocked, checked = [], []
    with closing(Ownership(published)) as owners:
        for todo in pending:
            item = todo.item
            found = None if isinstance(item.sink, Untar) else lstat(f"{root}/{item.path}")
            if found is None or not stat.S_ISREG(found.st_mode):
                checked.append(todo)
                continue
            owner = owners.of(item.path)
            foreign = not (owner or options.overwrite or matches(item.path, options.mutable_globs))
            fits = isinstance(item.sink, CutSamples) or found.st_size == item.disk_size
            if foreign and not fits:
                blocked.append(item.path)
            # Our own file is worth hashing only if it was touched: else its record tells.
            known = owner is not None and owner.entry.mtime_ns == found.st_mtime_ns
            comparable = isinstance(item.sink, Copy) and item.sha256 is not None
            adoptable = fits and comparable and not known and not options.force
            checked.append(replace(todo, adoptable=adoptable, foreign=foreign))
    if blocked:
        raise in_the_way(root, blocked)
    return checked
