"""Publishing: from verified work to a ready destination, all or nothing."""

import logging
import os
import time
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import IO, NamedTuple

from stagein.destination import journal, work
from stagein.destination.collisions import Collisions
from stagein.destination.durable import flush_tree, remove_tree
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
    read_marks,
    read_receipt,
    stream_records,
)
from stagein.destination.records import EntryList, Record, read_records, version_from
from stagein.destination.upgrade import drop_what_jobs_had
from stagein.destination.waiting import NO_WAIT, Wait
from stagein.errors import bullets
from stagein.model import FileEntry
from stagein.spool import Spool, Subset, sorted_spool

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
    wait: Wait = NO_WAIT,
    keep_previous: bool = False,
    left: Abandoned | None = None,
) -> Published:
    """Makes `version` the destination's. The items that --only leaves `unselected` are kept.

    Jobs that hold the destination are waited for, unless this only adds the rest to a first part.
    A rollback gives the version that it has `left`.
    """
    contents, last = _Contents(version, destination.root), read_receipt(destination)
    fresh, digest, old = contents.fresh, contents.digest, _old_records(destination, last)
    mutable, indexes = version.origin.mutable, added_indexes(destination)
    was_mutable = last.origin.mutable if last else ()
    marks = read_marks(destination)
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
        trees = [*work.keep_only(destination, chain(fresh, version.spare)), staged.root]
        with journal.clearing(destination) as clear, staged.records.open("wb") as out:
            keeper = Keeper(destination, owners, clear)
            if not last or last.version != digest:
                keeper.update_to(staged, last if keep_previous else None)
            collisions = Collisions(
                destination.root,
                owners,
                keeper.clear,
                mutable,
                was_mutable,
                indexes,
                keeper.replace,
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
            for record, entries in owners.left_behind():
                if record.header.role == "derived":
                    leftovers.prune(entries)  # a stale index would mislead a loader
                elif record.header.item in unselected:
                    leftovers.remember(record, entries, marks, mutable, out)
                elif prune:
                    pruned += leftovers.prune(entries)
                else:
                    left_over += leftovers.remember(record, entries, marks, mutable, out)
            leftovers.prune_folders()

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
            remove_tree(destination.first, ignore_errors=True)
            drop_what_jobs_had(destination)
        journal.commit(destination, trees, work.folders_for(destination, unselected))
    return Published(receipt, pruned, left_over, displaced)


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


class _Leftovers:
    """Files of earlier versions that the next does not name: pruned, or remembered for later.

    One that someone has changed since is theirs now, and neither.
    """

    def __init__(
        self, destination: Destination, owners: Ownership, clear: journal.Clearing
    ) -> None:
        self._destination, self._owners, self._clear = destination, owners, clear
        self._emptied, self._last_emptied = Spool[str](), ""

    def prune(self, entries: Iterable[FileEntry]) -> int:
        """Returns the number of files that will be removed."""
        count = 0
        for entry in unmodified(self._destination.root, entries):
            folder = entry.path
            if entry.kind != "folder":
                self._clear(("remove", entry.path))
                folder = entry.path.rpartition("/")[0]
                count += 1
            if folder and folder != self._last_emptied:
                self._emptied.extend(accumulate(folder.split("/"), os.path.join))
                self._last_emptied = folder
        return count

    def prune_folders(self) -> None:
        for folder, _ in groupby(reversed(sorted_spool(self._emptied))):
            if not self._is_taken(folder):
                self._clear(("rmdir", folder))

    def remember(
        self,
        record: Record,
        entries: Iterable[FileEntry],
        marks: Mapping[str, str],
        mutable: Sequence[str],
        out: IO[bytes],
    ) -> int:
        """Writes what is left of it as a spare record. Returns the number of its files."""
        untaken = 0

        def counted() -> Iterator[FileEntry]:
            nonlocal untaken
            for entry in entries:
                untaken += entry.kind != "folder"
                yield entry

        with closing(EntryList(self._destination.work, unmodified(record.root, counted()))) as ours:
            files = sum(entry.kind != "folder" for entry in ours.entries())
            if files and untaken == record.header.files and is_intact(record, marks, mutable):
                record.with_role("spare").copy_to(out)  # whole, so it can be a cache hit again
            elif files:
                ours.write_record(record.header._replace(identity="", role="spare"), out)
        return files

    def _is_taken(self, path: str) -> bool:
        """Whether the next version has this path."""
        owner = self._owners.of(path)
        return owner is not None and (owner.kept or owner.superseded)
