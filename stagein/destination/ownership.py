"""Which paths stagein wrote. The index lies on disk, since a tarball may hold millions."""

import marshal
import os
import sqlite3
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from stagein.destination.readiness import entry_problem
from stagein.destination.records import Record
from stagein.model import FileEntry
from stagein.spool import batched, no_scratch, sorted_spool
from stagein.tree import has_no_link

PATHS_AT_ONCE = 500  # in one query, which costs a third of a query for each
# How a path's record stands. Items may share a folder; then the highest speaks for it.
_SPARE, _DERIVED, _DATA, _KEPT = range(4)
_STANDING = {"spare": _SPARE, "derived": _DERIVED, "data": _DATA}
_SCHEMA = """
    pragma journal_mode = off;
    pragma cache_size = -16000;
    create table owners (
        path blob primary key, superseded, standing, is_folder, record, entry
    ) without rowid;
"""
_INSERT = """
    insert into owners values (?, 0, ?, ?, ?, ?) on conflict (path) do update
    set (standing, is_folder, record, entry) =
        (excluded.standing, excluded.is_folder, excluded.record, excluded.entry)
    where excluded.standing >= standing
"""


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
    def __init__(self, published: Sequence[Record], kept: Iterable[Record] = ()) -> None:
        self._records = published
        self._kept = array("q", sorted_spool(record.list_offset for record in kept))

    def keeps(self, record: Record) -> bool:
        """Whether this published record is a part of the next version as it stands."""
        at = bisect_left(self._kept, record.list_offset)
        return at < len(self._kept) and self._kept[at] == record.list_offset

    @cached_property
    def _index(self) -> sqlite3.Connection:
        """The table of paths. It is built when first asked, which a first stage never does."""
        index = sqlite3.connect("")
        try:
            index.executescript(_SCHEMA)
            index.executemany(_INSERT, self._rows())
        except sqlite3.OperationalError as error:
            raise no_scratch(error) from None
        return index

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for number, record in enumerate(self._records):
            standing = _KEPT if self.keeps(record) else _STANDING[record.header.role]
            for entry in record.entries():
                stored = bytearray(marshal.dumps(tuple(entry)))  # sqlite3 is slower with bytes
                yield _key(entry.path), standing, int(entry.kind == "folder"), number, stored

    def of(self, path: str) -> Owner | None:
        query = "select entry, record, standing, superseded from owners where path = ?"
        if (row := self._run(query, [path]).fetchone()) is None:
            return None
        entry, number, standing, superseded = row
        return Owner(_entry(entry), self._records[number], standing == _KEPT, bool(superseded))

    def is_kept(self, path: str) -> bool:
        return (owner := self.of(path)) is not None and owner.kept

    def supersede(self, *paths: str) -> None:
        """Notes that the next version has these paths: at most PATHS_AT_ONCE."""
        self._run(f"update owners set superseded = 1 where {_among(paths)}", paths)

    def with_outgoing(
        self, entries: Iterable[FileEntry]
    ) -> Iterator[tuple[FileEntry, FileEntry | None]]:
        """Each entry, with the file that the data which does not stay has at its path."""
        query = f"select entry from owners where standing = {_DATA} and not is_folder"
        for batch in batched(entries, PATHS_AT_ONCE):
            paths = [entry.path for entry in batch]
            rows = self._run(f"{query} and {_among(paths)}", paths).fetchall()
            found = {old.path: old for old in map(_entry, map(itemgetter(0), rows))}
            yield from zip(batch, map(found.get, paths), strict=True)

    def left_behind(self) -> Iterator[tuple[Record, Iterator[FileEntry]]]:
        """The entries that are neither kept nor superseded, record by record."""
        query = f"select record, entry from owners where not superseded and standing != {_KEPT}"
        for number, rows in groupby(self._run(f"{query} order by record, path"), itemgetter(0)):
            yield self._records[number], (_entry(entry) for _, entry in rows)

    def _run(self, query: str, paths: Sequence[str] = ()) -> sqlite3.Cursor:
        try:
            return self._index.execute(query, list(map(_key, paths)))
        except sqlite3.OperationalError as error:
            raise no_scratch(error) from None

    def close(self) -> None:
        if "_index" in vars(self):
            self._index.close()


def _key(path: str) -> str | bytes:
    """SQLite's text must be valid Unicode, which a file's name need not be."""
    return path if path.isascii() else os.fsencode(path)


def _among(paths: Sequence[str]) -> str:
    return f"path in ({','.join('?' * len(paths))})"


def _entry(stored: bytes) -> FileEntry:
    return tuple.__new__(FileEntry, marshal.loads(stored))
