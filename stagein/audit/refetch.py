"""Fetches single pieces of a staged file, each checked against the receipt."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

from stagein import machine
from stagein.archive.headers import BLOCK, BadHeader, has_checksum, permissions
from stagein.audit.ahead import map_ahead
from stagein.audit.disk import piece_length
from stagein.audit.inspector import is_piece_of
from stagein.errors import HashMismatch
from stagein.model import PIECE_BYTES, FileEntry, Item
from stagein.sources import Source

_CONNECTIONS = max(8, machine.cores())
_PIECES_AHEAD = 4  # for each file
_TRIES = 2
_MODE_FIELD = slice(100, 108)


class Refetcher:
    def __init__(self, source: Source, on_bytes: Callable[[int], None]) -> None:
        self._source, self._on_bytes = source, on_bytes
        self._pool = ThreadPoolExecutor(_CONNECTIONS, thread_name_prefix="refetch")

    def original(self, item: Item, entry: FileEntry) -> "Original":
        return Original(item, entry, self._source, self._pool, self._on_bytes)

    def close(self) -> None:
        self._pool.shutdown()


@dataclass
class Original:
    """A file's bytes at the source: all of an item's stream, or a member's range in it."""

    item: Item
    entry: FileEntry
    source: Source
    pool: Executor
    on_bytes: Callable[[int], None]

    def pieces(self, numbers: Iterable[int]) -> Generator[memoryview, None, None]:
        """In order, and verified."""
        return map_ahead(self.pool, self.piece, numbers, _PIECES_AHEAD)

    def piece(self, number: int) -> memoryview:
        entry = self.entry
        start = (entry.offset or 0) + number * PIECE_BYTES
        for _ in range(_TRIES):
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
        """The receipt keeps no modes, but a member's header lies just before its bytes."""
        if self.entry.offset is None:
            return 0o666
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
