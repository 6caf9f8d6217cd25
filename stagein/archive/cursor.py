"""Reads a stream of chunks by offset, forward only."""

from stagein.model import Chunks


class Cursor:
    """Where the stream ends early, a result is short."""

    def __init__(self, chunks: Chunks, start: int = 0) -> None:
        """`start` is the offset of the first chunk."""
        self._chunks = chunks
        self._chunk = memoryview(b"")
        self._start = self._end = start

    def reaches(self, offset: int) -> bool:
        """Whether the stream has this many bytes. Earlier ones may be dropped to find out."""
        while self._end < offset:
            self._chunk = memoryview(b"")  # lets the chunk's owner reuse or close its buffer
            chunk = next(self._chunks, None)
            if chunk is None:
                self._start = self._end
                return False
            self._chunk = memoryview(chunk)
            self._start, self._end = self._end, self._end + len(chunk)
        return True

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= self._end:
            start = offset - self._start
            return self._chunk[start : start + size].tobytes()
        return b"".join(map(bytes, self.span(offset, size)))

    def span(self, offset: int, size: int) -> Chunks:
        """Like `read`, without a copy."""
        end = offset + size
        while offset < end and (offset < self._end or self.reaches(offset + 1)):
            part = self._chunk[offset - self._start : end - self._start]
            offset += len(part)
            yield part
