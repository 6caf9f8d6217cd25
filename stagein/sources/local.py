"""A folder on a disk of this machine."""

import os
from collections.abc import Sequence
from itertools import chain
from stat import S_ISDIR, S_ISREG

from stagein.model import SourceObject
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources.base import ObjectReader, Source
from stagein.sources.failures import changed, resized, source_errors
from stagein.sources.hosts import contacting
from stagein.sources.meter import Meter
from stagein.sources.retry import RetryingReader
from stagein.sources.urls import as_prefix
from stagein.tree import walk


class LocalSource(Source):
    def __init__(self, path: str, meter: Meter) -> None:
        self.url = path
        self._meter = meter

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        statuses = ((name, self._status(name)) for name in names)
        return {
            name: _described(name, status)
            for name, status in statuses
            if status and S_ISREG(status.st_mode)
        }

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject]:
        status = self._status(folder)
        if not status or not S_ISDIR(status.st_mode):
            return []
        prefix = as_prefix(folder)
        top = os.path.join(self.url, prefix)
        found = walk(top, lambda _: recursive, follow_links=True, guard=source_errors)
        described = (self.stat([prefix + path]).values() for path, _ in found)
        return sorted(chain.from_iterable(described), key=lambda stored: stored.name)

    def open(self, stored: SourceObject) -> ObjectReader:
        path = os.path.join(self.url, stored.name)
        return RetryingReader(_FileReader(self.url, path, stored, self._meter), path)

    def _status(self, name: str) -> os.stat_result | None:
        raise_if_cancelled()
        path = os.path.join(self.url, name)
        with contacting(self.url), source_errors(path):
            try:
                return os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None


def _described(name: str, status: os.stat_result) -> SourceObject:
    return SourceObject(name, status.st_size, tag=str(status.st_mtime_ns))


class _FileReader(ObjectReader):
    """Opens the file for each read, so that a stale NFS handle does not outlive one attempt."""

    def __init__(self, root: str, path: str, stored: SourceObject, meter: Meter) -> None:
        self._root, self._path = root, path
        self._stored = stored
        self._meter = meter
        self._first_seen = {"tag": stored.tag} if stored.tag else {}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with (
            contacting(self._root),
            source_errors(self._path),
            open(self._path, "rb", buffering=0) as file,
        ):
            file.seek(offset)
            filled = self._meter.fill(buffer, file.readinto)
            # Looking afterwards also catches a write during the read.
            now = _described(self._stored.name, os.fstat(file.fileno()))
        if now.size is not None and now.size != self._stored.size:
            raise resized(self._path, now.size, self._stored.size)
        if filled < len(buffer) or now.tag != self._first_seen.setdefault("tag", now.tag or ""):
            raise changed(self._path)
