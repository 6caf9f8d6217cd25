"""Reads a zip as it arrives, by a central directory that was fetched beforehand.

`zipfile` parses the directory. It does not read the members: it would need the zip on disk, and
it expands bzip2 and LZMA in memory without a bound.
"""

import hashlib
import io
import os
import stat
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from stagein.archive.codecs import decompress
from stagein.archive.cursor import Cursor
from stagein.archive.sparse import Read
from stagein.archive.tar import Member, MemberKind
from stagein.errors import DataError
from stagein.model import Chunks
from stagein.paths import printable

MAX_DIRECTORY_BYTES = 512 << 20  # parsed, it takes about six times that in memory
END_BYTES = 22 + 0xFFFF  # the end record, with the longest comment
END_SIGNATURE = b"PK\x05\x06"
_FIRST_READ_BYTES = 16 << 10
_MAX_LINK_BYTES = 1 << 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and the extra field
_LOCAL_SIGNATURE = b"PK\x03\x04"
_SPLIT_MARK_BYTES = 4  # `zip -s` starts with one, even if one volume was enough
_ENCRYPTED, _LZMA_HAS_END, _UTF8 = 1 << 0, 1 << 1, 1 << 11
_UNIX_SYSTEMS = (3, 19)  # Unix, macOS
_TIMES, _UNICODE_PATH = 0x5455, 0x7075
_CODECS = {8: "deflate", 12: "bz2", 14: "lzma", 93: "zstd", 95: "xz"}
_UNKNOWN_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 98: "PPMd"}


class Unsupported(DataError):
    """The zip may be sound, but stagein cannot unpack it."""


class Directory(NamedTuple):
    members: list[zipfile.ZipInfo]  # in the order of their bytes
    start: int
    sha256: str  # of the zip from `start` on


def read_directory(read: Read, size: int, name: str) -> Directory:
    """Takes one range of the zip, or two if it has many members."""
    tail = _Tail(read, size, name)
    try:
        archive = zipfile.ZipFile(tail)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        if END_SIGNATURE not in tail.content[-END_BYTES:]:
            raise _error(name, "has no end: it is cut short, or its last piece is lost") from None
        raise _error(name, f"has a central directory that cannot be read ({error})") from None
    members = sorted(archive.infolist(), key=lambda info: info.header_offset)
    for info in members:
        if cause := _unsupported(info):
            raise Unsupported(
                f"{name}: its member {_shown(info)} {cause}. Stage the zip as a file, or "
                "unpack it elsewhere and stage the result."
            )
    if not 0 <= (members[0].header_offset if members else archive.start_dir) <= _SPLIT_MARK_BYTES:
        raise _error(name, "does not start where its directory says: it has lost or gained bytes")
    tail.seek(archive.start_dir)
    return Directory(members, archive.start_dir, hashlib.sha256(tail.read()).hexdigest())


class ZipStream:
    """As `TarStream`. A compressed member's `data_offset` is 0, since its bytes lie nowhere."""

    saw_end = True

    def __init__(self, chunks: Chunks, name: str, directory: Directory) -> None:
        self.name = name
        self._cursor, self._directory = Cursor(chunks), directory

    def __iter__(self) -> Iterator[Member]:
        end = 0
        for info in self._directory.members:
            self._info, start = info, info.header_offset
            if start < end:
                raise self._damaged("overlaps another")
            self._offset = self._data_offset(info)
            if (end := self._offset + info.compress_size) > self._directory.start:
                raise self._damaged("reaches into the central directory")
            yield self._member(info, end)

    def data(self) -> Chunks:
        """The current member's bytes, once. Never more than its stated size."""
        info, size, crc = self._info, 0, 0
        chunks = self._cursor.span(self._offset, info.compress_size)
        if info.compress_type == zipfile.ZIP_LZMA:
            chunks = chain([self._lzma_header()], self._after_lzma_header())
        if info.compress_type != zipfile.ZIP_STORED and info.compress_size:
            chunks = decompress(chunks, _CODECS[info.compress_type], f"{self.name}: {_shown(info)}")
        for chunk in chunks:
            if (size := size + len(chunk)) > info.file_size:
                raise self._damaged(f"holds more than its stated {info.file_size:,} bytes")
            crc = zlib.crc32(chunk, crc)
            yield chunk
        if (size, crc) != (info.file_size, info.CRC):
            raise self._damaged("is damaged: its CRC or its size is wrong")

    def content(self) -> bytes:
        """`data` in one piece, for a small member."""
        return b"".join(map(bytes, self.data()))

    def ends_in_its_directory(self) -> bool:
        """Reads to the end. If true, the stream's own hash also proves the directory."""
        digest = hashlib.sha256()
        for chunk in self._cursor.span(self._directory.start, 2 * MAX_DIRECTORY_BYTES):
            digest.update(chunk)
        return digest.hexdigest() == self._directory.sha256

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        header = self._cursor.read(info.header_offset, _LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_LOCAL_SIGNATURE):
            raise self._damaged("has a damaged header")
        _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        offset: int = info.header_offset + len(header)
        if self._cursor.read(offset, name_bytes) != _stored_name(info):
            raise self._damaged("has another name in its own header")
        return int(offset + name_bytes + extra_bytes)

    def _member(self, info: zipfile.ZipInfo, end: int) -> Member:
        extras = _extra_fields(info.extra)
        name, target = _name(info, extras), None
        mode = info.external_attr >> 16 if info.create_system in _UNIX_SYSTEMS else 0
        kind: MemberKind = "file"  # whatever else its mode says, as for `unzip`
        if name.endswith("/") or stat.S_ISDIR(mode):
            kind, name = "folder", name.rstrip("/") or name
        elif stat.S_ISLNK(mode):
            if info.file_size > _MAX_LINK_BYTES:
                raise self._damaged("is a link with an overlong target")
            kind, target = "link", self.content().decode(errors="surrogateescape")
        mode = stat.S_IMODE(mode) or (0o777 if kind == "folder" else 0o666)
        offset = self._offset if info.compress_type == zipfile.ZIP_STORED else 0
        mtime_ns, start = _mtime(info, extras) * 10**9, info.header_offset
        return Member(name, kind, info.file_size, mode, mtime_ns, target, start, offset, end, None)

    def _lzma_header(self) -> bytes:
        """That of an .lzma file. A zip has a version and a length, and then the same properties."""
        size = 2**64 - 1 if self._info.flag_bits & _LZMA_HAS_END else self._info.file_size
        return self._cursor.read(self._offset + 4, 5) + size.to_bytes(8, "little")

    def _after_lzma_header(self) -> Chunks:
        if self._info.compress_size < 9:
            raise self._damaged("has a damaged header")
        return self._cursor.span(self._offset + 9, self._info.compress_size - 9)

    def _damaged(self, cause: str) -> DataError:
        return DataError(
            f"{self.name}: its member {_shown(self._info)} {cause}. Replace the zip at the source."
        )


