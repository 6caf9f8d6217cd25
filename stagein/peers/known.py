"""The records of a destination that another process may be changing. It takes no lock on it."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from stagein.destination import work
from stagein.destination.layout import Destination
from stagein.destination.receipt import Receipt, read_marks, read_receipt, stream_records
from stagein.destination.records import Record
from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError
from stagein.model import FileEntry
from stagein.peers.entry_index import EntryIndex
from stagein.peers.offer import SILENT_SECONDS, Announcement, announcement_file
from stagein.peers.protocol import derived_identity
from stagein.spool import Keys, Spool
from stagein.tree import Stamp, stamp_of

_INDEXES_KEPT = 64
_ANNOUNCED_AT_ONCE = 1 << 20
_RELIST_SECONDS = 0.4  # a folder's mtime may be too coarse to show a change


class KnownRecord(NamedTuple):
    record: Record
    stamp: Stamp  # of its file, when it was read

    def entries(self) -> Iterator[FileEntry]:
        """Raises OSError rather than read the file of a later publish."""
        entries = self.record.entries()
        first = list(islice(entries, 1))  # opens the file
        if self.record.short_list is None and stamp_of(self.record.list_file) != self.stamp:
            raise FileNotFoundError
        return chain(first, entries)


class ByIdentity:
    """Records in the order of their coming. Any thread may add or ask."""

    def __init__(self) -> None:
        self.records = Spool[KnownRecord]()
        self._positions = DiskDict[int]()
        self._mutex = threading.Lock()

    def add(self, identity: str, known: KnownRecord) -> None:
        with self._mutex:
            self.records.append(known)
            self._positions[identity] = len(self.records) - 1

    def get(self, identity: str) -> KnownRecord | None:
        with self._mutex:
            position = self._positions.get(identity)
            return None if position is None else self.records[position]


class KnownRecords:
    """What is published, what a run has finished, and what it has announced."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._mutex = threading.Lock()
        self._stamps: object = None
        self._listed: tuple[Stamp, float] = (None, 0)
        self._folders: set[Path] = set()
        self._finished = ByIdentity()
        self._announced: tuple[object, Announcement] | None = None
        self._index_of = lru_cache(_INDEXES_KEPT)(_finder)
        self.receipt: Receipt | None = None
        self.marks: dict[str, str] = {}
        self.published = ByIdentity()  # in the manifest's order
        self.by_path: Callable[[str], FileEntry | None] = lambda path: None

    def record(self, identity: str) -> KnownRecord | None:
        self.refresh()
        if known := self._finished.get(identity):
            return known
        self._list_work()
        return self._finished.get(identity) or self.published.get(identity)

    def entry(self, known: KnownRecord, path: str) -> FileEntry | None:
        if known.record.short_list is None:
            return self._index_of(known)(path)
        return next((entry for entry in known.entries() if entry.path == path), None)

    def announcement(self) -> Announcement | None:
        """That of a live run. Raises ValueError while it is being written."""
        file = announcement_file(self._destination)
        with suppress(OSError), file.open("rb") as opened:
            found = os.fstat(opened.fileno())
            if time.time() - found.st_mtime < SILENT_SECONDS:
                key, last = (found.st_ino, found.st_size, opened.read(256)), self._announced
                if not last or last[0] != key:
                    self._announced = last = key, _announcement_in(opened)
                return last[1]
        return None

    def forget_work(self) -> None:
        with self._mutex:
            self._listed, self._folders, self._finished = (None, 0), set(), ByIdentity()

    def refresh(self) -> None:
        """Reads what is published, if that has changed. In mid-publish it keeps what it had."""
        destination = self._destination
        files = (destination.records, destination.receipt, destination.marks)
        with self._mutex, suppress(OSError, DestinationError):
            stamps = [*map(stamp_of, files)]
            if (files, stamps) == self._stamps or destination.journal.exists():
                return
            receipt, marks = read_receipt(destination), read_marks(destination)
            published = _published(destination, receipt, stamps[0]) if receipt else ByIdentity()
            if stamps == [*map(stamp_of, files)] and not destination.journal.exists():
                self.receipt, self.marks, self.published = receipt, marks, published
                everything = map(KnownRecord.entries, published.records)
                self.by_path = EntryIndex(chain.from_iterable(everything)).find
                self._stamps = files, stamps  # an upgrade changes only their names
                self._listed, self._folders, self._finished = (None, 0), set(), ByIdentity()

    def _list_work(self) -> None:
        with self._mutex:
            stamp, now = stamp_of(self._destination.work), time.monotonic()
            if not stamp or (stamp == self._listed[0] and now - self._listed[1] < _RELIST_SECONDS):
                return
            self._listed = stamp, now
            for folder in set(work.finished_folders(self._destination)) - self._folders:
                self._folders.add(folder)
                if records := work.records_in(folder):
                    stamp = stamp_of(records[0].list_file)
                    for record in records:
                        self._finished.add(record.header.identity, KnownRecord(record, stamp))


def _published(destination: Destination, receipt: Receipt, stamp: Stamp) -> ByIdentity:
    published, derived = ByIdentity(), None
    for record in stream_records(destination, receipt).having("data", "derived"):
        if record.header.identity:
            published.add(record.header.identity, KnownRecord(record, stamp))
        else:
            derived = record
    if derived:
        published.add(derived_identity(receipt.version), KnownRecord(derived, stamp))
    return published


def _finder(known: KnownRecord) -> Callable[[str], FileEntry | None]:
    return EntryIndex(known.entries()).find


def _announcement_in(file: IO[bytes]) -> Announcement:
    """It is `[version, [identity, ...]]`, and an identity has no comma."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 2))
    if file.read() != b"]]":
        raise ValueError("it is being written")
    file.seek(0)
    text = file.read(_ANNOUNCED_AT_ONCE).decode()
    version, end = json.JSONDecoder().raw_decode(text, 1)

    def identities(text: str) -> Iterator[str]:
        while more := file.read(_ANNOUNCED_AT_ONCE).decode():
            run, _, text = (text + more).rpartition(",")
            yield from json.loads(f"[{run}]")
        yield from json.loads(f"[{text[:-1]}")

    return Announcement(version, Keys(identities(text[end:].partition("[")[2])))
