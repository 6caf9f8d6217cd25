"""What a destination holds, as far as the disk can prove it.

Sites purge scratch disks by age, and people touch their files against that. So a file whose mtime
alone has changed is read and recorded anew, and lost records are restored from the catalog.
"""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC
from functools import partial
from itertools import groupby
from pathlib import Path

from stagein.destination import work
from stagein.destination.durable import replacing, write_atomically
from stagein.destination.layout import Destination
from stagein.destination.readiness import MODIFIED, entry_problem, is_intact, record_problems
from stagein.destination.receipt import published_records, read_marks, read_receipt, write_marks
from stagein.destination.records import EntryList, Record, RecordHeader, Role, read_records
from stagein.hashing import PIECES, Checksums, entry_of_file
from stagein.model import FileEntry
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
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

    def published(self, identities: Mapping[str, str]) -> tuple[list[Record], list[Record]]:
        """The published records, and those of them that are intact.

        `identities` are the published items', by path, where the caller is sure of them.
        """
        destination = self.destination
        if destination.records.exists():
            records = published_records(destination, read_receipt(destination))
        else:
            records = self._restored(identities)
        records, intact = self._proven(records, read_marks(destination))
        if not destination.receipt.exists():  # a removal, not a job, may have taken a mutable file
            intact = [r for r in intact if all(lstat(r.root / e.path) for e in r.entries())]
        return records, intact

    def finished(self) -> list[Record]:
        """The intact records in the work area."""
        lists = groupby(work.finished_records(self.destination), lambda record: record.list_file)
        return [record for _, records in lists for record in self._proven(list(records), {})[1]]

    def update(
        self, records: Sequence[Record], change: Callable[[Path, FileEntry], FileEntry]
    ) -> list[Record]:
        """Rewrites the one file that holds `records`, with `change` applied to each entry."""
        root, file = records[0].root, records[0].list_file
        listings = ((r.header, map(partial(change, root), r.entries())) for r in records)
        return self._write(file, root, listings)

    def _proven(
        self, records: list[Record], marks: Mapping[str, str]
    ) -> tuple[list[Record], list[Record]]:
        intact, touched = [], []
        for record in records:
            if is_intact(record, marks, self.mutable):
                intact.append(record)
            elif any(found.problem == MODIFIED for found in record_problems(record, {})):
                touched.append(record)
        if not touched:
            return records, intact
        current_progress().start("verify", sum(record.header.size for record in touched))
        self.is_unsaved |= bool(self.scratch) and any(r.header.role != "spare" for r in touched)
        records = self.update(records, with_proven_mtime)
        return records, [record for record in records if is_intact(record, marks, self.mutable)]

    def _restored(self, identities: Mapping[str, str]) -> list[Record]:
        """Records made from the catalog. It has no mtimes, so each file counts as touched."""
        destination = self.destination
        catalog, has_receipt = destination.catalog / "files.parquet", destination.receipt.exists()
        if not (has_receipt or catalog.exists()):
            return []
        self.is_unsaved = bool(self.scratch)
        if has_receipt and not self.scratch:  # not ready until the next publish
            write_marks(destination, read_marks(destination) | {".": "its records were lost"})
        return self._write(destination.records, destination.root, _listed_in(catalog, identities))

    def _write(self, file: Path, root: Path, listings: Iterable[Listing]) -> list[Record]:
        def collected(listing: Listing) -> tuple[RecordHeader, EntryList]:
            return listing[0], EntryList(file.parent, listing[1])

        destination = self.destination
        file = self.scratch / secrets.token_hex(8) if self.scratch else file
        receipt = read_receipt(destination) if file == destination.records else None
        with replacing(file) as temporary, temporary.open("wb") as out:
            for header, entries in cpu_map(collected, listings):
                with closing(entries):
                    entries.write_record(header, out)
            if receipt:  # it fits the old records and the new, so a crash leaves either whole
                former = found.st_size if (found := lstat(file)) else None
                receipt = replace(receipt, records_bytes=out.tell(), former_records_bytes=former)
                write_atomically(destination.receipt, receipt.encode())
        return list(read_records(file, root))


def with_proven_mtime(root: Path, entry: FileEntry) -> FileEntry:
    """The entry with its file's present mtime, if only that has changed."""
    if entry_problem(root, entry) == MODIFIED:
        with suppress(OSError):
            on_bytes, file = current_progress().advance, root / entry.path
            if entry.pieces:  # several times as quick as its sha256
                mtime_ns = os.lstat(file).st_mtime_ns
                if Checksums([PIECES]).read(file, on_bytes).digests()[PIECES] == entry.pieces:
                    return entry._replace(mtime_ns=mtime_ns)
            elif (found := entry_of_file(root, entry.path, on_bytes)).sha256 == entry.sha256:
                return found._replace(offset=entry.offset)
    return entry


def _listed_in(catalog: Path, identities: Mapping[str, str]) -> Iterator[Listing]:
    """What `files.parquet` says of each item. Files that `stagein index` found are not ours."""
    from stagein.parquet import read_rows  # pyarrow is slow to import

    columns = ["item", "verified_by", "staged_at", "path", "bytes", "sha256", "link_target"]
    with suppress(OSError, ValueError, KeyError):  # of a damaged catalog, whole items still count
        for (item, proof, at), rows in groupby(read_rows(catalog, columns), lambda row: row[:3]):
            role: Role = "derived" if proof == "generated" else "data"
            staged_at = int(at.replace(tzinfo=UTC).timestamp())
            entries = [
                FileEntry(path, "link" if target else "file", size, -1, sha256, "", target)
                for *_, path, size, sha256, target in rows
            ]
            if proof != "found":
                yield RecordHeader(item, identities.get(item, ""), role, proof, staged_at), entries
