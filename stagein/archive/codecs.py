"""Decompression as a stream: memory stays flat however far the data expands."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Protocol

from stagein.archive.cursor import Cursor
from stagein.archive.headers import BLOCK, has_checksum
from stagein.errors import DataError
from stagein.model import Chunks

OUTPUT_BYTES = 1 << 20
MAX_SNAPPY_BYTES = 1 << 30  # a raw block can only be decoded whole
MAX_WINDOW_BYTES = 1 << 31  # what `zstd --long=31` needs
_INPUT_BYTES = 128 << 10  # decoders copy the input that they have not used yet
_XZ_OVERHEAD_BYTES = 1 << 20  # its limit is on all of a decoder's memory
_WINDOW_TOO_LARGE = re.compile("requires too much memory|Memory usage limit")  # zstd, xz
_SNAPPY_BEST_RATIO = 22  # three bytes copy at most 64
_MAGIC = {
    "gz": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bz2": re.compile(rb"BZh[1-9]"),
}
_CUT_SHORT = "is cut short"
_ZIP_MAGIC = re.compile(rb"(PK\x07\x08|PK00)?PK\x03\x04|PK\x05\x06")


class StreamCutShort(DataError):
    pass


class _Undecodable(Exception):
    """Its text completes "the stream ..."."""

    def __init__(self, cause: str = _CUT_SHORT) -> None:
        super().__init__(cause)


def peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    """The stream's first block, and the same stream from its start."""
    head = b""
    for chunk in chunks:
        if len(head) + len(chunk) >= BLOCK:
            return head + chunk[: BLOCK - len(head)], chain((head, chunk), chunks)
        head += chunk
    return head, iter((head,))


def sniff(chunks: Chunks) -> tuple[str | None, Chunks]:
    """The codec that the content shows, or None, and the same stream from its start."""
    head, chunks = peek(chunks)
    return _codec_of(head), chunks


def is_zip(head: bytes) -> bool:
    return bool(_ZIP_MAGIC.match(head)) and not has_checksum(head)


def decompress(chunks: Chunks, codec: str, name: str) -> Chunks:
    """Reads `chunks` to their end. No chunk of the result is much over OUTPUT_BYTES."""
    if codec not in _DECODERS:
        raise DataError(f"{name}: unknown compression {codec!r}. Use one of {', '.join(CODECS)}.")
    try:
        yield from _DECODERS[codec](chunks)
    except _Undecodable as error:
        kind = StreamCutShort if str(error) == _CUT_SHORT else DataError
        raise kind(f"{name}: its {codec} stream {error}. Replace it at the source.") from None


def _codec_of(head: bytes) -> str | None:
    if has_checksum(head):
        return None
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


