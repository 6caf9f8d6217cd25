"""An item's objects, end to end, cut into pieces. A piece may span two objects."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from stagein.model import PIECE_BYTES, SourceObject


class Segment(NamedTuple):
    part: int  # which of the item's objects
    offset: int  # in that object
    start: int  # in the piece
    end: int
    ends_part: bool


@dataclass
class Piece:
    number: int
    segments: list[Segment]
    data: memoryview
    on_disk: bool = False  # all of it was read back from the file that is being written


def piece_buffer() -> memoryview:
    """A buffer that is page-aligned for O_DIRECT, in huge pages for few and large requests."""
    buffer = mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)


def layout(objects: Sequence[SourceObject]) -> Iterator[list[Segment]]:
    """The segments of each piece in turn. An empty object has one empty segment."""
    segments: list[Segment] = []
    filled = 0
    for part, stored in enumerate(objects):
        size, offset = stored.size or 0, 0
        while True:
            if filled == PIECE_BYTES and offset < size:
                yield segments
                segments, filled = [], 0
            length = min(size - offset, PIECE_BYTES - filled)
            segments.append(Segment(part, offset, filled, filled + length, offset + length == size))
            offset, filled = offset + length, filled + length
            if offset == size:
                break
    yield segments
