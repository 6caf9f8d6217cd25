"""Finds entries by their paths, in flat memory."""

import threading
from collections.abc import Iterator

from stagein.disk_dict import DiskDict
from stagein.model import FileEntry


class EntryIndex:
    """Reads the entries only as far as it has to: a child asks in their order."""

    def __init__(self, entries: Iterator[FileEntry]) -> None:
        self._unread, self._read = entries, DiskDict[FileEntry]()
        self._mutex = threading.Lock()

    def find(self, path: str) -> FileEntry | None:
        with self._mutex:
            if found := self._read.get(path):
                return found
            for entry in self._unread:
                self._read[entry.path] = entry
                if entry.path == path:
                    return entry
        return None
