"""A folder on a disk of this machine."""

import os
from collections.abc import Iterator, Sequence
from operator import attrgetter
from stat import S_ISDIR, S_ISREG, S_IXUSR

from stagein.model import SourceObject
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources.base import ObjectReader, Source
from stagein.sources.failures import changed, contacting, resized, source_errors
from stagein.sources.meter import Meter
from stagein.sources.retry import RetryingReader
from stagein.sources.urls import as_prefix
from stagein.spool import sorted_spool
from stagein.tree import walk


class LocalSource(Source):
    tag_name = "mtime"

    def __init__(self, path: str, meter: Meter) -> None:
        self.url = path
        self._meter = meter
        self.passed_over: list[str] = []  # by a recursive listing, and why

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        statuses = ((name, self._status(name)) for name in names)
        with contacting(self.url):
            return {
                name: _described(name, status)
                for name, status in statuses
                if status and S_ISREG(status.st_mode)
            }

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject]:
        with contacting(self.url):
            status = self._status(folder)
            if not status or not S_ISDIR(status.st_mode):
                return []
            return sorted_spool(self._files_in(as_prefix(folder), recursive), attrgetter("name"))

    def _files_in(self, prefix: str, recursive: bool) -> Iterator[SourceObject]:
        top = os.path.join(self.url, prefix)
        found = walk(top, lambda _: recursive, follow_links=True, guard=source_errors)
        for name, child in ((prefix + path, child) for path, child in found):
            status = self._status(name)
            if status and S_ISREG(status.st_mode):
                yield _described(name, status)
            elif recursive and (S_ISDIR(status.st_mode) if status else not child.is_symlink()):
                continue
            elif recursive:
                what = "no plain file" if status else "a link to nothing"
                self.passed_over.append(f"{name} is {what}")

    def is_executable(self, name: str) -> bool:
        return bool((status := self._status(name)) and status.st_mode & S_IXUSR)

    def open(self, stored: SourceObject) -> ObjectReader:
        path = os.path.join(self.url, stored.name)
        first_seen = {"tag": stored.tag} if stored.tag else {}

        def read_once(offset: int, buffer: memoryview) -> None:
            # Opened for each read, so that a stale NFS handle does not outlive one attempt.
            with contacting(self.url), source_errors(path), open(path, "rb", buffering=0) as file:
                file.seek(offset)
                filled = self._meter.fill(buffer, file.readinto)
                # Looking afterwards also catches a write during the read.
                now = _described(stored.name, status := os.fstat(file.fileno()))
            if now.size != stored.size:
                raise resized(path, status.st_size, stored.size)
            if filled < len(buffer) or now.tag != first_seen.setdefault("tag", now.tag or ""):
                raise changed(path)

        return RetryingReader(read_once, path)

    def _status(self, name: str) -> os.stat_result | None:
        raise_if_cancelled()
        path = os.path.join(self.url, name)
        try:
            return os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            with source_errors(path):
                raise


def _described(name: str, status: os.stat_result) -> SourceObject:
    return SourceObject(name, status.st_size, tag=str(status.st_mtime_ns))
