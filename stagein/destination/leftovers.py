"""Files of earlier versions that the next one does not name: pruned, or remembered for later."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import IO

from stagein.destination.journal import Clearing
from stagein.destination.ownership import Ownership
from stagein.destination.readiness import entry_problem
from stagein.destination.records import EntryList, Record
from stagein.model import FileEntry


class Leftovers:
    def __init__(self, owners: Ownership, clearing: Clearing, scratch: Path) -> None:
        self._owners, self._clearing, self._scratch = owners, clearing, scratch
        self._emptied: set[str] = set()

    def prune(self, record: Record) -> int:
        """Returns the number of files that will be removed."""
        count = 0
        for entry in self._still_ours(record):
            if entry.kind == "folder":
                self._emptied.add(entry.path)
            else:
                self._clearing.remove(entry.path)
                count += 1
            self._emptied.update(map(str, PurePosixPath(entry.path).parents[:-1]))
        return count

    def prune_folders(self) -> None:
        for folder in sorted(self._emptied, reverse=True):
            owner = self._owners.of(folder)
            if not (owner and (owner.kept or owner.superseded)):
                self._clearing.remove_if_empty(folder)

    def remember(self, record: Record, marks: Mapping[str, str], out: IO[bytes]) -> int:
        """Writes what is left of it as a spare record. Returns the number of its files."""
        files, marked = 0, False
        with closing(EntryList(self._scratch)) as entries:
            for entry in self._still_ours(record):
                entries.add(entry)
                files += entry.kind != "folder"
                marked = marked or entry.path in marks
            if files == record.header.files and not marked and files:
                record.with_role("spare").copy_to(out)  # whole, so it can be a cache hit again
            elif files:
                entries.write_record(record.header._replace(identity="", role="spare"), out)
        return files

    def _still_ours(self, record: Record) -> Iterator[FileEntry]:
        """A file that someone has changed since is theirs now."""
        for entry in record.entries():
            owner = self._owners.of(entry.path)
            taken = owner and (owner.kept or owner.superseded)
            if not taken and not entry_problem(record.root, entry):
                yield entry
