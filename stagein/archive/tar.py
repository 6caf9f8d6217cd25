"""The one tar reader: ustar, GNU and pax, from a stream or a mapped file.

Unlike `tarfile`, it reports every cut and every damaged header.
"""

import re
import struct
import sys
from collections.abc import Callable, Iterator
from mmap import mmap
from typing import Literal, NamedTuple, Self
from zlib import adler32

from stagein.archive.cursor import Cursor
from stagein.archive.headers import (
    BLOCK,
    MAX_HEADER_BYTES,
    BadHeader,
    CutShort,
    Records,
    byte_count,
    decimal,
    expected_adler,
    has_checksum,
    header_time_ns,
    padded,
    permissions,
    read_records,
    time_ns,
)
from stagein.archive.sparse import Extents, Read, read_gnu_map, read_pax_map
from stagein.errors import DataError
from stagein.model import Chunks
from stagein.paths import printable

MAX_MEMBERS = 50_000_000
MAX_PADDING_BYTES = 256 << 20
END_MARKER = bytes(2 * BLOCK)

# "link" is a symbolic link. "other" is a type that holds no whole file, such as a continued volume.
MemberKind = Literal["file", "folder", "link", "hardlink", "device", "fifo", "other"]

_ZERO_BLOCK = bytes(BLOCK)
_FIELDS = struct.Struct("100s8s16x12s12s8sc")  # name, mode, size, mtime, checksum, type
_KINDS: dict[bytes, MemberKind] = {
    **dict.fromkeys((b"0", b"\0", b"7", b"S"), "file"),
    **dict.fromkeys((b"5", b"D"), "folder"),
    **dict.fromkeys((b"3", b"4"), "device"),
    b"1": "hardlink",
    b"2": "link",
    b"6": "fifo",
}
_WITHOUT_DATA = frozenset((b"1", b"2", b"3", b"4", b"5", b"6"))
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_LONE_MTIME = re.compile(rb"(\d\d) mtime=(\d{1,20})\.(\d{1,9})\n").fullmatch
_KNOWN_PAX_HEADERS = 32
_PAX = (b"x", b"X")
_NOT_MEMBERS = frozenset((*_PAX, b"g", b"V", *_LONG_NAMES))
_SPARSE_MARKS = frozenset((b"GNU.sparse.size", b"GNU.sparse.realsize", b"GNU.sparse.map"))


class Member(NamedTuple):
    name: str  # as stored, less a folder's last slash; bytes that are not UTF-8 are surrogates
    kind: MemberKind
    size: int  # of the file, holes included
    mode: int
    mtime_ns: int
    link_target: str | None
    header_offset: int  # where its first long-name or pax header starts
    data_offset: int
    end_offset: int  # after its padding
    sparse: Extents | None

    @property
    def stored_size(self) -> int:
        return self.size if self.sparse is None else sum(size for _, size in self.sparse)


