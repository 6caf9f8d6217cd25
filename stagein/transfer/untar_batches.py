"""Writes and hashes a tarball's small files in batches: on all cores, once there are many."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import write_all
from stagein.destination.hidden import location
from stagein.destination.records import EntryBlock
from stagein.hashing import entry_of_bytes
from stagein.model import FileEntry
from stagein.runtime.processes import NotStarted, Processes
from stagein.transfer.untar_reuse import Earlier, Linker

DISK_BLOCK = 4096
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL  # so it follows no link
BATCH_FILES = 1000
BATCH_BYTES = 4 << 20
FILES_BEFORE_PROCESSES = 2000  # fewer are written in the time that processes take to start

# Path, content, mode, mtime and offset. A plain tuple is several times as quick to pickle.
SmallFile = tuple[str, bytes, int, int, int | None]
# A batch, and the entries of its files up to the first that could not be written.
WrittenBatch = tuple[Sequence[SmallFile], EntryBlock]


def whole_blocks(size: int) -> int:
    return (size + DISK_BLOCK - 1) & -DISK_BLOCK


def fill(descriptor: int, file: SmallFile) -> FileEntry:
    """Writes and hashes the file, and closes the descriptor."""
    path, content, _, mtime_ns, offset = file
    try:
        write_all(descriptor, 0, content)
        os.utime(descriptor, ns=(time.time_ns(), mtime_ns))
        mtime_ns = os.fstat(descriptor).st_mtime_ns  # a disk may keep less of it
    finally:
        os.close(descriptor)
    return entry_of_bytes(path, content, mtime_ns, offset)


def write_batch(tree: str, batch: Sequence[SmallFile], earlier: Earlier | None) -> EntryBlock:
    """Writes files up to a name that is taken, or any fault, and leaves the rest to the caller."""
    entries, linker = [], earlier and Linker(earlier, tree)
    with suppress(OSError):
        for file in batch:
            if linker and (mtime_ns := linker.link(*file[:4])) is not None:
                entries.append(entry_of_bytes(file[0], file[1], mtime_ns, file[4]))
                continue
            descriptor = os.open(place := location(tree, file[0]), NEW_FILE, file[2])
            try:
                entries.append(fill(descriptor, file))
            except OSError:
                os.unlink(place)
                raise
    return EntryBlock.of(entries)


class Batches:
    """Files that wait to be written. They come back in the order in which they were added."""

    def __init__(
        self, tree: str, processes: Processes | None, space: DiskSpace, earlier: Earlier | None
    ) -> None:
        self.paths: set[str] = set()
        self._write = partial(write_batch, tree, earlier=earlier)
        self._processes, self._space = processes, space
        self._open: list[SmallFile] = []
        self._open_bytes = self._closed = 0
        self._sent: deque[tuple[Sequence[SmallFile], Future[EntryBlock]]] = deque()

    def add(self, file: SmallFile) -> bool:
        """Queues a file. Returns whether it is time to call `due`."""
        self._open.append(file)
        self.paths.add(file[0])
        self._open_bytes += len(file[1])
        return len(self._open) == BATCH_FILES or self._open_bytes >= BATCH_BYTES

    def due(self) -> Iterator[WrittenBatch]:
        processes, added = self._processes, self._closed + len(self._open)
        if not (processes and processes.is_of_use and added > FILES_BEFORE_PROCESSES):
            yield from self.all()
            return
        batch = self._close_batch()
        self._sent.append((batch, processes.submit(self._write, batch)))
        while self._sent and (len(self._sent) > processes.width + 1 or self._sent[0][1].done()):
            yield self._collect()

    def all(self) -> Iterator[WrittenBatch]:
        while self._sent:
            yield self._collect()
        if batch := self._close_batch():
            yield self._written(batch, self._write(batch))

    def abandon(self) -> None:
        """Drops the queue, and waits until no process writes for this tarball."""
        wait([future for _, future in self._sent if not future.cancel()])

    def _close_batch(self) -> list[SmallFile]:
        batch, self._open, self._open_bytes = self._open, [], 0
        self._closed += len(batch)
        self._space.take(DISK_BLOCK * sum([-(-len(file[1]) // DISK_BLOCK) or 1 for file in batch]))
        return batch

    def _collect(self) -> WrittenBatch:
        batch, future = self._sent.popleft()
        try:
            block = future.result()
        except NotStarted:
            block = self._write(batch)
        return self._written(batch, block)

    def _written(self, batch: Sequence[SmallFile], block: EntryBlock) -> WrittenBatch:
        self.paths.difference_update([file[0] for file in batch])
        return batch, block
