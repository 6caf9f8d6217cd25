"""Which paths stagein wrote. The index lies on disk, since a tarball may hold millions."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from stagein.destination.readiness import entry_problem
from stagein.destination.records import Record
from stagein.model import FileEntry
from stagein.tree import has_no_link


class Owner(NamedTuple):
    entry: FileEntry
    record: Record
    kept: bool  # its record is a part of the next version as it stands
    superseded: bool

    def has_content_of(self, other: FileEntry) -> bool:
        mine = self.entry
        return (mine.sha256, mine.link_target) == (other.sha256, other.link_target)


def unmodified(root: Path, entries: Iterable[FileEntry]) -> Iterator[FileEntry]:
    """The entries that are still as stagein wrote them, and so may be deleted.

    Behind a link to a folder lies someone's copy, however alike it looks.
    """
    for folder, group in groupby(entries, lambda entry: entry.path.rpartition("/")[0]):
        if has_no_link(root / folder):
            yield from (entry for entry in group if not entry_problem(root, entry))


class Ownership:
    def __init__(self, published: Sequence[Record], kept: Collection[Record] = ()) -> None:
        kept_offsets = {record.list_offset for record in kept}
        self._records = published
        self._kept = [record.list_offset in kept_offsets for record in published]

    @cached_property
    def _index(self) -> sqlite3.Connection:
        """The table of paths. It is built when first asked, which a first stage never does."""
        index = sqlite3.connect("")
        index.execute(
            "create table owners (path blob primary key, entry, record, superseded) without rowid"
        )
        # Items may share a folder; then the one that is kept speaks for it.
        for number in sorted(range(len(self._records)), key=self._kept.__getitem__):
            rows = (
                (os.fsencode(entry.path), json.dumps(entry._replace(pieces="")), number)
                for entry in self._records[number].entries()
            )
            index.executemany("insert or replace into owners values (?, ?, ?, 0)", rows)
        return index

    def of(self, path: str) -> Owner | None:
        query = "select entry, record, superseded from owners where path = ?"
        row = self._index.execute(query, (os.fsencode(path),)).fetchone()
        if row is None:
            return None
        entry, number, superseded = row
        record, kept = self._records[number], self._kept[number]
        return Owner(FileEntry(*json.loads(entry)), record, kept, bool(superseded))

    def is_kept(self, path: str) -> bool:
        return (owner := self.of(path)) is not None and owner.kept

    def supersede(self, path: str) -> None:
        self._index.execute("update owners set superseded = 1 where path = ?", (os.fsencode(path),))

    def close(self) -> None:
        if "_index" in vars(self):
            self._index.close()