class TarReader:
    """An iterator of members, which reads on through archives that lie end to end.

    With `stop_at_end` it stops at the first end marker, as `tarfile` and `webdataset` do.
    Afterwards, `saw_end` tells whether an end marker followed the last member.
    """

    has_shared_records = False  # a global pax header bears on the members that follow
    _current: Member
    _begins_at = 0, 0  # an offset, and the members before it
    _reaches: Callable[[int], bool] | None = None  # tells a stream's length, as it is read

    def __init__(self, read: Read, name: str, stop_at_end: bool, size: int = sys.maxsize) -> None:
        self.name = name
        self.saw_end = False
        self._read, self._stop_at_end = read, stop_at_end
        self._last_good: Member | None = None
        self._members = self._checked_members(size)

    def __iter__(self) -> Iterator[Member]:
        return self._members

    def __next__(self) -> Member:
        return next(self._members)

    def _checked_members(self, size: int) -> Iterator[Member]:
        """Those of `_parse`, with the test that each one's data is all there."""
        reaches = self._reaches
        try:
            for member in self._parse():
                if member.end_offset > size:
                    raise CutShort
                self._current = member
                yield member
                if reaches and not reaches(member.end_offset):
                    raise CutShort
                self._last_good = member
        except BadHeader as error:
            raise self._error(error) from None

    def _error(self, cause: BadHeader) -> DataError:
        offset = self._begins_at[0]
        where = f"at byte {offset:,}" if offset else "before its first whole member"
        if last := self._last_good:
            where = f"after its last good member, {printable(last.name[:300])}"
        return DataError(f"{self.name}: the tarball {cause} {where}. Replace it at the source.")

    def _parse(self) -> Iterator[Member]:  # noqa: C901
        """Parses the headers: in one long loop, since it runs for each and calls are slow."""
        read, unpack, new = self._read, _FIELDS.unpack_from, tuple.__new__
        shared: Records = {}  # from global pax headers
        records: Records = {}
        # Python's tarfile, and so webdataset, puts one of a few pax headers before every member.
        pax_sizes: dict[bytes, int] = {}
        mtime_ns: int | None = None
        offset, count = self._begins_at
        start = previous_end = offset
        while True:
            block = read(offset, BLOCK)
            if offset == previous_end and pax_sizes and (size := pax_sizes.get(block)):
                body = read(offset + BLOCK, size)
                if len(body) < size:
                    raise CutShort
                if (lone := _LONE_MTIME(body)) and int(lone[1]) == size:
                    mtime_ns = int(lone[2] + lone[3].ljust(9, b"0"))
                else:
                    read_records(body, records)
                offset += 2 * BLOCK
                block = read(offset, BLOCK)
            if len(block) < BLOCK or block == _ZERO_BLOCK:
                if offset != start:
                    raise CutShort
                if (following := self._after_end(offset, block)) is None:
                    return
                offset, block = following
                start = previous_end = offset
                shared = {}
            name, mode, size_field, mtime, checksum, flag = unpack(block)
            if adler32(block) & 0xFFFF != expected_adler(checksum) and not has_checksum(block):
                raise BadHeader("has a damaged header" if offset else "is no tar, or is damaged,")
            size = byte_count(size_field)
            offset += BLOCK

            if flag in _NOT_MEMBERS:
                if offset - BLOCK + size - previous_end > MAX_HEADER_BYTES:
                    raise BadHeader(f"has a header over the limit of {MAX_HEADER_BYTES >> 20} MiB")
                body = read(offset, size)
                end = offset + ((size + BLOCK - 1) & -BLOCK)
                if len(body) < size:
                    raise CutShort
                if flag in _PAX:
                    read_records(body, records)
                    if size <= BLOCK and len(pax_sizes) < _KNOWN_PAX_HEADERS:
                        pax_sizes[block] = size
                elif flag in _LONG_NAMES:
                    records.setdefault(_LONG_NAMES[flag], body.partition(b"\0")[0])
                else:
                    if flag == b"g":
                        read_records(body, shared)
                        self.has_shared_records |= bool(shared)
                    if start == offset - BLOCK:
                        start = end
                offset = end
                continue

            if shared:
                records = shared | records
            if mtime_ns is None:
                exact = records.pop(b"mtime", None)
                mtime_ns = time_ns(exact) if exact else header_time_ns(mtime)
            name = name.partition(b"\0")[0]
            if block[345] and block[257:263] == b"ustar\0":
                name = block[345:500].partition(b"\0")[0] + b"/" + name
            if flag == b"0" and not records and name[-1:] != b"/":
                end = offset + ((size + BLOCK - 1) & -BLOCK)
                text = name.decode("utf-8", "surrogateescape")
                mode = permissions(mode)
                yield new(
                    Member, (text, "file", size, mode, mtime_ns, None, start, offset, end, None)
                )
            else:
                plain = Member(
                    "", "file", size, permissions(mode), mtime_ns, None, start, offset, 0, None
                )
                member = self._complete(plain, name, block, records)
                end, records = member.end_offset, {}
                yield member
            offset = start = previous_end = end
            mtime_ns = None
            if (count := count + 1) > MAX_MEMBERS:
                raise BadHeader(f"is over the limit of {MAX_MEMBERS:,} members")

    def _complete(self, plain: Member, name: bytes, block: bytes, records: Records) -> Member:
        """Any member but a plain file with a short name."""
        flag, offset, size = block[156:157], plain.data_offset, plain.size
        kind = _KINDS.get(flag, "other")
        name = records.get(b"GNU.sparse.name") or records.get(b"path") or name
        if flag in _WITHOUT_DATA:
            size = 0
        elif stated := records.get(b"size"):
            size = decimal(stated)
        end, sparse, target = offset + padded(size), None, None
        if flag == b"S":
            sparse, whole_size, offset = read_gnu_map(block, self._read, offset, size)
            end, size = offset + padded(size), whole_size
        elif kind == "file" and not _SPARSE_MARKS.isdisjoint(records):
            sparse, size, offset = read_pax_map(records, self._read, offset, size)
        elif kind == "folder" or (kind == "file" and name.endswith(b"/")):
            kind, name, size = "folder", name.rstrip(b"/") or name, 0
        elif kind in ("link", "hardlink"):
            target = _text(records.get(b"linkpath") or block[157:257].partition(b"\0")[0])
        mode, mtime_ns, start = plain.mode, plain.mtime_ns, plain.header_offset
        return Member(_text(name), kind, size, mode, mtime_ns, target, start, offset, end, sparse)

    def _after_end(self, offset: int, block: bytes) -> tuple[int, bytes] | None:
        """Another archive's offset and first block, given what lies in place of a header."""
        if block != _ZERO_BLOCK:
            if block or not offset:
                raise CutShort
            return None
        self.saw_end = True
        if self._stop_at_end:
            return None
        last = offset + len(END_MARKER) + MAX_PADDING_BYTES
        for following in range(offset + BLOCK, last + 1, BLOCK):
            block = self._read(following, BLOCK)
            if block == _ZERO_BLOCK:
                continue
            if not any(block):
                return None
            if following < offset + len(END_MARKER):
                raise BadHeader("has zeros in place of a header")
            if len(block) < BLOCK:
                raise CutShort
            self.saw_end = False
            return following, block
        raise BadHeader(f"has over {MAX_PADDING_BYTES >> 20} MiB of padding")


