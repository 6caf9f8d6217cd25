"""Serves concurrent ranged reads from one stream that can only go forward."""

import threading
import time
from collections.abc import Callable

import xxhash

from stagein.errors import SourceError
from stagein.runtime.cancellation import POLL_SECONDS, raise_if_cancelled
from stagein.sources.base import ObjectReader
from stagein.sources.connections import Response
from stagein.sources.failures import TransientError, changed
from stagein.sources.meter import Meter

# How long a read ahead of the stream waits for an earlier one, before those bytes are skipped.
GRACE_SECONDS = 0.25
SKIPPED_AT_ONCE = 1 << 20


class SequentialReader(ObjectReader):
    """Reads forward, and starts again from the first byte after a break or for an earlier offset.

    With `compare`, a new stream must repeat the bytes of the last, so that versions cannot mix.
    """

    def __init__(
        self,
        open_stream: Callable[[], Response],
        size: int,
        subject: str,
        meter: Meter,
        compare: bool,
    ) -> None:
        self._open_stream = open_stream
        self._size = size
        self._subject = subject
        self._meter = meter
        self._compare = compare
        self._stream: Response | None = None
        self._position = 0
        self._hash = xxhash.xxh3_64()  # of the stream up to the position
        self._served = (0, self._hash.intdigest())  # the furthest position, and the hash there
        self._turn = threading.Condition()
        self._waiting: list[int] = []
        self._is_busy = False
        self._idle_since = time.monotonic()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._wait_for_turn(offset)
        try:
            self._serve(offset, buffer)
        except BaseException:
            self.close()
            raise
        finally:
            with self._turn:
                self._is_busy, self._idle_since = False, time.monotonic()
                self._turn.notify_all()

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _wait_for_turn(self, offset: int) -> None:
        arrived = time.monotonic()
        with self._turn:
            self._waiting.append(offset)
            try:
                while not self._is_next(offset, arrived):
                    raise_if_cancelled()
                    self._turn.wait(POLL_SECONDS)
                self._is_busy = True
            finally:
                self._waiting.remove(offset)

    def _is_next(self, offset: int, arrived: float) -> bool:
        if self._is_busy or offset != min(self._waiting):
            return False
        waited = time.monotonic() - max(arrived, self._idle_since)
        return offset <= self._served[0] or waited > GRACE_SECONDS

    def _serve(self, offset: int, buffer: memoryview) -> None:
        if not self._stream or offset < self._position:
            if len(buffer) < self._size and not self._meter.policy.may_stream:
                raise SourceError(f"{self._subject} cannot be read in ranges.")
            self.close()
            self._stream, self._position = self._open_stream(), 0
            self._hash.reset()
        self._skip_to(self._stream, offset)
        self._advance(self._stream, buffer)
        if self._compare:
            self._skip_to(self._stream, self._served[0])
        if self._position == self._size and self._stream.read_into(memoryview(bytearray(1))):
            raise changed(self._subject, f"has more than the {self._size:,} bytes expected")
        self._served = (self._position, self._hash.intdigest())

    def _skip_to(self, stream: Response, offset: int) -> None:
        discarded = memoryview(bytearray(max(0, min(SKIPPED_AT_ONCE, offset - self._position))))
        while self._position < offset:
            self._advance(stream, discarded[: offset - self._position])

    def _advance(self, stream: Response, buffer: memoryview) -> None:
        if self._meter.fill(buffer, stream.read_into) < len(buffer):
            raise TransientError("the data ended early")
        if self._compare:
            served_to, served_hash = self._served
            repeated = max(0, served_to - self._position)
            self._hash.update(buffer[:repeated])
            if 0 < repeated <= len(buffer) and self._hash.intdigest() != served_hash:
                raise changed(self._subject)
            self._hash.update(buffer[repeated:])
        self._position += len(buffer)
