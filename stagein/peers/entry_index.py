"""Finds entries by their paths, in flat memory."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from itertools import islice

from stagein.model import FileEntry

_READ_AT_ONCE = 1000


class EntryIndex:
    """Reads the entries only as far as it has to: a child asks in their order."""

    def __init__(self, entries: Iterator[FileEntry]) -> None:
        self._unread = entries
        self._mutex = threading.Lock()
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("create table entries (path blob primary key, entry) without rowid")
        weakref.finalize(self, self._table.close)

    def find(self, path: str) -> FileEntry | None:
        query, key = "select entry from entries where path = ?", (os.fsencode(path),)
        with self._mutex:
            while not (row := self._table.execute(query, key).fetchone()):
                more = islice(self._unread, _READ_AT_ONCE)
                if not (rows := [(os.fsencode(entry.path), json.dumps(entry)) for entry in more]):
                    return None
                self._table.executemany("insert or replace into entries values (?, ?)", rows)
        return FileEntry(*json.loads(row[0]))
