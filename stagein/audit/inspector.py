"""Compares what is on the disk with a receipt's entries."""

import hashlib
import os
import stat
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stagein.audit.disk import DiskFile, piece_buffer, piece_count, piece_length
from stagein.audit.result import Harm
from stagein.destination.readiness import entry_problem
from stagein.hashing import PIECE_HASH_DIGITS, piece_hash
from stagein.model import PIECE_BYTES, FileEntry
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import ThreadPool, io_threads
from stagein.units import counted

OnBytes = Callable[[int], None]
_BUFFERS_FOR_SHA256 = 3


class Damage(NamedTuple):
    item: str
    entry: FileEntry
    kind: Harm
    problem: str
    pieces: Sequence[int] = ()  # those that are wrong or gone


def is_piece_of(entry: FileEntry, number: int, data: memoryview) -> bool:
    start = number * PIECE_HASH_DIGITS
    return piece_hash(data) == entry.pieces[start : start + PIECE_HASH_DIGITS]


class _Reading(NamedTuple):
    """What is wrong with a file's content, if anything."""

    bad: Sequence[int] = ()
    error: OSError | None = None
    wrong_sha256: str | None = None


class Inspector:
    """Thread-safe. Its callers share one pool of readers, so one large file can use every core."""

    def __init__(self, root: Path, sha256: bool) -> None:
        self._root, self._sha256 = str(root), sha256
        self.readers = io_threads()
        self._pool = ThreadPool(self.readers)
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
        """With `suspects`, the other pieces are known to be right."""
        raise_if_cancelled()
        location = f"{self._root}/{entry.path}"
        problem = entry_problem(self._root, entry)
        every = range(piece_count(entry.size))
        if problem and (kind := _harm_by_type(location, entry)):
            on_bytes(entry.size)
            return Damage(item, entry, kind, problem, every)
        if entry.kind != "file":
            return None
        try:
            with closing(DiskFile(location, entry.size)) as file:
                if self._sha256:
                    reading = self._by_sha256(file, entry, on_bytes)
                else:
                    numbers = every if suspects is None else suspects
                    reading = self._by_pieces(file, entry, numbers, on_bytes)
            if not problem and reading == _Reading():
                return None
            size = os.lstat(location).st_size
        except OSError as error:
            reading, size = _Reading(every, error), entry.size
        return Damage(item, entry, *_describe(entry, size, reading), reading.bad)

    def _by_pieces(
        self, file: DiskFile, entry: FileEntry, numbers: Sequence[int], on_bytes: OnBytes
    ) -> _Reading:
        def judge(number: int) -> bool | OSError:
            data = self._read(file, number, self._buffer())
            on_bytes(piece_length(entry.size, number))
            return data if isinstance(data, OSError) else is_piece_of(entry, number, data)

        if entry.size <= PIECE_BYTES:
            return _tally(zip(numbers, map(judge, numbers), strict=True))
        with closing(self._pool.imap(judge, numbers, 2 * self.readers)) as verdicts:
            return _tally(zip(numbers, verdicts, strict=True))

    def _by_sha256(self, file: DiskFile, entry: FileEntry, on_bytes: OnBytes) -> _Reading:
        """The sha256 decides. The piece hashes only tell a repair where to look."""
        sha256 = hashlib.sha256()

        def verdicts(pieces: Iterable[memoryview | OSError]) -> Iterator[bool | OSError]:
            for number, data in enumerate(pieces):
                on_bytes(piece_length(entry.size, number))
                if isinstance(data, OSError):
                    yield data
                else:
                    sha256.update(data)
                    yield is_piece_of(entry, number, data)

        with closing(self._in_order(file, piece_count(entry.size))) as pieces:
            reading = _tally(enumerate(verdicts(pieces)))
        found = sha256.hexdigest()
        return _Reading() if found == entry.sha256 else reading._replace(wrong_sha256=found)

    def _in_order(self, file: DiskFile, count: int) -> Generator[memoryview | OSError, None, None]:
        if count == 1:
            yield self._read(file, 0, self._buffer())
        elif count:
            ring = [piece_buffer() for _ in range(_BUFFERS_FOR_SHA256)]
            reads = (partial(self._read, file, n, ring[n % len(ring)]) for n in range(count))
            yield from self._pool.imap(lambda read: read(), reads, len(ring))

    def _read(self, file: DiskFile, number: int, buffer: memoryview) -> memoryview | OSError:
        """One bad sector must not hide the state of the other pieces."""
        raise_if_cancelled()
        try:
            return file.read_piece(number, buffer)
        except OSError as error:
            return error

    def _buffer(self) -> memoryview:
        if not hasattr(self._own, "buffer"):
            self._own.buffer = piece_buffer()
        buffer: memoryview = self._own.buffer
        return buffer


def _tally(verdicts: Iterable[tuple[int, bool | OSError]]) -> _Reading:
    bad = {number: verdict for number, verdict in verdicts if verdict is not True}
    errors = (verdict for verdict in bad.values() if isinstance(verdict, OSError))
    return _Reading(tuple(bad), next(errors, None))


def _harm_by_type(location: str, entry: FileEntry) -> Harm | None:
    """For an entry whose metadata is wrong. None if there is still a file to read."""
    try:
        mode = os.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except OSError:
        return "unreadable"
    if entry.kind == "link" and stat.S_ISLNK(mode):
        return "link"
    return None if entry.kind == "file" and stat.S_ISREG(mode) else "replaced"


def _describe(entry: FileEntry, size: int, reading: _Reading) -> tuple[Harm, str]:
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
