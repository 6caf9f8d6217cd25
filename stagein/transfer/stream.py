"""An item's bytes: read as parallel ranges, handed on in order, and hashed on the way."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from stagein.destination.disk_space import DiskSpace
from stagein.model import PIECE_BYTES, SMALL_BYTES, SourceObject
from stagein.peers.feed import Feed
from stagein.peers.offer import Relay
from stagein.peers.parents import Parents
from stagein.runtime.cancellation import POLL_SECONDS
from stagein.runtime.processes import Processes
from stagein.runtime.threads import ThreadPool
from stagein.sources import ObjectReader, Source
from stagein.transfer.digests import StreamDigests
from stagein.transfer.pieces import Piece, layout
from stagein.transfer.resume import PieceLog
from stagein.transfer.reuse import LocalParts
from stagein.transfer.window import Window

_HASH_BACKLOG = 2


@dataclass(frozen=True)
class TransferContext:
    """What all the streams of a run share."""

    source: Source
    window: Window
    space: DiskSpace
    checkpoint: Callable[[], None]  # raises if the run must not go on
    processes: Processes | None = None
    keep_mtimes: bool = False
    parents: Parents | None = None
    relay: Relay | None = None

    def open(self, stored: SourceObject) -> ObjectReader:
        """Opens an object. Where a hash decides, any version of it is worth a try."""
        is_pinned = stored.tag and stored.digests
        return self.source.open(replace(stored, tag=None) if is_pinned else stored)


class _Buffered(NamedTuple):
    piece: Piece
    buffer: memoryview
    users: list[Future[None]]  # its read, and later its hashing

    def is_idle(self) -> bool:
        return all(user.done() for user in self.users)


class Stream:
    """One pass over an item. A piece's bytes are valid until the next is asked for."""

    def __init__(
        self,
        feed: Feed,
        digests: StreamDigests,
        context: TransferContext,
        on_piece: Callable[[int], None],
        kept: PieceLog,
        local: LocalParts,
    ) -> None:
        self.digests, self.local, self._feed, self._item = digests, local, feed, feed.item
        self._context, self._on_piece, self._kept = context, on_piece, kept
        self._readers: dict[int, ObjectReader] = {}
        self._mutex = threading.Lock()
        self._is_verified = False
        self.pieces = self._verified()

    def finish(self) -> None:
        """Reads what a sink has left unread, so that the hashes are checked."""
        for _ in self.pieces:
            pass
        assert self._is_verified, "a sink swallowed the stream's error"

    def close(self) -> None:
        self.pieces.close()
        with self._mutex:
            for reader in self._readers.values():
                reader.close()

    def _verified(self) -> Generator[Piece, None, None]:
        """Yields the pieces, and raises at their end if the hashes are wrong."""
        small = (self._item.size or 0) <= SMALL_BYTES
        with closing(self._in_this_thread() if small else self._in_parallel()) as pieces:
            for piece in pieces:
                self._context.checkpoint()
                self.digests.peek(piece)
                yield piece
                self._on_piece(len(piece.data))
                self._close_ended_readers(piece)
        self.digests.verify()
        self._is_verified = True

    def _in_this_thread(self) -> Generator[Piece, None, None]:
        for number, segments in enumerate(layout(self._item.objects)):
            piece = Piece(number, segments, memoryview(bytearray(segments[-1].end)))
            self._fill(piece)
            for update in self.digests.updaters:
                update(piece)
            yield piece

    def _in_parallel(self) -> Generator[Piece, None, None]:
        window = self._context.window
        planned = enumerate(layout(self._item.objects))
        upcoming = next(planned, None)
        reading: deque[_Buffered] = deque()
        hashing: deque[_Buffered] = deque()
        with ExitStack() as stack:
            stack.callback(self._abandon, reading, hashing)
            updaters = [
                (update, stack.enter_context(ThreadPool(1))) for update in self.digests.updaters
            ]
            while upcoming or reading:
                while hashing and (len(hashing) > _HASH_BACKLOG or hashing[0].is_idle()):
                    self._release(hashing)
                while upcoming and (buffer := window.borrow(regardless=not reading)):
                    number, segments = upcoming
                    piece = Piece(number, segments, buffer[: segments[-1].end])
                    read = window.readers.submit(self._fill, piece)
                    reading.append(_Buffered(piece, buffer, [read]))
                    upcoming = next(planned, None)
                head = reading[0]
                window.note_demand(starved=not head.is_idle())
                if not wait(head.users, POLL_SECONDS).done:
                    self._context.checkpoint()
                    continue
                head.users[0].result()
                head.users.extend(thread.submit(update, head.piece) for update, thread in updaters)
                hashing.append(reading.popleft())
                yield head.piece
            while hashing:
                self._release(hashing)

    def _release(self, hashing: deque[_Buffered]) -> None:
        for user in hashing[0].users:
            user.result()
        self._context.window.give_back(hashing.popleft().buffer)

    def _abandon(self, reading: deque[_Buffered], hashing: deque[_Buffered]) -> None:
        """Gives the buffers back, each once its read has ended. The hashing has ended already."""
        give_back = self._context.window.give_back
        for _, buffer, (read, *_) in (*reading, *hashing):
            read.cancel()
            read.add_done_callback(partial(lambda lent, _: give_back(lent), buffer))

    def _fill(self, piece: Piece) -> None:
        wanted = [segment for segment in piece.segments if segment.end > segment.start]
        if self._kept.load(piece.number, piece.data):
            wanted = [segment for segment in wanted if segment.part in self._kept.distrusted]
        piece.on_disk, missing = True, []
        for segment in wanted:
            part, offset, start, end, _ = segment
            is_local = self.local.read_into(part, offset, piece.data[start:end])
            piece.on_disk &= is_local and part in self.local.cloned
            if not is_local:
                missing.append(segment)
        began = time.monotonic()
        if missing and not self._feed.read_into(piece.number, piece.data):
            for part, offset, start, end, _ in missing:
                self._reader(part).read_into(offset, piece.data[start:end])
        if [segment.end - segment.start for segment in missing] == [PIECE_BYTES]:
            self._context.window.note_piece(time.monotonic() - began)
        self._feed.pass_on(piece.number, piece.data)

    def _reader(self, part: int) -> ObjectReader:
        with self._mutex:
            if part not in self._readers:
                self._readers[part] = self._context.open(self._item.objects[part])
            return self._readers[part]

    def _close_ended_readers(self, piece: Piece) -> None:
        with self._mutex:
            for segment in piece.segments:
                if segment.ends_part and (reader := self._readers.pop(segment.part, None)):
                    reader.close()
