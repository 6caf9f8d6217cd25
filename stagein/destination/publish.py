"""Publishing: from verified work to a ready destination, all or nothing."""

import logging
import time
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from stagein.destination import journal, work
from stagein.destination.aside import discard_aside
from stagein.destination.collisions import Collisions
from stagein.destination.content import drop_rotten_links
from stagein.destination.departures import Departures
from stagein.destination.durable import flush_tree
from stagein.destination.first_part import only_adds
from stagein.destination.first_view import drop_first_part
from stagein.destination.hidden import location
from stagein.destination.history import Abandoned, difference, next_history
from stagein.destination.hold import without_holders
from stagein.destination.layout import Destination, encode_state
from stagein.destination.lock import Lease
from stagein.destination.originals import SourceFiles, read_originals, write_originals
from stagein.destination.ownership import Ownership
from stagein.destination.previous import Keeper
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import (
    Origin,
    Receipt,
    added_indexes,
    read_marks,
    read_receipt,
    stream_records,
)
from stagein.destination.records import Record, read_records, version_from
from stagein.destination.upgrade import drop_what_jobs_had
from stagein.destination.waiting import NO_WAIT, Wait
from stagein.errors import bullets
from stagein.spool import Spool, Subset
from stagein.tree import lstat

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """All that the next receipt will list."""

    origin: Origin
    records: Sequence[Record]  # published ones that stay, and finished ones from the work area
    derived: Record  # the indexes and catalogs, in a tree of their own in the work area
    shards: int
    samples: int
    warnings: list[str]


class Published(NamedTuple):
    receipt: Receipt
    pruned: int = 0
    left_over: int = 0  # files that were set aside
    displaced: Sequence[str] = ()


class _Contents:
    """What one pass over a version's records tells: there may be millions."""

    def __init__(self, version: Version, root: Path) -> None:
        kept, fresh, incoming = array("I"), array("I"), array("I")
        self.files = self.size = 0
        total = int(version.derived.header.digest, 16)
        for at, record in enumerate(version.records):
            header, is_kept = record.header, record.root == root
            (kept if is_kept else fresh).append(at)
            if not is_kept or header.role == "spare":
                incoming.append(at)
            self.files += header.files
            self.size += header.size
            total += int(header.digest, 16)
        self.digest = version_from(total)
        self.kept, self.fresh = Subset(version.records, kept), Subset(version.records, fresh)
        self.incoming = Subset(version.records, incoming)  # those that the last version lacks


