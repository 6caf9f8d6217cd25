"""Compares what is on the disk with a receipt's entries."""

import os
import stat
import threading
from collections.abc import Callable, Container, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from stagein.auditing.disk import DiskFile, piece_count, piece_length
from stagein.auditing.result import DamageKind
from stagein.destination.readiness import entry_problem
from stagein.hashing import Checksums, is_piece_of
from stagein.model import PIECE_BYTES, FileEntry
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import ThreadPool, io_threads
from stagein.sources.base import ReadPolicy
from stagein.sources.meter import Meter
from stagein.transfer.pieces import piece_buffer
from stagein.units import counted

OnBytes = Callable[[int], None]
_BUFFERS_FOR_SHA256 = 3


class Damage(NamedTuple):
    item: str
    entry: FileEntry
    kind: DamageKind
    problem: str
    pieces: Sequence[int] = ()  # those that are wrong or gone
    mtime_ns: int | None = None  # of the file before it was read, if that is not the entry's

    @property
    def is_edit(self) -> bool:
        """Whether someone has changed the file. Rot leaves its size and its mtime."""
        is_rewritten = self.kind in ("changed", "cut") and self.mtime_ns is not None
        return is_rewritten or self.kind in ("link", "replaced")


class _Reading(NamedTuple):
    """What is wrong with a file's content, if anything."""

    bad: Sequence[int] = ()
    error: OSError | None = None
    wrong_sha256: str | None = None


class Inspector:
    """Reads files back. Its callers share one pool of readers, so one file can use every core."""

    def __init__(
        self, root: Path, sha256: bool, read_rate: int | None = None, marked: Container[str] = ()
    ) -> None:
        """`marked` files are always judged by their sha256, which may be what found the damage."""
        self._meter = Meter(ReadPolicy(limit_rate=read_rate)) if read_rate else None
        self._root, self._sha256, self._marked = str(root), sha256, marked
        self._readers = io_threads()
        self._pool = ThreadPool(self._readers)
        self._own = threading.local()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def inspect(
        self,
        item: str,
        entry: FileEntry,
        on_bytes: OnBytes = lambda count: None,
        suspects: Sequence[int] | None = None,
    ) -> Damage | None:
        """Returns an entry's damage. With `suspects`, the other pieces are known to be right."""
        raise_if_cancelled()
        location = f"{self._root}/{entry.path}"
        problem = entry_problem(self._root, entry)
        every = range(piece_count(entry.size))
        if problem and (kind := _kind_by_type(location, entry)):
            on_bytes(entry.size)
            return Damage(item, entry, kind, problem, every)
        if entry.kind != "file":
            return None
        mtime_ns = None
        try:
            mtime_ns = os.lstat(location).st_mtime_ns if problem else None
            with closing(DiskFile(location, entry.size)) as file:
                numbers = every if suspects is None or self._needs_sha256(entry) else suspects
                reading = self._read(file, entry, numbers, on_bytes)
            if not problem and reading == _Reading():
                return None
            size = os.lstat(location).st_size
        except OSError as error:
            reading, size = _Reading(every, error), entry.size
        return Damage(item, entry, *_describe(entry, size, reading), reading.bad, mtime_ns)

    def _needs_sha256(self, entry: FileEntry) -> bool:
        return self._sha256 or entry.path in self._marked

    def _read(
        self, file: DiskFile, entry: FileEntry, numbers: Sequence[int], on_bytes: OnBytes
    ) -> _Reading:
        """Checks these pieces. If the sha256 decides, they only tell a repair where to look."""
        whole = Checksums(["sha256"]) if self._needs_sha256(entry) else None
        is_large = entry.size > PIECE_BYTES
        # The sha256 needs each piece's bytes after its reader has gone on to another.
        ring = [piece_buffer() for _ in range(_BUFFERS_FOR_SHA256 if whole and is_large else 0)]
        errors: list[OSError] = []

        def read(number: int) -> tuple[memoryview, bool]:
            raise_if_cancelled()
            buffer = ring[number % len(ring)] if ring else self._buffer()
            if self._meter:  # it waits first, since a piece is read at once
                self._meter.fill(buffer[: piece_length(entry.size, number)], len)
            try:
                data = file.read_piece(number, buffer)
            except OSError as error:  # one bad sector must not hide the state of the other pieces
                errors.append(error)
                return memoryview(b""), False
            return data, is_piece_of(entry, number, data)

        bad, ahead = [], len(ring) or 2 * self._readers
        reads = self._pool.imap(read, numbers, ahead) if is_large else (read(n) for n in numbers)
        with closing(reads):
            for number, (data, is_right) in zip(numbers, reads, strict=True):
                on_bytes(piece_length(entry.size, number))
                if whole:
                    whole.update(data)
                if not is_right:
                    bad.append(number)
        found = whole.digests()["sha256"] if whole else None
        if whole and found == entry.sha256:
            return _Reading()
        return _Reading(tuple(bad), next(iter(errors), None), found)

    def _buffer(self) -> memoryview:
        if not hasattr(self._own, "buffer"):
            self._own.buffer = piece_buffer()
        buffer: memoryview = self._own.buffer
        return buffer


def _kind_by_type(location: str, entry: FileEntry) -> DamageKind | None:
    """The damage of an entry whose metadata is wrong; None if there is still a file to read."""
    try:
        mode = os.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except OSError:
        return "unreadable"
    if entry.kind == "link" and stat.S_ISLNK(mode):
        return "link"
    return None if entry.kind == "file" and stat.S_ISREG(mode) else "replaced"


def _describe(entry: FileEntry, size: int, reading: _Reading) -> tuple[DamageKind, str]:
    if reading.error:
        return "unreadable", f"unreadable: {reading.error.strerror}"
    if size != entry.size:
        sizes = f"{size:,} bytes, not {entry.size:,}"
        return ("cut", f"cut short: {sizes}") if size < entry.size else ("changed", f"has {sizes}")
    if reading.wrong_sha256:
        return "changed", f"content changed: sha256 {reading.wrong_sha256}, not {entry.sha256}"
    if not reading.bad:
        return "touched", "its mtime has changed, but not its content"
    if entry.size <= PIECE_BYTES:
        return "changed", "content changed"
    where = f"{len(reading.bad):,} of {counted(piece_count(entry.size), 'piece')}"
    start = reading.bad[0] * PIECE_BYTES
    return "changed", f"content changed in {where}, at or after byte {start:,}"
