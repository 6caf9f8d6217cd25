"""Files of earlier versions that the next one does not name: pruned, or remembered for later."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import PurePosixPath
from typing import IO

from stagein.destination.journal import Clearing
from stagein.destination.layout import Destination
from stagein.destination.ownership import Ownership, unmodified
from stagein.destination.readiness import is_intact
from stagein.destination.records import EntryList, Record
from stagein.model import FileEntry


class Leftovers:
    def __init__(self, destination: Destination, owners: Ownership, clear: Clearing) -> None:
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
