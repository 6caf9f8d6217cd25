"""Writes and hashes a tarball's small files in batches: on all cores, once there are many."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from stagein.destination.records import EntryBlock
from stagein.hashing import piece_hash
from stagein.model import FileEntry
from stagein.runtime.processes import NotStarted, Processes

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL  # so it follows no link
BATCH_FILES = 1000
BATCH_BYTES = 4 << 20
FILES_BEFORE_PROCESSES = 2000  # fewer are written in the time that processes take to start

# Path, content, mode, mtime and offset. A plain tuple is several times as quick to pickle.
SmallFile = tuple[str, bytes, int, int, int | None]


class WrittenBatch(NamedTuple):
    batch: Sequence[SmallFile]
    block: EntryBlock  # of its files up to the first that could not be written


def fill(descriptor: int, file: SmallFile) -> FileEntry:
    """Closes the descriptor."""
    path, content, _, mtime_ns, offset = file
    try:
        written = 0
        while written < len(content):
            written += os.write(descriptor, content[written:])
        os.utime(descriptor, ns=(mtime_ns, mtime_ns))
        mtime_ns = os.fstat(descriptor).st_mtime_ns  # a disk may keep less of it
    finally:
        os.close(descriptor)
    sha256, pieces = hashlib.sha256(content).hexdigest(), piece_hash(content) if content else ""
    return FileEntry(path, "file", len(content), mtime_ns, sha256, pieces, None, offset)


def write_batch(prefix: str, batch: Sequence[SmallFile]) -> EntryBlock:
    """Stops at a name that is taken, or at any fault, and leaves that file to the caller."""
    entries = []
    with suppress(OSError):
        for file in batch:
            descriptor = os.open(prefix + file[0], NEW_FILE, file[2])
            try:
                entries.append(fill(descriptor, file))
            except OSError:
                os.unlink(prefix + file[0])
                raise
    return EntryBlock.of(entries)


class Batches:
    """Files that wait to be written. They come back in the order in which they were added."""

    def __init__(self, prefix: str, processes: Processes | None) -> None:
        self.paths: set[str] = set()
        self._prefix = prefix
        self._processes = processes
        self._open: list[SmallFile] = []
        self._open_bytes = self._added = 0
        self._sent: deque[tuple[Sequence[SmallFile], Future[EntryBlock]]] = deque()

    def add(self, file: SmallFile) -> bool:
        """Whether it is time to call `due`."""
        self._open.append(file)
        self.paths.add(file[0])
        self._open_bytes += len(file[1])
        self._added += 1
        return len(self._open) == BATCH_FILES or self._open_bytes >= BATCH_BYTES

    def due(self) -> Iterator[WrittenBatch]:
        if (
            not (self._processes and self._processes.is_of_use)
            or self._added <= FILES_BEFORE_PROCESSES
        ):
            yield from self.all()
            return
        batch = self._close_batch()
        self._sent.append((batch, self._processes.submit(write_batch, self._prefix, batch)))
        while self._sent and (len(self._sent) > self._processes.width + 1 or self._is_next_done()):
            yield self._land()

    def all(self) -> Iterator[WrittenBatch]:
        while self._sent:
            yield self._land()
        if batch := self._close_batch():
            yield self._written(batch, write_batch(self._prefix, batch))

    def abandon(self) -> None:
        """Afterwards, no process writes for this tarball."""
        wait([future for _, future in self._sent if not future.cancel()])

    def _close_batch(self) -> list[SmallFile]:
        batch, self._open, self._open_bytes = self._open, [], 0
        return batch

    def _is_next_done(self) -> bool:
        return self._sent[0][1].done()

    def _land(self) -> WrittenBatch:
        batch, future = self._sent.popleft()
        try:
            block = future.result()
        except NotStarted:
            block = write_batch(self._prefix, batch)
        return self._written(batch, block)

    def _written(self, batch: Sequence[SmallFile], block: EntryBlock) -> WrittenBatch:
        self.paths.difference_update([file[0] for file in batch])
        return WrittenBatch(batch, block)
