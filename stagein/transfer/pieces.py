"""An item's objects, end to end, cut into pieces. A piece may span two objects."""

import mmap
from bisect import bisect_left, bisect_right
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


def piece_count(size: int) -> int:
    return -(-size // PIECE_BYTES)


def layout(objects: Sequence[SourceObject], parts: range) -> Iterator[tuple[int, list[Segment]]]:
    """Each piece's number, and the segments that these parts have in it, in turn.

    An empty object has one empty segment.
    """
    number, filled = divmod(sum(part.size or 0 for part in objects[: parts.start]), PIECE_BYTES)
    segments: list[Segment] = []
    for part in parts:
        size, offset = objects[part].size or 0, 0
        while True:
            if filled == PIECE_BYTES and offset < size:
                yield number, segments
                number, segments, filled = number + 1, [], 0
            length = min(size - offset, PIECE_BYTES - filled)
            segments.append(Segment(part, offset, filled, filled + length, offset + length == size))
            offset, filled = offset + length, filled + length
            if offset == size:
                break
    yield number, segments


def segments_of(number: int, starts: Sequence[int]) -> list[Segment]:
    """Those of one piece. `starts` has where each part begins, and then where the last ends."""
    first, last = number * PIECE_BYTES, min((number + 1) * PIECE_BYTES, starts[-1])
    segments = []
    for part in range(bisect_right(starts, first) - 1, bisect_left(starts, last)):
        start, end = max(first, starts[part]), min(last, starts[part + 1])
        ends_part = end == starts[part + 1]
        segments.append(Segment(part, start - starts[part], start - first, end - first, ends_part))
    return segments
