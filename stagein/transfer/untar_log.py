"""What a plain tarball has unpacked so far, kept so that a later run can go on from there.

The log holds the members' entries, and the stream's bytes that are in no file: its headers and
padding. With the files, those give the earlier bytes again, for a hash whose state cannot be saved.
A checkpoint names the end of a member, and is written once all before it has been flushed.
"""

import json
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from stagein.destination.durable import (
    flush_file_system,
    free_each,
    write_all,
    write_atomically,
)
from stagein.destination.hidden import location, spelled_in
from stagein.destination.layout import encode_state, read_state
from stagein.destination.readiness import entry_problem
from stagein.destination.records import EntryBlock
from stagein.destination.work import Attempt
from stagein.errors import DestinationError
from stagein.model import PIECE_BYTES, Chunks, FileEntry
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import spawn
from stagein.spool import Keys, Spool
from stagein.tree import bottom_up

LOG_FORMAT = 1
LEAST_GAP_BYTES = 4 * PIECE_BYTES  # between checkpoints, each of which flushes the file system
_MOST_GAP_BYTES = 1 << 30
_CHECKPOINTS = 32  # in one tarball, where those bounds allow
_FRAME = struct.Struct("<cQQI")  # its kind, the range of the stream, and its length in zstd
_ENTRIES, _FOLDERS, _BYTES = b"E", b"F", b"B"
_FOLDERS_IN_A_FRAME = 1000

Span = tuple[str, int, int]  # a file's path, and where its bytes begin and end in the stream
FolderFacts = tuple[str, int, int]  # path, mode and mtime


class StartOver(Exception):
    """What an earlier run unpacked cannot be proven."""


class Checkpoint(NamedTuple):
    offset: int = 0  # in the stream
    members: int = 0
    links_rely_on_folders: bool = False
    log_bytes: int = 0
    keep_mtimes: bool = False
    is_proven: bool = False  # each piece passed a digest of its own before it was unpacked
    piece_bytes: int = PIECE_BYTES
    log_format: int = LOG_FORMAT
    item: str = ""


class _Frame(NamedTuple):
    kind: bytes
    start: int
    end: int
    length: int
    position: int  # of its content in the log