def publish(
    destination: Destination,
    lease: Lease,
    version: Version,
    *,
    overwrite: bool = False,
    prune: bool = False,
    unselected: Collection[str] = (),
    sources: SourceFiles | None = None,
    wait: Wait = NO_WAIT,
    keep_previous: bool = False,
    is_resumed: bool = False,
    left: Abandoned | None = None,
) -> Published:
    """Makes `version` the destination's. --prune spares the items that are `unselected`.

    Without `sources`, no file that an earlier source had in the destination may be moved.
    Jobs that hold the destination are waited for, unless this only adds the rest to a first part.
    It `is_resumed` if an earlier run finished some of the work.
    A rollback gives the version that it has `left`.
    """
    contents, last = _Contents(version, destination.root), read_receipt(destination)
    fresh, digest, old = contents.fresh, contents.digest, _old_records(destination, last)
    mutable, indexes = version.origin.mutable, added_indexes(destination)
    sources = sources or SourceFiles(listed := read_originals(destination), listed)
    marks, originals = read_marks(destination), sources.originals
    staged = Destination(version.derived.root)
    staged.state.mkdir(exist_ok=True)
    pruned = left_over = 0

    with ExitStack() as stack:
        owners = stack.enter_context(closing(Ownership(old, contents.kept)))
        going = Subset.where(old, lambda record: not owners.keeps(record))
        is_rest = not indexes and only_adds(last, version.origin, going)
        if not is_rest:
            undone = "it is not rolled back" if left else "the update is verified but not published"
            has_waited = stack.enter_context(without_holders(destination, undone, wait, digest))
            if has_waited and not all(
                is_intact(record, {}, mutable if left else ())
                for record in chain(fresh, [version.derived])
            ):
                raise work.missing_work(destination)
            if last and not left and (has_waited or is_resumed):
                drop_rotten_links(fresh)
        trees = [*work.keep_only(destination, fresh), staged.root]
        with journal.clearing(destination) as clear, staged.records.open("wb") as out:
            keeper = Keeper(destination, owners, clear)
            if not last or last.version != digest:
                keeper.update_to(staged, last if keep_previous else None)
            collisions = Collisions(
                destination.root,
                owners,
                clear,
                mutable,
                indexes,
                sources,
                keeper.replace,
            )
            displaced = collisions.resolve(trees, overwrite)
            if last and last.version != digest:
                stale = [
                    p for p in indexes if not (owners.of(p) or lstat(location(staged.root, p)))
                ]
                _drop_stale_indexes(stale, clear)
            for record in version.records:
                record.with_role("data").copy_to(out)
            version.derived.copy_to(out)
            departures = Departures(destination, staged, owners, keeper, clear, originals, marks)
            for record, entries in owners.left_behind():
                if record.header.role == "derived":
                    departures.delete(entries)
                elif prune and record.header.item not in unselected:
                    pruned += departures.delete(entries)
                else:
                    left_over += departures.set_aside(record, entries)
            departures.name_originals()
            departures.remove_folders(collisions.folders_in_the_way, trees)
            if originals or destination.originals.exists():
                write_originals(staged, _staying(destination, originals, displaced))
            _carry_marks_over(marks, owners, staged, clear)

        receipt = Receipt(
            origin=version.origin,
            version=digest,
            published_at=int(time.time()),
            files=contents.files,
            size=contents.size,
            shards=version.shards,
            samples=version.samples,
            warnings=version.warnings,
            records_bytes=staged.records.stat().st_size,
        )
        staged.receipt.write_bytes(receipt.encode())
        outgoing = Subset.where(going, lambda record: record.header.role == "data")
        change = difference(outgoing, contents.incoming, owners)
        staged.history.write_bytes(next_history(destination, receipt, change, left))
        keeper.add_state()
        flush_tree(staged.root.parent)
        lease.renew()
        if not is_rest:
            drop_first_part(destination)
            drop_what_jobs_had(destination)
        journal.commit(destination, trees, work.folders_for(destination, unselected))
    if prune or not last or last.version != digest:
        discarded = discard_aside(destination, unselected, departures.batch)
        pruned += discarded if prune else 0
    return Published(receipt, pruned, left_over, displaced + departures.displaced)


def _staying(destination: Destination, paths: Set[str], displaced: Sequence[str]) -> Iterator[str]:
    moved = set(displaced)
    return (path for path in paths if path not in moved and lstat(destination.root / path))


def _old_records(destination: Destination, last: Receipt | None) -> Sequence[Record]:
    """Those of what is published, even if its receipt is gone."""
    if last:
        return Spool(stream_records(destination, last))
    file = destination.records
    return Spool(read_records(file, destination.root) if file.is_file() else ())


def _carry_marks_over(
    marks: Mapping[str, str], owners: Ownership, staged: Destination, clear: journal.Clearing
) -> None:
    if remaining := {path: why for path, why in marks.items() if owners.is_kept(path)}:
        staged.marks.write_bytes(encode_state({"problems": remaining}))
    elif marks:
        clear(("remove", str(staged.marks.relative_to(staged.root))))


def _drop_stale_indexes(paths: Sequence[str], clear: journal.Clearing) -> None:
    for path in paths:
        clear(("remove", path))
    if paths:
        _log.warning(
            "The data has changed, so the indexes that `stagein index` wrote are removed. "
            "Run it again:%s",
            bullets(paths),
        )
