"""One pass over an archive, which for a plain tarball goes on from the last checkpoint."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

from stagein.destination.records import EntryList
from stagein.destination.work import Attempt
from stagein.errors import DataError
from stagein.model import PIECE_BYTES, Chunks, Untar
from stagein.peers.feed import Feed
from stagein.transfer.context import OnProgress, TransferContext
from stagein.transfer.digests import StreamDigests
from stagein.transfer.passes import Pass
from stagein.transfer.piece_reader import BadPiece, PieceReader
from stagein.transfer.pieces import Piece
from stagein.transfer.proof import Proof
from stagein.transfer.stream import Stream
from stagein.transfer.untar import extract
from stagein.transfer.untar_log import StartOver, UnpackLog
from stagein.transfer.unzip import read_range


@dataclass(frozen=True)
class Unpacking:
    one: Pass
    sink: Untar
    feed: Feed
    attempt: Attempt
    context: TransferContext
    advance: OnProgress

    def run(self, entries: EntryList) -> None:
        """Raises StartOver if it went on from a checkpoint, and that may be what is wrong."""
        item, proof = self.one.item, self.one.proof
        if not self.attempt.resumable:
            with self.one.stream(self.feed, self.context, self.advance) as stream:
                self.attempt.empty()
                self._extract(stream.chunks(), entries, None)
            return
        facts = item.path, item.size or 0, self.context.keep_mtimes, bool(proof.pieces)
        with closing(UnpackLog(self.attempt, *facts)) as log:
            try:
                self._go_on(log, entries)
            except BadPiece:
                raise  # none of it was unpacked, so the checkpoint stands
            except (DataError, StartOver):
                log.discard()
                if log.start.offset:
                    raise StartOver from None
                raise

    def _go_on(self, log: UnpackLog, entries: EntryList) -> None:
        """The earlier bytes are rebuilt for any hash that has yet to see them."""
        item, proof, feed, context = self.one.item, self.one.proof, self.feed, self.context
        is_unproven = proof.pieces and not log.start.is_proven
        rebuilds = bool(log.start.offset and (is_unproven or StreamDigests(item, proof).updaters))
        reader = _Rebuilder(feed, context, proof, log) if rebuilds else None
        skipped = 0 if rebuilds else log.first_piece
        self.advance(skipped * PIECE_BYTES)
        with self.one.stream(feed, context, self.advance, None, reader, skipped) as stream:
            self._extract(_new_chunks(stream, log) if rebuilds else stream.chunks(), entries, log)

    def _extract(self, chunks: Chunks, entries: EntryList, log: UnpackLog | None) -> None:
        item, context = self.one.item, self.context
        extract(
            chunks,
            item.path,
            self.sink,
            self.attempt.data,
            context.space,
            entries,
            context.checkpoint,
            context.processes,
            context.keep_mtimes,
            ranges=(partial(read_range, context.open, item.objects), item.size or 0),
            log=log,
            earlier=context.earlier,
        )


class _Rebuilder(PieceReader):
    """Fills the pieces before the checkpoint from the log and the files.

    One that is wrong is never fetched in their place: the files would stay wrong.
    """

    def __init__(self, feed: Feed, context: TransferContext, proof: Proof, log: UnpackLog) -> None:
        super().__init__(feed, context, proof)
        self._log = log

    def fill(self, piece: Piece) -> None:
        if piece.number >= self._log.first_piece:
            super().fill(piece)
            return
        self._log.rebuild(piece.number, piece.data)
        if not self.proof.passes(piece.number, piece.data):
            raise StartOver
        self._feed.pass_on(piece.number, piece.data)


def _new_chunks(stream: Stream, log: UnpackLog) -> Chunks:
    for piece in stream.pieces:
        if piece.number == log.first_piece:
            log.require_same_start(piece.data)
        if piece.number >= log.first_piece and piece.data:
            yield piece.data