class TarStream(TarReader):
    """Reads a tar as it arrives. A cut in a member's data shows in `data` or at the next member."""

    def __init__(
        self, chunks: Chunks, name: str, stop_at_end: bool = False, start: int = 0
    ) -> None:
        self._cursor = Cursor(chunks, start)
        self._reaches = self._cursor.reaches
        super().__init__(self._cursor.read, name, stop_at_end)

    @classmethod
    def resumed(cls, chunks: Chunks, name: str, start: int, offset: int, members: int) -> Self:
        """Of chunks that begin at `start`, for a tar whose first `members` end at `offset`."""
        stream = cls(chunks, name, start=start)
        stream._begins_at = offset, members
        return stream

    def data(self) -> Chunks:
        """The current member's bytes, once; for a sparse one, its extents end to end."""
        offset, size = self._current.data_offset, self._current.stored_size
        yield from self._cursor.span(offset, size)
        if not self._cursor.reaches(offset + size):
            raise self._error(CutShort())

    def content(self) -> bytes:
        """`data` in one piece, for a small member."""
        member = self._current
        size = member.size if member.sparse is None else member.stored_size
        content = self._cursor.read(member.data_offset, size)
        if len(content) < size:
            raise self._error(CutShort())
        return content


def scan(buffer: mmap | bytes, name: str, stop_at_end: bool = False) -> TarReader:
    """The members of a tar that is all here, touching only their headers."""
    return TarReader(lambda at, size: buffer[at : at + size], name, stop_at_end, len(buffer))


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
