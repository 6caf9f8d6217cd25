"""What one tarball has written so far, kept on disk so that memory stays flat."""

import errno
import marshal
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from stagein.destination.durable import TEMPORARY_SUFFIX
from stagein.destination.records import EntryBlock, EntryList
from stagein.model import FileEntry
from stagein.transfer.untar_log import UnpackLog

_ENTRIES_IN_A_BLOCK = 1000
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE folders (path BLOB PRIMARY KEY, mode, mtime_ns) WITHOUT ROWID;
    CREATE TABLE files (path BLOB UNIQUE, entry);
    BEGIN;
"""


class MemberIndex:
    """It begins with what the `log` has of an earlier run. Call `settle` before using `entries`."""

    def __init__(
        self, database: sqlite3.Connection, entries: EntryList, log: UnpackLog | None
    ) -> None:
        self._database, self._entries = database, entries
        self._pending: list[FileEntry] = []
        self._files_are_indexed = self._has_replaced = False
        self._log: UnpackLog | None = None  # so that what it restores is not logged again
        if log:
            self._restore(log)
        self._log = log

    def add(self, entry: FileEntry) -> None:
        """It takes the place of an entry of the same path, once `forget` has been told of that."""
        self._pending.append(entry)
        if self._files_are_indexed:
            self._insert(entry)
        if len(self._pending) == _ENTRIES_IN_A_BLOCK:
            self.flush()

    def add_block(self, block: EntryBlock) -> None:
        if block.line:
            self.flush()
            self._store(block)
        for entry in block.entries() if self._files_are_indexed else ():
            self._insert(entry)

    def add_folder(self, entry: FileEntry) -> None:
        self.add(entry)
        self._insert_folder(entry.path)

    def describe_folder(self, path: str, mode: int, mtime_ns: int) -> None:
        self._database.execute(
            "UPDATE folders SET mode = ?, mtime_ns = ? WHERE path = ?",
            (mode, mtime_ns, os.fsencode(path)),
        )
        if self._log:
            self._log.add_folder((path, mode, mtime_ns))

    def forget(self, path: str) -> bool:
        """Makes way for a later entry of this path. False if there is no earlier one."""
        if self.find(path) is None:
            return False
        self._has_replaced = True
        return True

    def give_up_resuming(self) -> None:
        if self._log:
            self._log.discard()
            self._log = None

    def flush(self) -> None:
        if self._pending:
            self._store(EntryBlock.of(self._pending))
            self._pending = []

    def settle(self) -> None:
        """Leaves the latest entry of each path in the list."""
        self.flush()
        if self._has_replaced:
            self._entries.clear()
            for (stored,) in self._database.execute("SELECT entry FROM files ORDER BY rowid"):
                self._entries.add(FileEntry._make(marshal.loads(stored)))
            self._has_replaced = False

    def has_folder(self, path: str) -> bool:
        query = "SELECT 1 FROM folders WHERE path = ?"
        return self._database.execute(query, (os.fsencode(path),)).fetchone() is not None

    def find(self, path: str) -> FileEntry | None:
        # Only hard links and repeated names ask, so most tarballs never pay for this index.
        if not self._files_are_indexed:
            for entry in chain(self._entries.entries(), self._pending):
                self._insert(entry)
            self._files_are_indexed = True
        query = "SELECT entry FROM files WHERE path = ?"
        row = self._database.execute(query, (os.fsencode(path),)).fetchone()
        return FileEntry._make(marshal.loads(row[0])) if row else None

    def described_folders(self) -> Iterator[tuple[bytes, int, int]]:
        """Path, mode and mtime of those that are members."""
        query = "SELECT path, mode, mtime_ns FROM folders WHERE mode IS NOT NULL"
        return self._database.execute(query)

    def _restore(self, log: UnpackLog) -> None:
        for entries in log.earlier_entries():
            self._store(EntryBlock.of(entries))
            for folder in (entry.path for entry in entries if entry.kind == "folder"):
                self._insert_folder(folder)
        for facts in log.earlier_folders():
            self.describe_folder(*facts)

    def _store(self, block: EntryBlock) -> None:
        self._entries.spill(block)
        if self._log:
            self._log.add_entries(block)

    def _insert_folder(self, path: str) -> None:
        self._database.execute("INSERT INTO folders VALUES (?, NULL, NULL)", (os.fsencode(path),))

    def _insert(self, entry: FileEntry) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO files VALUES (?, ?)",
            (os.fsencode(entry.path), marshal.dumps(tuple(entry))),
        )


@contextmanager
def open_index(
    folder: Path, entries: EntryList, log: UnpackLog | None = None
) -> Iterator[MemberIndex]:
    """An index in a file without a name. Its failures are the disk's, so they become OSErrors."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, suffix=TEMPORARY_SUFFIX) as file:
            # nolock: no one else can open it, and some network file systems refuse locks.
            database = sqlite3.connect(f"{Path(file.name).as_uri()}?nolock=1", uri=True)
            database.executescript(_SCHEMA)
        try:
            yield MemberIndex(database, entries, log)
        finally:
            database.close()
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, os.strerror(code)) from error
