"""Fetches single pieces of a staged file, each checked against the receipt."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass

from stagein.archive.headers import BLOCK, BadHeader, has_checksum, permissions
from stagein.auditing.disk import piece_length
from stagein.errors import HashMismatch
from stagein.hashing import is_piece_of
from stagein.model import PIECE_BYTES, FileEntry, Item
from stagein.peers.parents import NoPeer, Parents
from stagein.peers.peer import Peer
from stagein.peers.protocol import Rotted, Span
from stagein.peers.staged import StagedItem
from stagein.runtime.retry import retry
from stagein.runtime.threads import ThreadPool
from stagein.sources import Source
from stagein.transfer.unzip import read_range

_PIECES_AHEAD = 4  # for each file
_MODE_FIELD = slice(100, 108)


@dataclass
class PieceFetcher:
    """Fetches a file's pieces from all of an item's stream, or from a member's range in it."""

    item: Item
    entry: FileEntry
    source: Source
    pool: ThreadPool
    on_bytes: Callable[[int], None]
    parents: Parents | None = None  # asked before the source
    is_at_origin: bool = True

    def pieces(self, numbers: Iterable[int]) -> Generator[memoryview, None, None]:
        """Yields these pieces in order, verified."""
        return self.pool.imap(self.piece, numbers, _PIECES_AHEAD)

    def piece(self, number: int) -> memoryview:
        """Fetches a piece, and a wrong one once more, since the download may be at fault."""
        return retry(lambda: self._verified(number), [0], lambda e: isinstance(e, HashMismatch))

    def _verified(self, number: int) -> memoryview:
        entry = self.entry
        start, length = number * PIECE_BYTES, piece_length(entry.size, number)
        span = Span(self.item.identity, entry.path, start, length)
        data = self._from_peers(span, number) or self._read((entry.offset or 0) + start, length)
        if is_piece_of(entry, number, data):
            self.on_bytes(len(data))
            return data
        raise HashMismatch(
            f"{entry.path}: the bytes from {number * PIECE_BYTES:,} on differ at {self.source.url} "
            "from those that were staged, so they were not written. The source is damaged too, or "
            "holds another version. Name a good copy with --from, or update with `stagein sync`."
        )

    def _from_peers(self, span: Span, number: int) -> memoryview | None:
        def read(peer: Peer) -> memoryview:
            [data] = peer.spans([span])
            if data is None or not is_piece_of(self.entry, number, data):
                raise Rotted
            return data

        try:
            return self.parents.ask(span.path, read)[1] if self.parents else None
        except NoPeer as nobody:
            if isinstance(self.item, StagedItem):
                raise nobody.error from None
            return None

    def mode(self) -> int | None:
        """The file's mode. The receipt has none, but a member's header precedes its bytes."""
        if self.entry.offset is None:
            return 0o777 if self.item.executable else 0o666
        if not self.is_at_origin:
            return None
        header = bytes(self._read(self.entry.offset - BLOCK, BLOCK))
        with suppress(BadHeader):
            if has_checksum(header):
                return permissions(header[_MODE_FIELD]) & 0o777
        return None

    def _read(self, start: int, length: int) -> memoryview:
        """A range of the item's objects, end to end."""
        return memoryview(read_range(self.source.open, self.item.objects, start, length))
