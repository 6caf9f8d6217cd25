"""Decides what a sync has to do. It changes no data."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from stagein.destination import work
from stagein.destination.history import abandoned_version, read_history
from stagein.destination.hold import is_held
from stagein.destination.inventory import Inventory
from stagein.destination.originals import SourceFiles
from stagein.destination.part import Part, parse_split
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import Origin, Receipt, has_marks, read_receipt
from stagein.destination.records import Record
from stagein.errors import DataError, ManifestError, StageinError
from stagein.manifest_kinds import traits_of
from stagein.manifests.created import is_older, is_unclear
from stagein.manifests.lists import require_no_fallback
from stagein.manifests.version import known_version
from stagein.model import BY_ALL, Copy, FileEntry, Item, Manifest
from stagein.sources import Source, redact
from stagein.spool import Index, Keys, Spool, batched
from stagein.staging.in_place import source_files_in_dest
from stagein.staging.job import Job
from stagein.staging.proofs import is_proven_in_segments, require_hashes
from stagein.staging.selection import disk_estimate, select
from stagein.staging.staged_source import at_origin, manifest_digest, original_of
from stagein.staging.survey import Survey
from stagein.transfer.reuse import LocalCopy
from stagein.transfer.unzip import may_be_zip, zip_sizes

T = TypeVar("T")
_SURVEYED_AT_ONCE = 10_000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)  # with slots, it would take several times as long to pickle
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
    """Its lists may be millions long, and lie on disk. Each pass over one has its cost."""

    manifest: Manifest  # its items are the selection
    origin: Origin
    unselected: Set[str]
    receipt: Receipt | None
    published: Sequence[Record]
    # Each item is in one of these two, in its order. A record is published or in the work area.
    present: Sequence[Record]
    pending: Spool[Pending]
    sources: SourceFiles = field(default_factory=SourceFiles)

    @cached_property
    def named(self) -> Set[str]:
        """The paths of the items."""
        return Keys(item.path for item in self.manifest.items)

    def drops(self, path: str) -> bool:
        """Whether the manifest no longer names this item, in the part or outside it."""
        return path not in self.named and path not in self.unselected

    def with_records(self) -> Iterator[tuple[Item, Record | None]]:
        return _paired(self.manifest.items, self.present, attrgetter("header.identity"))

    def with_pending(self) -> Iterator[tuple[Item, Pending | None]]:
        return _paired(self.manifest.items, self.pending, attrgetter("item.identity"))

    @property
    def bytes_to_fetch(self) -> int:
        return self._totals[0]

    @property
    def disk_needed(self) -> int:
        return self._totals[1]

    @property
    def has_repeats(self) -> bool:
        """Whether a pending item is to be copied from another."""
        return self._totals[2]

    @cached_property
    def _totals(self) -> tuple[int, int, bool]:
        fetched, disk, has_repeats = 0, 0, False
        for todo in self.pending:
            fetched += todo.bytes_to_fetch
            has_repeats |= todo.same_as is not None
            if not todo.adoptable and not todo.refusal:
                disk += (todo.unpacked_bytes or disk_estimate(todo.item)) - todo.resumed_bytes
        return fetched, disk, has_repeats


def _paired(
    items: Iterable[Item], some: Iterable[T], identity_of: Callable[[T], str]
) -> Iterator[tuple[Item, T | None]]:
    """`some` has a value for some of the items, in their order."""
    upcoming = next(rest := iter(some), None)
    for item in items:
        if upcoming is not None and identity_of(upcoming) == item.identity:
            yield item, upcoming
            upcoming = next(rest, None)
        else:
            yield item, None


def make_plan(job: Job, whole: Manifest, source: Source, inventory: Inventory) -> Plan:
    manifest, unselected, part = select(whole, job.options)
    origin = _origin(job, whole, part)
    receipt = read_receipt(job.destination)
    if receipt:
        require_no_fallback(origin, receipt.origin)
    if not job.options.allow_older and (staged := staged_origin(job, receipt, origin)):
        _require_not_older(origin, staged)
    is_same = receipt is not None and receipt.origin.manifest_digest == origin.manifest_digest
    is_lost = is_same and not job.destination.records.exists()
    known = Index(whole.items if is_lost else (), lambda i: i.path if i.is_hashed else None)
    published, intact = inventory.published(known)
    same_version = receipt is not None and receipt.origin.names_same_version(origin)
    intact, finished = ((), ()) if job.options.force else (intact, inventory.finished())
    aside = cache(lambda: by_identity(() if job.options.force else inventory.aside()))
    same_version &= traits_of(whole.kind).pins_content  # a list of names outlives data
    here = _Here(
        job.destination.root, by_identity(intact), by_identity(finished), aside, same_version
    )

    survey, zips = Survey(source), dict[int, Pending]()
    items, present, pending = Spool[Item](), Spool[Record](), Spool[Pending]()
    for stated in batched(manifest.items, _SURVEYED_AT_ONCE):
        batch = survey.complete(list(map(here.with_staged_size, stated)))
        records = list(map(here.record_for, batch))
        if job.options.verify == BY_ALL and not original_of(whole):
            records = [None if r and is_proven_in_segments(r) else r for r in records]
        absent = [item for item, record in zip(batch, records, strict=True) if not record]
        survey.look_at(at_origin(whole, absent))
        for item, record in zip(batch, records, strict=True):
            refusal = None if record and item.is_hashed else survey.refusal(item)
            items.append(item.identified())
            if record and not refusal:
                present.append(record)
                continue
            pending.append(todo := Pending(item, refusal, resumed_bytes=_resumed(job, item)))
            if not refusal and may_be_zip(item) and at_origin(whole, [item]):
                zips[len(pending) - 1] = todo
        survey.forget()
    survey.require_all()

    plan = Plan(
        manifest=replace(manifest, items=items),
        origin=origin,
        unselected=unselected,
        receipt=read_receipt(job.destination),  # it changes with its records
        published=published,
        present=present,
        pending=pending,
        sources=source_files_in_dest(job, whole),
    )
    if job.options.require_hashes:
        require_hashes(plan.with_records(), source)
    return replace(plan, pending=pending.patched(_with_zip_sizes(zips, source)))


def by_identity(records: Sequence[Record]) -> Index[Record]:
    return Index(records, lambda record: record.header.identity or None)


@dataclass(frozen=True)
class _Here:
    """The intact records, published, in the work area and set aside, by identity."""

    root: Path
    published: Index[Record]
    finished: Index[Record]
    aside: Callable[[], Index[Record]]
    same_version: bool

    def record_for(self, item: Item) -> Record | None:
        """The record that serves. A source without hashes or tags is trusted for one `created`."""
        is_sure = item.is_identifiable
        if is_sure and (record := self.finished.get(item.identity)):
            return record
        # Mutable or not, a shard that the manifest counts on must be there to be indexed.
        is_lost = item.shard and not os.path.exists(self.root / item.path)
        is_trusted = not is_lost and (is_sure or self.same_version)
        if is_trusted and (record := self.published.get(item.identity)):
            return record
        return self.aside().get(item.identity) if is_sure else None

    def with_staged_size(self, item: Item) -> Item:
        """Spares the request for the size of a hashed file that is here already."""
        is_open = item.size is None and item.sink == Copy() and len(item.objects) == 1
        if is_open and item.is_hashed and (record := self.published.get(item.identity)):
            return replace(item, objects=(replace(item.objects[0], size=record.header.size),))
        return item


def _with_zip_sizes(zips: Mapping[int, Pending], source: Source) -> Iterator[tuple[int, Pending]]:
    sizes, refusals = zip_sizes(source, [todo.item for todo in zips.values()])
    for position, todo in zips.items():
        path = todo.item.path
        yield position, replace(todo, unpacked_bytes=sizes.get(path), refusal=refusals.get(path))


def is_up_to_date(job: Job, plan: Plan, read_only: bool = False) -> bool:
    """Whether there is nothing to fetch, and nothing to publish either."""
    if plan.pending or plan.receipt is None or has_marks(job.destination, plan.origin.mutable):
        return False
    staged, asked = plan.receipt.origin, plan.origin
    if staged != asked and (read_only or is_held(job.destination)):
        # Who asked, and by which URL, is no reason to need a job's end or the right to write.
        staged = replace(staged, node=asked.node, source=asked.source, mirrors=asked.mirrors)
        if traits_of(asked.kind).is_listing and asked.part:  # nor is a change outside the part
            staged = replace(staged, created=asked.created, manifest_digest=asked.manifest_digest)
    if staged != asked:
        return False
    data = 0
    for record in plan.published:
        role = record.header.role
        data += role == "data"
        if role == "derived" and not is_intact(record, {}, asked.mutable):
            return False
        if role == "spare":
            return False
    root = job.destination.root
    return data == len(plan.present) and all(
        record.header.role == "data" and record.root == root for record in plan.present
    )


def _origin(job: Job, whole: Manifest, part: Part) -> Origin:
    split, is_compared = job.options.split, part or abandoned_version(job.destination)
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
        whole_version=known_version(whole) if is_compared else None,
    )


def staged_origin(job: Job, receipt: Receipt | None, new: Origin) -> Origin | None:
    """If a purge has taken the receipt, the history still tells the source and its `created`."""
    if receipt or not (history := read_history(job.destination)):
        return receipt.origin if receipt else None
    last = history[-1]
    host = new.host if last.source == new.source else last.source
    return replace(new, source=last.source, host=host, created=last.created, manifest_digest="")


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


def _resumed(job: Job, item: Item) -> int:
    if job.options.force or not job.can_resume(item):
        return 0
    return work.partial_bytes(job.destination, item.identity, item.path)