class UnpackLog:
    """For one pass over a tarball. `start` is where that pass takes up the unpacking."""

    def __init__(
        self, attempt: Attempt, item: str, size: int, keep_mtimes: bool, is_proven: bool
    ) -> None:
        """Leaves just the files of `start` in the attempt. `is_proven` is this pass's promise."""
        self._attempt, self._root, self._file = attempt, attempt.data, attempt.checkpoint
        self._mine = Checkpoint(keep_mtimes=keep_mtimes, is_proven=is_proven, item=item)
        self._log = os.open(attempt.member_log, os.O_RDWR | os.O_CREAT, 0o666)
        self._gap = min(max(size // _CHECKPOINTS, LEAST_GAP_BYTES), _MOST_GAP_BYTES)
        self._flushing: Future[None] | None = None
        self._frames_of: dict[int, list[_Frame]] = defaultdict(list)  # by piece
        try:
            self.start = self._last_checkpoint()
            if not self.start.offset:
                self._frames_of.clear()
                attempt.empty()
            os.ftruncate(self._log, self.start.log_bytes)
        except BaseException:
            os.close(self._log)
            raise
        self.first_piece = self.start.offset // PIECE_BYTES
        self.spans: list[Span] = []  # the caller adds each file before it reads its content
        self.due: float = self.start.offset + self._gap  # the offset of the next checkpoint
        self._is_recording = True
        self._folders: list[FolderFacts] = []
        self._length, self._logged = self.start.log_bytes, self.start.offset
        self._chunk, self._chunk_start = memoryview(b""), self.first_piece * PIECE_BYTES

    def earlier_entries(self) -> Iterator[list[FileEntry]]:
        for frame in self._frames(_ENTRIES):
            yield list(EntryBlock(self._content(frame), 0, 0, 0).entries())

    def earlier_folders(self) -> Iterator[FolderFacts]:
        for frame in self._frames(_FOLDERS):
            yield from json.loads(self._content(frame))

    def rebuild(self, number: int, buffer: memoryview) -> None:
        """Fills in what lies before `start` of this piece. Any thread may call it."""
        base = number * PIECE_BYTES
        for frame in self._frames_of[number]:
            spans, rest = _spans_in(self._content(frame))
            at, end, used = frame.start - base, frame.end - base, 0
            for path, offset, stop in spans:
                if (gap := offset - base - at) > 0:
                    buffer[at : at + gap] = rest[used : used + gap]
                    at, used = at + gap, used + gap
                content = buffer[at : min(stop - base, end)]
                self._read_file(path, base + at - offset, content)
                at += len(content)
            if end - at != len(rest) - used:
                raise StartOver
            buffer[at:end] = rest[used:]

    def require_same_start(self, piece: bytes | memoryview) -> None:
        """The first piece is fetched whole, so its hash says nothing of the files within it."""
        rebuilt = bytearray(self.start.offset % PIECE_BYTES)
        self.rebuild(self.first_piece, memoryview(rebuilt))
        if bytes(rebuilt) != bytes(piece[: len(rebuilt)]):
            raise StartOver

    def tee(self, pieces: Chunks) -> Chunks:
        """Passes on the pieces from `first_piece`, and logs each once it has been unpacked."""
        for piece in pieces:
            self._chunk = memoryview(piece)
            try:
                yield piece
                self._log_bytes(self._chunk_start + len(piece))
            finally:
                self._chunk = memoryview(b"")
            self._chunk_start += len(piece)

    def add_entries(self, block: EntryBlock) -> None:
        if self._is_recording and block.line:
            self._append(_ENTRIES, block.line)

    def add_folder(self, facts: FolderFacts) -> None:
        if self._is_recording:
            self._folders.append(facts)
            if len(self._folders) == _FOLDERS_IN_A_FRAME:
                self._log_folders()

    def can_save(self, offset: int) -> bool:
        """Not while the last checkpoint is being flushed, which the unpacking never waits for."""
        is_idle = not self._flushing or self._flushing.done()
        return is_idle and self._logged <= offset <= self._chunk_start + len(self._chunk)

    def save(self, offset: int, members: int, links_rely_on_folders: bool) -> None:
        """All members up to `offset` are written, and their entries added."""
        self.finish_flushing()
        self._log_bytes(offset)
        self._log_folders()
        reached = self._mine._replace(
            offset=offset,
            members=members,
            links_rely_on_folders=links_rely_on_folders,
            log_bytes=self._length,
        )

        def flush_and_save() -> None:
            flush_file_system(self._root)
            write_atomically(self._file, encode_state(reached._asdict()))

        self._flushing, self.due = spawn(flush_and_save), offset + self._gap

    def stop(self) -> None:
        """What follows could not be rebuilt. The last checkpoint stands."""
        self._is_recording, self.due = False, float("inf")

    def discard(self) -> None:
        """Has the next pass start over, even after a power loss."""
        self.stop()
        self.finish_flushing()
        self._attempt.drop_checkpoint()

    def finish_flushing(self) -> None:
        """Raises a flush's error, which a later flush would not be told of."""
        if self._flushing:
            self._flushing.result()
            self._flushing = None

    def close(self) -> None:
        wait([self._flushing] if self._flushing else [])
        os.close(self._log)

    def _last_checkpoint(self) -> Checkpoint:
        """That of an earlier pass, if every file that it counts on is as it was written."""
        with suppress(DestinationError, StartOver, TypeError, ValueError):
            last = self.start = Checkpoint(**read_state(self._file) or {})
            how = attrgetter("log_format", "piece_bytes", "keep_mtimes")
            if last.offset and how(last) == how(self._mine):
                self._list_frames()
                if self._is_whole():
                    return last
        return Checkpoint()

    def _list_frames(self) -> None:
        """They must cover the stream, or a piece would keep what its buffer held before."""
        reached = 0
        for frame in self._frames(_BYTES):
            if frame.start != reached:
                raise StartOver
            self._frames_of[frame.start // PIECE_BYTES].append(frame)
            reached = frame.end
        if reached != self.start.offset:
            raise StartOver

    def _is_whole(self) -> bool:
        """Removes what was written after the checkpoint, and looks at the rest."""
        root = str(self._root)
        known = Keys(
            spelled_in(root, entry.path) for block in self.earlier_entries() for entry in block
        )
        later = Spool(found for found in bottom_up(root) if found[0] not in known)
        free_each(os.unlink, (f"{root}/{path}" for path, is_folder in later if not is_folder))
        for path in (path for path, is_folder in later if is_folder):
            with suppress(OSError):
                os.rmdir(f"{root}/{path}")
        for block in self.earlier_entries():
            raise_if_cancelled()
            if any(entry_problem(root, entry) for entry in block):
                return False
        return True

    def _read_file(self, path: str, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = os.open(location(self._root, path), os.O_RDONLY)
            try:
                is_short = os.preadv(descriptor, [buffer], offset) < len(buffer)
            finally:
                os.close(descriptor)
        except OSError:
            is_short = True
        if is_short:
            raise StartOver

    def _log_bytes(self, end: int) -> None:
        """Logs the stream up to `end`, which lies in the present piece, less the files' bytes."""
        spans, chunk, base = self.spans, self._chunk, self._chunk_start
        if self._is_recording and self._logged < end:
            paths, offsets, stops = zip(*spans, strict=True) if spans else ((), (), ())
            names = "\0".join(paths).encode(errors="surrogateescape")
            numbers = len(spans), len(names), *offsets, *stops
            listed = struct.pack(f"<{len(numbers)}Q", *numbers) + names
            between = zip((self._logged, *stops), (*offsets, end), strict=True)
            gaps = [chunk[first - base : last - base] for first, last in between if first < last]
            self._append(_BYTES, b"".join([listed, *gaps]), self._logged, end)
            self._logged = end
        spans[:] = [span for span in spans[-1:] if span[2] > end]

    def _log_folders(self) -> None:
        if self._folders:
            self._append(_FOLDERS, json.dumps(self._folders).encode())
            self._folders = []

    def _append(self, kind: bytes, content: bytes, start: int = 0, end: int = 0) -> None:
        import zstandard

        packed = zstandard.ZstdCompressor(level=-5, write_checksum=True).compress(content)
        write_all(self._log, self._length, _FRAME.pack(kind, start, end, len(packed)) + packed)
        self._length += _FRAME.size + len(packed)

    def _frames(self, kind: bytes) -> Iterator[_Frame]:
        position = 0
        while position < self.start.log_bytes:
            header = os.pread(self._log, _FRAME.size, position)
            if len(header) < _FRAME.size or header[:1] not in (_ENTRIES, _FOLDERS, _BYTES):
                break
            frame = _Frame._make((*_FRAME.unpack(header), position + _FRAME.size))
            position = frame.position + frame.length
            if frame.kind == kind:
                yield frame
        if position != self.start.log_bytes:
            raise StartOver

    def _content(self, frame: _Frame) -> bytes:
        import zstandard

        try:
            return zstandard.decompress(os.pread(self._log, frame.length, frame.position))
        except zstandard.ZstdError:
            raise StartOver from None


def _spans_in(content: bytes) -> tuple[Iterator[Span], memoryview]:
    """Those of a frame of bytes, and then all that lay between them."""
    count, length = struct.unpack_from("<2Q", content)
    numbers = struct.unpack_from(f"<{2 + 2 * count}Q", content)
    start = 8 * len(numbers)
    paths = content[start : start + length].decode(errors="surrogateescape").split("\0")[:count]
    spans = zip(paths, numbers[2 : 2 + count], numbers[2 + count :], strict=True)
    return spans, memoryview(content)[start + length :]
