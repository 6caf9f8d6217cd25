"""What one tarball has written so far, kept on disk so that memory stays flat."""

import errno
import json
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stagein.destination.durable import TEMPORARY_SUFFIX
from stagein.destination.records import EntryBlock, EntryList
from stagein.model import FileEntry

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE folders (path BLOB PRIMARY KEY, mode, mtime_ns) WITHOUT ROWID;
    CREATE TABLE files (path BLOB PRIMARY KEY, entry) WITHOUT ROWID;
    BEGIN;
"""


class MemberIndex:
    def __init__(self, database: sqlite3.Connection, entries: EntryList) -> None:
        self._database, self._entries = database, entries
        self._files_are_indexed = False

    def add(self, entry: FileEntry, replaces: bool) -> None:
        self._entries.add(entry, replaces)
        if self._files_are_indexed:
            self._insert(entry)

    def add_block(self, block: EntryBlock) -> None:
        self._entries.spill(block)
        for entry in block.entries() if self._files_are_indexed else ():
            self._insert(entry)

    def add_folder(self, entry: FileEntry, replaces: bool) -> None:
        self.add(entry, replaces)
        self._database.execute(
            "INSERT INTO folders VALUES (?, NULL, NULL)", (os.fsencode(entry.path),)
        )

    def describe_folder(self, path: str, mode: int, mtime_ns: int) -> None:
        self._database.execute(
            "UPDATE folders SET mode = ?, mtime_ns = ? WHERE path = ?",
            (mode, mtime_ns, os.fsencode(path)),
        )

    def has_folder(self, path: str) -> bool:
        query = "SELECT 1 FROM folders WHERE path = ?"
        return self._database.execute(query, (os.fsencode(path),)).fetchone() is not None

    def find(self, path: str) -> FileEntry | None:
        # Only hard links and repeated names ask, so most tarballs never pay for this index.
        if not self._files_are_indexed:
            for entry in self._entries.entries():
                self._insert(entry)
            self._files_are_indexed = True
        query = "SELECT entry FROM files WHERE path = ?"
        row = self._database.execute(query, (os.fsencode(path),)).fetchone()
        return FileEntry(*json.loads(row[0])) if row else None

    def described_folders(self) -> Iterator[tuple[bytes, int, int]]:
        """Path, mode and mtime of those that are members."""
        query = "SELECT path, mode, mtime_ns FROM folders WHERE mode IS NOT NULL"
        return self._database.execute(query)

    def _insert(self, entry: FileEntry) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO files VALUES (?, ?)",
            (os.fsencode(entry.path), json.dumps(entry)),
        )


@contextmanager
def open_index(folder: Path, entries: EntryList) -> Iterator[MemberIndex]:
    """An index in a file without a name. Its failures are the disk's, so they become OSErrors."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=TEMPORARY_SUFFIX) as file:
            # nolock: no one else can open it, and some network file systems refuse locks.
            database = sqlite3.connect(f"{Path(file.name).as_uri()}?nolock=1", uri=True)
            database.executescript(_SCHEMA)
        try:
            yield MemberIndex(database, entries)
        finally:
            database.close()
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, os.strerror(code)) from error
