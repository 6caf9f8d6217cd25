"""What a destination holds, as far as the disk can prove it.

Sites purge scratch disks by age, and people touch their files against that. So a file whose mtime
alone has changed is read and recorded anew, and lost records are restored from the catalog.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from stagein.destination import work
from stagein.destination.aside import records_aside
from stagein.destination.content import with_proven_mtime
from stagein.destination.layout import Destination
from stagein.destination.readiness import (
    MODIFIED,
    is_as_recorded,
    is_intact,
    record_problems,
)
from stagein.destination.receipt import (
    read_marks,
    read_receipt,
    rewriting_records,
    stream_records,
    write_marks,
)
from stagein.destination.records import EntryList, Record, RecordHeader, Role, read_records
from stagein.model import FileEntry, Item
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
from stagein.spool import Spool, Subset
from stagein.tree import lstat

Listing = tuple[RecordHeader, Iterable[FileEntry]]


@dataclass
class Inventory:
    """Reads the records, and corrects them on disk: the caller holds the lock.

    With a `scratch` folder, the corrected records go there, and the destination is not changed.
    """

    destination: Destination
    mutable: Sequence[str]
    scratch: Path | None = None
    is_unsaved: bool = False  # whether `check` would need a correction that lies in `scratch`
    offers_aside: bool = True

    def published(self, items: Mapping[str, Item]) -> tuple[Sequence[Record], Sequence[Record]]:
        """The published records, and those of them that are intact.

        `items` are the published ones, by path, where the caller is sure of them.
        """
        destination, is_whole = self.destination, False
        if not destination.records.exists():
            records = self._restored(items)
        elif receipt := read_receipt(destination):
            records = Spool(stream_records(destination, receipt))
            if set(receipt.origin.mutable) <= set(self.mutable):  # it excuses the receipt's globs
                is_whole = is_as_recorded(destination, receipt)
        else:
            records = Spool(read_records(destination.records, destination.root))
        records, intact = self._proven(records, read_marks(destination), is_whole)
        if not destination.receipt.exists():  # a removal, not a job, may have taken a mutable file
            intact = Subset.where(
                intact, lambda r: all(lstat(r.root / e.path) for e in r.entries())
            )
        return records, intact

    def finished(self) -> Sequence[Record]:
        """The intact records in the work area."""
        lists = (Spool(work.records_in(each)) for each in work.finished_folders(self.destination))
        return Spool(record for records in lists for record in self._proven(records, {})[1])

    def aside(self) -> Sequence[Record]:
        """Those that could come back into the tree. Their files have not been read."""
        return Spool(records_aside(self.destination) if self.offers_aside else ())

    def update(
        self, records: Iterable[Record], change: Callable[[Path, FileEntry], FileEntry]
    ) -> Sequence[Record]:
        """Rewrites the one file that holds `records`, with `change` applied to each entry."""
        first = next(rest := iter(records))
        changed = partial(change, first.root)
        listings = ((r.header, map(changed, r.entries())) for r in chain([first], rest))
        return self._write(first.list_file, first.root, listings)

    def _proven(
        self, records: Sequence[Record], marks: Mapping[str, str], is_whole: bool = False
    ) -> tuple[Sequence[Record], Sequence[Record]]:
        """With `is_whole`, all but the spare ones are known to be intact."""
        touched: Counter[Role] = Counter()  # their bytes

        def serves(record: Record) -> bool:
            role = record.header.role
            if (is_whole and role != "spare") or is_intact(record, marks, self.mutable):
                return True
            if any(found.problem == MODIFIED for found in record_problems(record, {})):
                touched[role] += record.header.size
            return False

        intact = Subset.where(records, serves)
        if touched:
            current_progress().start("verify", touched.total())
            self.is_unsaved |= bool(self.scratch) and any(role != "spare" for role in touched)
            records = self.update(records, with_proven_mtime)
            intact = Subset.where(records, serves)
        return records, records if len(intact) == len(records) else intact

    def _restored(self, items: Mapping[str, Item]) -> Sequence[Record]:
        """Records made from the catalog. It has no mtimes, so each file counts as touched."""
        destination = self.destination
        catalog, has_receipt = destination.table("files"), destination.receipt.exists()
        if not (has_receipt or catalog.exists()):
            return []
        self.is_unsaved = bool(self.scratch)
        if has_receipt and not self.scratch:  # not ready until the next publish
            write_marks(destination, read_marks(destination) | {".": "its records were lost"})
        return self._write(destination.records, destination.root, _listed_in(catalog, items))

    def _write(self, file: Path, root: Path, listings: Iterable[Listing]) -> Sequence[Record]:
        def collected(listing: Listing) -> tuple[RecordHeader, EntryList]:
            return listing[0], EntryList(file.parent, listing[1])

        file = self.scratch / secrets.token_hex(8) if self.scratch else file
        with rewriting_records(self.destination, file) as out:
            for header, entries in cpu_map(collected, listings):
                with closing(entries):
                    entries.write_record(header, out)
        return Spool(read_records(file, root))


def _listed_in(catalog: Path, items: Mapping[str, Item]) -> Iterator[Listing]:
    """What the catalog says of each item. Files that `stagein index` found are not ours."""
    from stagein.parquet import read_rows  # pyarrow is slow to import

    columns = ["item", "verified_by", "staged_at", "path", "bytes", "sha256", "link_target"]
    with suppress(OSError, ValueError, KeyError):  # of a damaged catalog, whole items still count
        for (item, proof, at), rows in groupby(read_rows(catalog, columns), lambda row: row[:3]):
            role: Role = "derived" if proof == "generated" else "data"
            staged_at = int(at.replace(tzinfo=UTC).timestamp())
            entries = Spool(
                FileEntry(path, "link" if target else "file", size, -1, sha256, "", target)
                for *_, path, size, sha256, target in rows
            )
            identity = known.identity if (known := items.get(item)) else ""
            if proof != "found":
                yield RecordHeader(item, identity, role, proof, staged_at), entries