@contextmanager
def _damage(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        if _WINDOW_TOO_LARGE.search(str(error)):
            limit = f"{MAX_WINDOW_BYTES >> 30} GiB"
            raise _Undecodable(f"needs a window over the limit of {limit}") from None
        raise _Undecodable(f"is damaged ({error})") from None


def _slices(chunks: Chunks, size: int) -> Iterator[memoryview]:
    for chunk in chunks:
        view = memoryview(chunk)
        for start in range(0, len(view), size):
            yield view[start : start + size]


class _Decoder(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes | memoryview, /, max_length: int) -> bytes: ...


def _members(chunks: Chunks, new_decoder: Callable[[], _Decoder]) -> Chunks:
    """One or more compressed members, end to end, with or without zeros after them."""
    decoder = new_decoder()
    for part in _slices(chunks, _INPUT_BYTES):
        data: bytes | memoryview = part
        while True:
            if decoder.eof:
                if not (data := bytes(data).lstrip(b"\0")):
                    break
                decoder = new_decoder()
            with _damage(zlib.error, lzma.LZMAError, OSError):
                output = decoder.decompress(data, OUTPUT_BYTES)
            if output:
                yield output
            # zlib hands back what it has not used; the others keep it.
            data = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            if not data and len(output) < OUTPUT_BYTES:
                break
    if not decoder.eof:
        raise _Undecodable


class _WholeZstdFrames:
    """Passes zstd frames on, following their block headers: zstandard overlooks a cut."""

    def __init__(self, chunks: Chunks) -> None:
        self._cursor = Cursor(chunks)
        self._offset = 0
        self._parts = self._frames()

    def read(self, _size: int) -> bytes | memoryview:
        return next(self._parts, b"")

    def _frames(self) -> Chunks:
        while not self._offset or self._cursor.reaches(self._offset + 1):
            magic = self._field(4)
            if not _MAGIC["zstd"].match(magic):
                raise _Undecodable(f"holds something else at byte {self._offset - 4:,}")
            if magic.endswith(b"\x18"):  # a skippable frame
                size = int.from_bytes(self._field(4), "little")
                for _ in self._span(size):
                    pass
            else:
                yield magic
                yield from self._frame()

    def _frame(self) -> Chunks:
        yield (descriptor := self._field(1))
        flags = descriptor[0]
        single_segment = flags >> 5 & 1
        size_field = (single_segment, 2, 4, 8)[flags >> 6]
        yield from self._span(1 - single_segment + (0, 1, 2, 4)[flags & 3] + size_field)
        last = 0
        while not last:
            yield (header := self._field(3))
            block = int.from_bytes(header, "little")
            last, repeats_one_byte = block & 1, block >> 1 & 3 == 1
            yield from self._span(1 if repeats_one_byte else block >> 3)
        yield from self._span(4 if flags & 4 else 0)

    def _field(self, size: int) -> bytes:
        return b"".join(map(bytes, self._span(size)))

    def _span(self, size: int) -> Chunks:
        yield from self._cursor.span(self._offset, size)
        self._offset += size
        if not self._cursor.reaches(self._offset):
            raise _Undecodable


def _zstd(chunks: Chunks) -> Chunks:
    import zstandard

    decoder = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
    source = _WholeZstdFrames(chunks)
    reader = decoder.stream_reader(source, read_across_frames=True)  # type: ignore[arg-type]
    buffer = memoryview(bytearray(OUTPUT_BYTES))
    with _damage(zstandard.ZstdError):
        while size := reader.readinto(buffer):
            yield buffer[:size]


def _brotli(chunks: Chunks) -> Chunks:
    import brotli

    decoder = brotli.Decompressor()
    with _damage(brotli.error):
        for data in _slices(chunks, _INPUT_BYTES):
            output = decoder.process(data, output_buffer_limit=OUTPUT_BYTES)
            while output:
                yield output
                if decoder.is_finished():
                    break
                output = decoder.process(b"", output_buffer_limit=OUTPUT_BYTES)
    if not decoder.is_finished():
        raise _Undecodable


def _snappy(chunks: Chunks) -> Chunks:
    import cramjam

    too_large = _Undecodable(f"is over the limit of {MAX_SNAPPY_BYTES >> 30} GiB")
    block = bytearray()
    for chunk in chunks:
        block += chunk
        if len(block) > MAX_SNAPPY_BYTES * 7 // 6 + 32:  # the most that snappy makes of it
            raise too_large
    with _damage(cramjam.DecompressionError):
        size = cramjam.snappy.decompress_raw_len(block)
        if size > len(block) * _SNAPPY_BEST_RATIO:
            raise _Undecodable
        if size > MAX_SNAPPY_BYTES:
            raise too_large
        output = bytearray(size)
        cramjam.snappy.decompress_raw_into(block, output)
    yield from _slices(iter((memoryview(output),)), OUTPUT_BYTES)


_DECODERS: dict[str, Callable[[Chunks], Chunks]] = {
    "zstd": _zstd,
    "gz": lambda chunks: _members(chunks, lambda: zlib.decompressobj(16 + zlib.MAX_WBITS)),
    "xz": lambda chunks: _members(
        chunks, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_WINDOW_BYTES + _XZ_OVERHEAD_BYTES)
    ),
    "bz2": lambda chunks: _members(chunks, bz2.BZ2Decompressor),
    "br": _brotli,
    "snappy": _snappy,
}
CODECS = tuple(_DECODERS)
_DECODERS |= {  # only the members of a zip have these
    "deflate": lambda chunks: _members(chunks, lambda: zlib.decompressobj(-zlib.MAX_WBITS)),
    "lzma": lambda chunks: _members(
        chunks, lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE, MAX_WINDOW_BYTES)
    ),
}
