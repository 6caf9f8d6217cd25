"""Reads that come from the disk, and not from the page cache."""

import errno
import fcntl
import os
from contextlib import suppress

from stagein.destination.durable import drop_from_cache
from stagein.model import PIECE_BYTES

_DIRECT = getattr(os, "O_DIRECT", 0)
_ALIGNMENT = 4096
# If a link or a pipe has just taken the file's place, it is neither followed nor waited for.
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def piece_count(size: int) -> int:
    return -(-size // PIECE_BYTES)


def piece_length(size: int, number: int) -> int:
    return min(PIECE_BYTES, size - number * PIECE_BYTES)


class DiskFile:
    """A file that should have `size` bytes. Several threads may read it at once."""

    def __init__(self, location: str, size: int) -> None:
        self._size = size
        try:
            self._descriptor = os.open(location, _READING | _DIRECT)
            direct = bool(_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._descriptor, direct = os.open(location, _READING), False
        if not direct:
            self._forget_cached()

    def read_piece(self, number: int, buffer: memoryview) -> memoryview:
        """Reads one piece, which is short where the file ends early."""
        try:
            return self._read(number, buffer)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems open for direct reads, then refuse
                raise
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        self._forget_cached()
        return self._read(number, buffer)

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self, number: int, buffer: memoryview) -> memoryview:
        wanted, filled = piece_length(self._size, number), 0
        end = -(-wanted // _ALIGNMENT) * _ALIGNMENT
        while filled < wanted:
            offset = number * PIECE_BYTES + filled
            count = os.preadv(self._descriptor, [buffer[filled:end]], offset)
            if not count:
                break
            filled += count
        return buffer[: min(filled, wanted)]

    def _forget_cached(self) -> None:
        with suppress(OSError):  # a read-only file system has nothing to flush
            os.fsync(self._descriptor)
        drop_from_cache(self._descriptor)