class _Tail(io.RawIOBase):
    """A zip as a file, of which all from the lowest offset that was read is in memory."""

    def __init__(self, read: Read, size: int, name: str) -> None:
        self._read, self._size, self._name = read, size, name
        self._start = self._position = max(0, size - _FIRST_READ_BYTES)
        self.content = read(self._start, size - self._start)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        if self._position < self._start:
            if self._size - self._position > MAX_DIRECTORY_BYTES:
                raise Unsupported(
                    f"{self._name}: the zip's central directory is over the limit of "
                    f"{MAX_DIRECTORY_BYTES >> 20} MiB. Make several zips of it, or a tarball."
                )
            self.content = self._read(self._position, self._start - self._position) + self.content
            self._start = self._position
        first = self._position - self._start
        found = self.content[first : first + size if size >= 0 else None]
        self._position += len(found)
        return found


def _error(name: str, cause: str) -> DataError:
    return DataError(f"{name}: the zip {cause}. Replace it at the source.")


def _unsupported(info: zipfile.ZipInfo) -> str | None:
    method = info.compress_type
    if info.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if method != zipfile.ZIP_STORED and method not in _CODECS:
        known_as = f" ({_UNKNOWN_METHODS[method]})" if method in _UNKNOWN_METHODS else ""
        return f"is compressed by method {method}{known_as}, which stagein cannot read"
    return None


def _extra_fields(extra: bytes) -> dict[int, bytes]:
    fields, at = {}, 0
    while at + 4 <= len(extra):
        key, size = struct.unpack_from("<HH", extra, at)
        fields[key] = extra[at + 4 : (at := at + 4 + size)]
    return fields


def _stored_name(info: zipfile.ZipInfo) -> bytes:
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437")


def _name(info: zipfile.ZipInfo, extras: dict[int, bytes]) -> str:
    """Unix stores a name's bytes as they are. Others mark UTF-8, or else mean code page 437."""
    name, stored, is_unix = info.orig_filename, _stored_name(info), False
    if info.create_system in _UNIX_SYSTEMS:
        name, is_unix = stored.decode(errors="surrogateescape"), True
    unicode = extras.get(_UNICODE_PATH)
    if unicode and unicode[:5] == struct.pack("<BI", 1, zlib.crc32(stored)) and unicode[5:]:
        name = unicode[5:].decode(errors="surrogateescape")
    return name if is_unix else name.replace("\\", "/")


def _shown(info: zipfile.ZipInfo) -> str:
    return repr(printable(_name(info, _extra_fields(info.extra))[:300]))


def _mtime(info: zipfile.ZipInfo, extras: dict[int, bytes]) -> int:
    """The Unix time if it has one. The DOS time has no zone, and is taken as this machine's."""
    times = extras.get(_TIMES, b"")
    if len(times) >= 5 and times[0] & 1:
        return int.from_bytes(times[1:5], "little", signed=info.date_time[0] < 2038)
    return int(time.mktime((*info.date_time, 0, 0, -1)))
