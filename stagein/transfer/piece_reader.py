"""Fills an item's pieces from wherever each is: this disk, a peer, or the source."""

import threading
import time
from collections.abc import Iterable, Sequence

from stagein.errors import HashMismatch
from stagein.hashing import piece_hash
from stagein.impostors import PEEK_BYTES
from stagein.model import PIECE_BYTES
from stagein.peers.feed import Feed
from stagein.sources import ObjectReader
from stagein.transfer.context import TransferContext
from stagein.transfer.digests import impostor_note
from stagein.transfer.pieces import Piece, Segment
from stagein.transfer.proof import Proof
from stagein.transfer.resume import PieceLog
from stagein.transfer.reuse import LocalParts

MOST_TRIES = 4


class BadPiece(HashMismatch):
    """Every copy of it that was tried is wrong."""


class PieceReader:
    """Any number of threads may fill pieces. With piece digests, each is proven as it is filled."""

    def __init__(
        self,
        feed: Feed,
        context: TransferContext,
        proof: Proof | None = None,
        kept: PieceLog | None = None,
        local: LocalParts | None = None,
    ) -> None:
        self.item, self.context, self._feed = feed.item, context, feed
        self.proof, self.kept = proof or Proof(), kept or PieceLog(None, "")
        self.local = LocalParts({}) if local is None else local
        self._readers: dict[int, ObjectReader] = {}
        self._replaced: list[ObjectReader] = []  # other threads may still be reading from them
        self._mutex = threading.Lock()

    def fill(self, piece: Piece) -> None:
        segments = [segment for segment in piece.segments if segment.end > segment.start]
        missing = self._from_disk(piece, segments)
        if missing:
            self._fetch(piece, missing, is_whole=missing == segments)
        if missing != segments and not self.proof.passes(piece.number, piece.data):
            piece.on_disk = False  # what was here has rotted
            self._fetch(piece, segments, is_whole=True)
        self._feed.pass_on(piece.number, piece.data)

    def close_parts(self, parts: Iterable[int]) -> None:
        with self._mutex:
            for part in parts:
                if reader := self._readers.pop(part, None):
                    reader.close()

    def close(self) -> None:
        self.close_parts(list(self._readers))
        for reader in self._replaced:
            reader.close()

    def _from_disk(self, piece: Piece, segments: list[Segment]) -> list[Segment]:
        """Reads what an earlier try or an earlier version has. Returns the other segments."""
        if self.kept.load(piece.number, piece.data):
            segments = [segment for segment in segments if segment.part in self.kept.distrusted]
        piece.on_disk, missing = True, []
        for segment in segments:
            part, offset, start, end, _ = segment
            is_local = self.local.read_into(part, offset, piece.data[start:end])
            piece.on_disk &= is_local and part in self.local.cloned
            if not is_local:
                missing.append(segment)
        return missing

    def _fetch(self, piece: Piece, segments: Sequence[Segment], is_whole: bool) -> None:
        """A whole piece is fetched until it passes. It is the source's fault if it repeats."""
        began = time.monotonic()
        if not self._feed.read_into(piece.number, piece.data, self.proof.passes):
            readers, seen = self._read(piece, segments), list[str]()
            while is_whole and not self.proof.passes(piece.number, piece.data):
                if (found := piece_hash(piece.data)) in seen or len(seen) + 1 >= MOST_TRIES:
                    if not self._switch_copies(readers):
                        raise self._bad(piece, segments, len(seen) + 1)
                    seen.clear()
                else:
                    seen.append(found)
                readers = self._read(piece, segments)
        if [segment.end - segment.start for segment in segments] == [PIECE_BYTES]:
            self.context.window.note_piece(time.monotonic() - began)

    def _read(self, piece: Piece, segments: Sequence[Segment]) -> dict[int, ObjectReader]:
        """Reads from the source. Returns the readers that did, by part.

        A later part's head comes first: where there are no ranges, the next piece waits for it.
        """
        readers = {}
        for part, offset, start, end, _ in reversed(segments):
            with self._mutex:
                if part not in self._readers:
                    self._readers[part] = self.context.open(self.item.objects[part])
                readers[part] = self._readers[part]
            readers[part].read_into(offset, piece.data[start:end])
        return readers

    def _switch_copies(self, readers: dict[int, ObjectReader]) -> bool:
        """Turns these parts to their next mirror, unless another piece has done so meanwhile."""
        has_switched = False
        with self._mutex:
            for part, reader in readers.items():
                if self._readers.get(part) is not reader:
                    has_switched = True
                elif self.context.source.switch_copy(self.item.objects[part].name):
                    self._replaced.append(self._readers.pop(part))
                    has_switched = True
        return has_switched

    def _bad(self, piece: Piece, segments: Sequence[Segment], tries: int) -> BadPiece:
        places = " and ".join(
            f"{offset:,} to {offset + end - start - 1:,} of {self.item.objects[part].name}"
            for part, offset, start, end, _ in segments[:3]
        )
        impostor = impostor_note(bytes(piece.data[:PEEK_BYTES]))
        return BadPiece(
            f"The bytes {places}{', and more parts,' if segments[3:] else ''} do not have the "
            f"digest that the manifest's piece list gives.{impostor} They "
            f"were wrong in {tries} tries, so the source's copy is damaged, or has changed since "
            "the manifest was written. Upload it again, or name another copy with --from."
        )
