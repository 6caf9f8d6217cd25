"""Notices a deleted or renamed file by its folder's mtime, at one `stat` for each folder."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from stagein.destination.layout import Destination
from stagein.destination.receipt import read_receipt, stream_records
from stagein.errors import StageinError

_SHARE_OF_TIME = 0.05
_BURST_SECONDS = 60.0  # so that one check of a large data set does not put off the next


class FolderWatch:
    """Calls `on_change` if a data set's folders or state have changed since it last looked.

    Looking and `on_change` take a bounded share of the time, even if a job keeps writing there.
    """

    def __init__(self, destination: Destination, on_change: Callable[[], object]) -> None:
        self.destination, self._on_change = destination, on_change
        self._state = destination.marks, destination.journal, destination.audit_list
        self._folders: list[str] = []
        self._listed_for: int | None = None
        self._seen: tuple[int, ...] = ()
        self._credit, self._credited_at = _BURST_SECONDS, time.monotonic()

    def look(self) -> None:
        started = time.monotonic()
        earned = (started - self._credited_at) * _SHARE_OF_TIME
        self._credit, self._credited_at = min(_BURST_SECONDS, self._credit + earned), started
        if self._credit <= 0:
            return
        try:
            self._look()
        finally:
            self._credit -= time.monotonic() - started

    def _look(self) -> None:
        published = _stamp([self.destination.receipt, self.destination.records])
        if published != self._listed_for:
            self._folders, self._listed_for = _folders_of(self.destination), published
        seen = published, _stamp(self._state), _stamp(self._folders)
        if seen != self._seen:
            self._seen = seen
            self._on_change()


def _folders_of(destination: Destination) -> list[str]:
    folders: set[str] = set()
    with suppress(StageinError, OSError):  # the check that follows says what is wrong
        if receipt := read_receipt(destination):
            for record in stream_records(destination, receipt):
                folders.update(entry.path.rpartition("/")[0] for entry in record.entries())
    return [f"{destination.root}/{folder}" for folder in folders]


def _stamp(paths: Iterable[str | os.PathLike[str]]) -> int:
    stamp = 0
    for path in paths:
        try:
            found = os.stat(path)
            stamp = hash((stamp, found.st_ino, found.st_mtime_ns, found.st_ctime_ns))
        except OSError as error:
            stamp = hash((stamp, error.errno))
    return stamp
