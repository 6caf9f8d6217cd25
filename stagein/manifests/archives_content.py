"""What a few small reads tell of a file: whether an archive starts or ends with it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Literal

from stagein.archive.codecs import decompress, is_zip, peek, sniff
from stagein.archive.headers import BLOCK, has_checksum
from stagein.archive.tar import END_MARKER
from stagein.archive.zip import END_BYTES, END_SIGNATURE
from stagein.errors import DataError
from stagein.model import Chunks, SourceObject
from stagein.sources import Source
from stagein.transfer.unzip import ranges_of

Start = Literal["tar", "compressed tar", "zip"]
_HEAD_BYTES = 4096
_CODEC_BLOCK_BYTES = (160 << 10, 1 << 20)  # zstd and bzip2 give nothing before a block's end
_RECORD_BYTES = 20 * BLOCK  # what tar pads its output to


class Content:
    """Of objects that lie end to end, and whose sizes are known. Each answer is read once."""

    def __init__(self, source: Source, objects: Sequence[SourceObject]) -> None:
        self.size = sum(part.size or 0 for part in objects)
        self._read = cache(ranges_of(source, objects))

    @property
    def head(self) -> bytes:
        return self._read(0, _HEAD_BYTES)

    @cached_property
    def start(self) -> Start | None:
        """The kind of archive that it starts with."""
        if is_zip(self.head[:BLOCK]):
            return "zip"
        codec, chunks = sniff(self._chunks())
        if not codec:
            return "tar" if has_checksum(self.head[:BLOCK]) else None
        with suppress(DataError):  # a piece may end before its first block does
            block, _ = peek(decompress(chunks, codec, ""))
            if not has_checksum(block) and block != bytes(BLOCK):
                return None
        return "compressed tar"

    @property
    def is_empty_tar(self) -> bool:
        return self.head.startswith(END_MARKER) and self.size <= _RECORD_BYTES

    @property
    def ends_tar(self) -> bool:
        return self._tail(len(END_MARKER)) == END_MARKER

    @property
    def ends_zip(self) -> bool:
        return END_SIGNATURE in self._tail(END_BYTES)

    @property
    def lacks_end(self) -> bool:
        """Never for a compressed tar, whose end shows only to one who reads it all."""
        if self.start == "zip":
            return not self.ends_zip
        return self.start == "tar" and not self.ends_tar

    @property
    def is_whole_tar(self) -> bool:
        return self.start == "tar" and not self.size % _RECORD_BYTES and self.ends_tar

    @property
    def ends_in_tar_header(self) -> bool:
        return not self.size % BLOCK and has_checksum(self._tail(BLOCK))

    def lacks_whole_records(self, piece_bytes: int | None) -> bool:
        """Whether this padded tar has lost its start: its size is right only with another piece."""
        if piece_bytes and (self.size + piece_bytes) % _RECORD_BYTES:
            return False
        return bool(self.size % _RECORD_BYTES) and self._is_padded

    def shows_tar_start(self, piece_bytes: int | None) -> bool:
        """Whether no piece of this size can have come before it, though it starts at a header.

        `tar -c .` writes the entry for `.` first. And tar pads its output to whole records, which
        the rest would not fill without a piece that is none itself.
        """
        if self.head.startswith((b".\0", b"./\0")):
            return True
        is_telling = bool(piece_bytes and piece_bytes % _RECORD_BYTES)
        return is_telling and not self.size % _RECORD_BYTES and self._is_padded

    @property
    def _is_padded(self) -> bool:
        return not any(self._tail(len(END_MARKER) + BLOCK))

    def _tail(self, length: int) -> bytes:
        return self._read(max(0, self.size - length), length)

    def _chunks(self) -> Chunks:
        yield self.head
        offset = _HEAD_BYTES
        for length in _CODEC_BLOCK_BYTES:
            yield self._read(offset, length)
            offset += length


def starts_anew(previous: Content, file: Content, pieces: int) -> bool:
    """Whether `file` starts another archive, rather than goes on from `previous`.

    A cut can fall just before a member's header, or before an archive that is itself a member.
    So a start counts only if something may end before it.
    """
    if file.start is None:
        return False
    # No piece is shorter than the next, but for the remainder that `split -n` leaves to the last.
    if previous.size + pieces < file.size or previous.start == "compressed tar":
        return True
    if file.start == "compressed tar":
        return not previous.ends_in_tar_header
    return previous.ends_zip if file.start == "zip" else previous.ends_tar


def sized(source: Source, objects: Sequence[SourceObject]) -> list[SourceObject] | None:
    """The objects with their sizes, or None if one is not at the source as it is described."""
    if all(part.size is not None and part.tag for part in objects):  # as a listing gave them
        return list(objects)
    found = source.stat([part.name for part in objects])
    if any(p.name not in found or p.size not in (None, found[p.name].size) for p in objects):
        return None
    return [replace(part, size=found[part.name].size) for part in objects]
