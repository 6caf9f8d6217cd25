"""An item's bytes: read as parallel ranges, handed on in order, and hashed on the way."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from stagein.model import SMALL_BYTES, Chunks
from stagein.runtime.cancellation import POLL_SECONDS
from stagein.runtime.threads import ThreadPool
from stagein.transfer.digests import StreamDigests
from stagein.transfer.piece_reader import PieceReader
from stagein.transfer.pieces import Piece, layout

_HASH_BACKLOG = 2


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
        reader: PieceReader,
        digests: StreamDigests,
        on_piece: Callable[[int], None],
        first_piece: int = 0,
    ) -> None:
        """It covers the parts that `digests` does, and closes `reader` at its end.

        It may begin at a later piece only if no hash needs the earlier ones.
        """
        assert not (first_piece and digests.updaters)
        self._layout = islice(layout(reader.item.objects, digests.parts), first_piece, None)
        self.reader, self.digests, self._on_piece = reader, digests, on_piece
        self._item, self._context = reader.item, reader.context
        self._is_verified = False
        self.pieces = self._verified()

    def chunks(self) -> Chunks:
        return (piece.data for piece in self.pieces if piece.data)

    def finish(self) -> None:
        """Reads what a sink has left unread, so that the hashes are checked."""
        for _ in self.pieces:
            pass
        assert self._is_verified, "a sink swallowed the stream's error"

    def close(self) -> None:
        self.pieces.close()
        self.reader.close()

    def _verified(self) -> Generator[Piece, None, None]:
        """Yields the pieces, and raises at their end if the hashes are wrong."""
        small = (self._item.size or 0) <= SMALL_BYTES
        with closing(self._in_this_thread() if small else self._in_parallel()) as pieces:
            for piece in pieces:
                self._context.checkpoint()
                self.digests.peek(piece, self._context.source)
                yield piece
                self._on_piece(len(piece.data) - piece.segments[0].start)
                self.reader.close_parts(one.part for one in piece.segments if one.ends_part)
        self.digests.verify()
        self._is_verified = True

    def _in_this_thread(self) -> Generator[Piece, None, None]:
        for number, segments in self._layout:
            piece = Piece(number, segments, memoryview(bytearray(segments[-1].end)))
            self.reader.fill(piece)
            for update in self.digests.updaters:
                update(piece)
            yield piece

    def _in_parallel(self) -> Generator[Piece, None, None]:
        window = self._context.window
        planned = self._layout
        upcoming = next(planned, None)
        reading: deque[_Buffered] = deque()
        hashing: deque[_Buffered] = deque()
        ahead = 0  # the most pieces read ahead so far
        with ExitStack() as stack:
            stack.callback(self._abandon, reading, hashing)
            updaters = [
                (update, stack.enter_context(ThreadPool(1))) for update in self.digests.updaters
            ]
            while upcoming or reading:
                while hashing and (len(hashing) > _HASH_BACKLOG or hashing[0].is_idle()):
                    self._release(hashing)
                # The window may grow while the sink is busy. Only a sink that waits needs more.
                wanted = ahead if reading and reading[0].is_idle() else window.largest
                while upcoming and len(reading) < wanted:
                    if (buffer := window.borrow(regardless=not reading)) is None:
                        break
                    number, segments = upcoming
                    piece = Piece(number, segments, buffer[: segments[-1].end])
                    read = window.readers.submit(self.reader.fill, piece)
                    reading.append(_Buffered(piece, buffer, [read]))
                    upcoming = next(planned, None)
                head, ahead = reading[0], max(ahead, len(reading))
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
