"""The maps of sparse tar members, in GNU's old format and its three pax formats."""

from collections.abc import Callable

from stagein.archive.headers import BLOCK, BadHeader, CutShort, Records, decimal, number

MAX_SPARSE_EXTENTS = 500_000
_MAX_LINE_BYTES = 20

# The (offset, size) of each stretch of the file that is stored. The rest is holes.
Extents = tuple[tuple[int, int], ...]
Read = Callable[[int, int], bytes]


def read_gnu_map(header: bytes, read: Read, offset: int, stored: int) -> tuple[Extents, int, int]:
    """The extents, the file's size and where its data starts. `offset` is the header's end."""
    numbers: list[int] = []
    slots, continues = header[386:482], header[482]
    while True:
        for start in range(0, len(slots), 24):
            if slots[start + 12]:
                numbers += number(slots[start : start + 12]), number(slots[start + 12 : start + 24])
        if not continues:
            size = number(header[483:495])
            return _extents(numbers, size, stored), size, offset
        _limit(len(numbers) // 2 - 1)
        block = _block(read, offset)
        slots, continues, offset = block[:504], block[504], offset + BLOCK
        if continues and not slots[12]:
            raise _malformed()


def read_pax_map(
    records: Records, read: Read, offset: int, stored: int
) -> tuple[Extents, int, int]:
    """Like `read_gnu_map`. Format 1.0 keeps the map at the start of the member's data."""
    size = decimal(records.get(b"GNU.sparse.realsize") or records.get(b"GNU.sparse.size", b""))
    if records.get(b"GNU.sparse.major", b"0") == b"0":
        listed = records.get(b"GNU.sparse.map", b"")
        _limit(listed.count(b",") // 2)
        numbers = [decimal(text) for text in listed.split(b",")] if listed else []
        return _extents(numbers, size, stored), size, offset
    if (records[b"GNU.sparse.major"], records.get(b"GNU.sparse.minor")) != (b"1", b"0"):
        raise BadHeader("has a sparse member of an unknown format")
    numbers, rest, wanted = [], b"", 1
    while len(numbers) < wanted:
        if stored < BLOCK or len(rest) > _MAX_LINE_BYTES:
            raise _malformed()
        *lines, rest = (rest + _block(read, offset)).split(b"\n")
        offset, stored = offset + BLOCK, stored - BLOCK
        if lines and not numbers:
            _limit(decimal(lines[0]) - 1)
            wanted += 2 * decimal(lines[0])
        numbers += map(decimal, lines[: wanted - len(numbers)])
    return _extents(numbers[1:], size, stored), size, offset


def _extents(numbers: list[int], size: int, stored: int) -> Extents:
    if len(numbers) % 2 or sum(numbers[1::2]) != stored or min([size, *numbers]) < 0:
        raise _malformed()
    extents = tuple(pair for pair in zip(numbers[::2], numbers[1::2], strict=True) if pair[1])
    _limit(len(extents))
    end = 0
    for offset, length in extents:
        if offset < end or offset + length > size:
            raise _malformed()
        end = offset + length
    return extents


def _block(read: Read, offset: int) -> bytes:
    block = read(offset, BLOCK)
    if len(block) < BLOCK:
        raise CutShort
    return block


def _limit(extents: int) -> None:
    """Callers leave out the empty extent with which GNU tar may end a map."""
    if extents > MAX_SPARSE_EXTENTS:
        raise BadHeader(f"has a sparse map over the limit of {MAX_SPARSE_EXTENTS:,} extents")


def _malformed() -> BadHeader:
    return BadHeader("has a malformed sparse map")
