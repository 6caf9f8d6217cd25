"""Socket reads that notice a stall or a cancellation."""

import io
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import Any, cast

from stagein.runtime.cancellation import POLL_SECONDS, is_cancelled, raise_if_cancelled
from stagein.sources.base import ReadPolicy

# Fewer bytes than this in a stall time-out are a trickle, not progress.
PROGRESS_BYTES = 16 << 10
READ_AHEAD_BYTES = 8 << 10
_TLS_RECORD_BYTES = 16 << 10


def set_poll_timeout(sock: socket.socket) -> None:
    """Makes a blocked read return now and then, with whatever has come."""
    if isinstance(sock, ssl.SSLSocket):
        sock.settimeout(POLL_SECONDS)
    else:  # the kernel's own time-out, since Python's rules out MSG_WAITALL
        sock.settimeout(None)
        timeval = struct.pack("ll", 0, int(POLL_SECONDS * 1e6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)


class WatchedSocket(io.RawIOBase):
    """What one response reads from. Only time spent waiting for the peer counts as a stall."""

    def __init__(self, sock: socket.socket, policy: ReadPolicy) -> None:
        self._sock = sock
        self._policy = policy
        self._waited = 0.0
        self._received = 0

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, READ_AHEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # A larger buffer is the caller's own, and all of its bytes are due.
        receive = self._receive_all if len(buffer) > READ_AHEAD_BYTES else self._sock.recv_into
        while self._waited < self._policy.stall_timeout:
            raise_if_cancelled()
            started = time.monotonic()
            try:
                count = receive(buffer)
            except (TimeoutError, BlockingIOError):
                continue
            finally:
                self._waited += time.monotonic() - started
            self._received += count
            if self._received >= PROGRESS_BYTES:
                self._waited, self._received = 0.0, 0
            return count
        raise TimeoutError(f"no progress for {self._policy.stall_timeout:g} s")

    def _receive_all(self, buffer: memoryview) -> int:
        """Fills `buffer`, unless the peer pauses. TLS gives one record a call, so it loops."""
        if not isinstance(self._sock, ssl.SSLSocket):
            return self._sock.recv_into(buffer, 0, socket.MSG_WAITALL)
        read = cast("Callable[[int, memoryview], int]", self._sock.read)
        size, filled = len(buffer), 0
        try:
            while True:
                filled += (count := read(size - filled, buffer[filled:]))
                if count < _TLS_RECORD_BYTES or filled == size or is_cancelled():
                    return filled
        except TimeoutError:
            if not filled:
                raise
            return filled
