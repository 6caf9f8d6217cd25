"""Publishing: from verified work to a ready destination, all or nothing."""

import logging
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from stagein.destination import journal, work
from stagein.destination.collisions import Collisions
from stagein.destination.durable import flush_tree
from stagein.destination.first_part import only_adds
from stagein.destination.history import Abandoned, difference, next_history
from stagein.destination.hold import without_holders
from stagein.destination.layout import Destination, encode_state
from stagein.destination.lock import Lease
from stagein.destination.ownership import Ownership, unmodified
from stagein.destination.previous import Keeper
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import (
    Origin,
    Receipt,
    added_indexes,
    published_records,
    read_marks,
    read_receipt,
)
from stagein.destination.records import EntryList, Record, version_of
from stagein.destination.waiting import NO_WAIT, Wait
from stagein.errors import bullets
from stagein.model import FileEntry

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
    spare: Sequence[Record] = ()  # leftovers that come back with it, from the work area


class Published(NamedTuple):
    receipt: Receipt
    pruned: int = 0
    left_over: int = 0  # files that --prune would remove
    displaced: Sequence[str] = ()


def publish(
    destination: Destination,
    lease: Lease,
    version: Version,
    *,
    overwrite: bool = False,
    prune: bool = False,
    unselected: Collection[str] = (),
    wait: Wait = NO_WAIT,
    keep_previous: bool = False,
    left: Abandoned | None = None,
) -> Published:
    """Makes `version` the destination's. The items that --only leaves `unselected` are kept.

    Jobs that hold the destination are waited for, unless this only adds the rest to a first part.
    A rollback gives the version that it has `left`.
    """
    kept = [record for record in version.records if record.root == destination.root]
    fresh = [record for record in version.records if record.root != destination.root]
    last, digest = read_receipt(destination), version_of([*version.records, version.derived])
    old = published_records(destination, last)
    mutable, indexes = version.origin.mutable, added_indexes(destination)
    was_mutable = last.origin.mutable if last else ()
    kept_offsets = {record.list_offset for record in kept}
    marks = read_marks(destination)
    staged = Destination(version.derived.root)
    staged.state.mkdir(exist_ok=True)
    pruned = left_over = 0
    is_rest = not indexes and only_adds(last, old, version.origin, kept)

    with ExitStack() as stack:
        owners = stack.enter_context(closing(Ownership(old, kept)))
        if not is_rest:
            undone = "it is not rolled back" if left else "the update is verified but not published"
            has_waited = stack.enter_context(without_holders(destination, undone, wait, digest))
            if has_waited and not all(
                is_intact(record, {}, mutable if left else ())
                for record in [*fresh, version.derived]
            ):
                raise work.missing_work(destination)
        trees = [*work.keep_only(destination, [*fresh, *version.spare]), staged.root]
        with journal.clearing(destination) as clear, staged.records.open("wb") as out:
            keeper = Keeper(destination, owners, clear)
            if not last or last.version != digest:
                keeper.update_to(staged, last if keep_previous else None)
            collisions = Collisions(
                destination.root, owners, keeper.clear, mutable, was_mutable, indexes, keeper.keep
            )
            displaced = collisions.resolve(trees, overwrite)
            if last and last.version != digest:
                stale = [p for p in indexes if not (owners.of(p) or (staged.root / p).exists())]
                _drop_stale_indexes(stale, clear)
            for record in version.records:
                (record.with_role("data") if record.header.role == "spare" else record).copy_to(out)
            for record in (version.derived, *version.spare):
                record.copy_to(out)

            leftovers = _Leftovers(destination, owners, keeper.clear)
            for record in (record for record in old if record.list_offset not in kept_offsets):
                if record.header.role == "derived":
                    leftovers.prune(record)  # a stale index would mislead a loader
                elif record.header.item in unselected:
                    leftovers.remember(record, marks, mutable, out)
                elif prune:
                    pruned += leftovers.prune(record)
                else:
                    left_over += leftovers.remember(record, marks, mutable, out)
            leftovers.prune_folders()

            _carry_marks_over(marks, owners, staged, clear)

        receipt = Receipt(
            origin=version.origin,
            version=digest,
            published_at=int(time.time()),
            files=sum(record.header.files for record in version.records),
            size=sum(record.header.size for record in version.records),
            shards=version.shards,
            samples=version.samples,
            warnings=version.warnings,
            records_bytes=staged.records.stat().st_size,
        )
        staged.receipt.write_bytes(receipt.encode())
        outgoing = [r for r in old if r.header.role == "data" and r.list_offset not in kept_offsets]
        incoming = [*fresh, *(record for record in kept if record.header.role == "spare")]
        change = difference(outgoing, incoming, owners)
        staged.history.write_bytes(next_history(destination, receipt, change, left))
        keeper.add_state()
        flush_tree(staged.root.parent)
        lease.renew()
        if not is_rest:
            shutil.rmtree(destination.first, ignore_errors=True)
        journal.commit(destination, trees, work.folders_for(destination, unselected))
    return Published(receipt, pruned, left_over, displaced)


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


class _Leftovers:
    """Files of earlier versions that the next does not name: pruned, or remembered for later."""

    def __init__(
        self, destination: Destination, owners: Ownership, clear: journal.Clearing
    ) -> None:
        self._owners, self._clear, self._scratch = owners, clear, destination.work
        self._emptied: set[str] = set()

    def prune(self, record: Record) -> int:
        """Returns the number of files that will be removed."""
        count = 0
        for entry in self._still_ours(record):
            if entry.kind == "folder":
                self._emptied.add(entry.path)
            else:
                self._clear(("remove", entry.path))
                count += 1
            self._emptied.update(map(str, PurePosixPath(entry.path).parents[:-1]))
        return count

    def prune_folders(self) -> None:
        for folder in sorted(self._emptied, reverse=True):
            if not self._is_taken(folder):
                self._clear(("rmdir", folder))

    def remember(
        self, record: Record, marks: Mapping[str, str], mutable: Sequence[str], out: IO[bytes]
    ) -> int:
        """Writes what is left of it as a spare record. Returns the number of its files."""
        with closing(EntryList(self._scratch, self._still_ours(record))) as entries:
            files = sum(entry.kind != "folder" for entry in entries.entries())
            if files and is_intact(record, marks, mutable) and not self._has_lost_paths(record):
                record.with_role("spare").copy_to(out)  # whole, so it can be a cache hit again
            elif files:
                entries.write_record(record.header._replace(identity="", role="spare"), out)
        return files

    def _still_ours(self, record: Record) -> Iterator[FileEntry]:
        """Leaves out a file that someone has changed since, which is theirs now."""
        return unmodified(record.root, (e for e in record.entries() if not self._is_taken(e.path)))

    def _has_lost_paths(self, record: Record) -> bool:
        return any(e.kind != "folder" and self._is_taken(e.path) for e in record.entries())

    def _is_taken(self, path: str) -> bool:
        """Whether the next version has this path."""
        owner = self._owners.of(path)
        return owner is not None and (owner.kept or owner.superseded)
