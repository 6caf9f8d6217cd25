"""Fetches single pieces of a staged file, each checked against the receipt."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from stagein.archive.headers import BLOCK, BadHeader, has_checksum, permissions
from stagein.audit.disk import piece_length
from stagein.errors import HashMismatch
from stagein.hashing import is_piece_of
from stagein.model import PIECE_BYTES, FileEntry, Item
from stagein.runtime.retry import retry
from stagein.runtime.threads import ThreadPool
from stagein.sources import Source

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

    def pieces(self, numbers: Iterable[int]) -> Generator[memoryview, None, None]:
        """Yields these pieces in order, verified."""
        return self.pool.imap(self.piece, numbers, _PIECES_AHEAD)

    def piece(self, number: int) -> memoryview:
        """Fetches a piece, and a wrong one once more, since the download may be at fault."""
        return retry(lambda: self._verified(number), [0], lambda e: isinstance(e, HashMismatch))

    def _verified(self, number: int) -> memoryview:
        entry = self.entry
        start = (entry.offset or 0) + number * PIECE_BYTES
        data = self._read(start, piece_length(entry.size, number))
        if is_piece_of(entry, number, data):
            self.on_bytes(len(data))
            return data
        raise HashMismatch(
            f"{entry.path}: the bytes from {number * PIECE_BYTES:,} on differ at {self.source.url} "
            "from those that were staged, so they were not written. The source is damaged too, or "
            "holds another version. Name a good copy with --from, or update with `stagein sync`."
        )

    def mode(self) -> int | None:
        """The file's mode. The receipt has none, but a member's header precedes its bytes."""
        if self.entry.offset is None:
            return 0o777 if self.item.executable else 0o666
        header = bytes(self._read(self.entry.offset - BLOCK, BLOCK))
        with suppress(BadHeader):
            if has_checksum(header):
                return permissions(header[_MODE_FIELD]) & 0o777
        return None

    def _read(self, start: int, length: int) -> memoryview:
        """A range of the item's objects, end to end."""
        data, position = memoryview(bytearray(length)), 0
        for part in self.item.objects:
            size = part.size or 0
            first, last = max(start, position), min(start + length, position + size)
            if first < last:
                with closing(self.source.open(part)) as reader:
                    reader.read_into(first - position, data[first - start : last - start])
            position += size
        return data
