"""Writes pieces as they arrive, which needs a digest for each."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial

from stagein import machine
from stagein.model import PIECE_BYTES
from stagein.runtime.cancellation import POLL_SECONDS, cancel_scope
from stagein.runtime.threads import ThreadPool
from stagein.transfer.context import OnProgress
from stagein.transfer.piece_reader import PieceReader
from stagein.transfer.pieces import Piece, segments_of
from stagein.transfer.resume import FLUSH_EVERY_PIECES
from stagein.transfer.reuse import offsets_of
from stagein.transfer.writer import FileWriter


class UnorderedWrite:
    """Each piece is read and proven in one thread, and written in another."""

    def __init__(
        self, reader: PieceReader, open_writer: Callable[[], FileWriter], advance: OnProgress
    ) -> None:
        self._reader, self._open_writer, self._advance = reader, open_writer, advance
        self._window, self._log = reader.context.window, reader.kept
        self._starts = [*offsets_of(reader.item), reader.item.size or 0]
        self._writers = ThreadPool(max(4, machine.cores() // 4))
        self._lent: dict[Future[None], tuple[Piece, memoryview]] = {}  # by its read or its write
        self._reads: set[Future[None]] = set()
        self._unflushed: list[int] = []
        self._flushing: Future[None] | None = None

    def run(self, numbers: Sequence[int]) -> None:
        """Nothing is written after it has ended, although a read may then still be waiting."""
        upcoming = list(reversed(numbers))
        with cancel_scope() as abandoned:
            try:
                with self._writers:
                    while upcoming or self._lent:
                        self._reader.context.checkpoint()
                        self._start_reads(upcoming)
                        for step in wait(self._lent, POLL_SECONDS, FIRST_COMPLETED).done:
                            self._go_on_after(step)
            except BaseException:
                abandoned.set()
                self._abandon()
                raise
        if self._flushing:
            self._flushing.result()
        self._flush(self._unflushed)

    def _start_reads(self, upcoming: list[int]) -> None:
        while upcoming and (buffer := self._window.borrow(regardless=not self._lent)):
            segments = segments_of(number := upcoming.pop(), self._starts)
            piece = Piece(number, segments, buffer[: segments[-1].end])
            self._reads.add(read := self._window.readers.submit(self._reader.fill, piece))
            self._lent[read] = piece, buffer
        self._window.note_demand(starved=2 * len(self._reads) > len(self._lent))

    def _go_on_after(self, step: Future[None]) -> None:
        step.result()
        piece, buffer = self._lent.pop(step)
        if step in self._reads:
            self._reads.remove(step)
            self._lent[self._writers.submit(self._write, piece)] = piece, buffer
            return
        self._window.give_back(buffer)
        self._advance(len(piece.data))
        self._unflushed.append(piece.number)
        is_flushing = self._flushing and not self._flushing.done()
        if len(self._unflushed) >= FLUSH_EVERY_PIECES and not is_flushing:
            if self._flushing:
                self._flushing.result()
            self._flushing, self._unflushed = self._writers.submit(self._flush, self._unflushed), []

    def _write(self, piece: Piece) -> None:
        if not piece.on_disk:
            with self._open_writer() as writer:
                self._log.expect_write()
                writer.write_piece(piece.number * PIECE_BYTES, piece.data)
        self._log.add(piece.number, piece.data)

    def _flush(self, written: Sequence[int]) -> None:
        if written:
            with self._open_writer() as writer:
                writer.flush()
            self._log.note_proven(written)

    def _abandon(self) -> None:
        """Keeps what was written. Each buffer goes back once its read has ended."""
        give_back = self._window.give_back
        for step, (piece, buffer) in self._lent.items():
            if step not in self._reads and not step.exception():
                self._unflushed.append(piece.number)
            step.cancel()
            step.add_done_callback(partial(lambda lent, _: give_back(lent), buffer))
        # A failed flush is reported once, so a second would vouch for what the first has lost.
        if not (self._flushing and self._flushing.exception()):
            with suppress(OSError):
                self._flush(self._unflushed)
