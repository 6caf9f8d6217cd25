"""Writes one file so that dirty pages, and so memory, stay flat."""

import errno
import fcntl
import os
from contextlib import AbstractContextManager
from pathlib import Path

from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import allocate, drop_from_cache, start_write_out, write_all
from stagein.hashing import Checksums
from stagein.model import PIECE_BYTES, Chunks, FileEntry

FLUSH_EVERY_BYTES = 8 * PIECE_BYTES
_DIRECT = getattr(os, "O_DIRECT", 0)


class FileWriter(AbstractContextManager["FileWriter"]):
    """Writes one file. The caller makes it durable, often with one flush for many files."""

    def __init__(
        self,
        file: Path | str,
        space: DiskSpace,
        size: int | None,
        keep_cached: bool = False,
        creates: bool = True,
    ) -> None:
        """`keep_cached` is for a file that is about to be read again."""
        flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if creates else 0)
        self.descriptor = os.open(file, flags, 0o666)
        self._space, self._keep_cached = space, keep_cached
        self._unstarted = self._unflushed = 0
        self._direct = False
        self._direct_works = bool(_DIRECT) and not keep_cached
        self._claimed = size is not None
        try:
            if size is not None and (missing := size - os.fstat(self.descriptor).st_size) > 0:
                space.take(missing)
                if size > PIECE_BYTES:
                    allocate(self.descriptor, size)
        except BaseException:
            os.close(self.descriptor)
            raise

    def __exit__(self, *error: object) -> None:
        os.close(self.descriptor)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if not self._claimed:
            self._space.take(len(data))
        self._set_direct(False)
        write_all(self.descriptor, offset, data)
        self._unstarted += len(data)
        if self._unstarted >= PIECE_BYTES:
            start_write_out(self.descriptor)
            self._unstarted = 0
        self._count(len(data))

    def write_piece(self, offset: int, piece: memoryview) -> None:
        """Like `write`, for a page-aligned buffer: a whole piece goes around the page cache."""
        if self._direct_works and self._claimed and len(piece) == PIECE_BYTES:
            try:
                self._set_direct(True)
                write_all(self.descriptor, offset, piece)
                self._count(len(piece))
                return
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct_works = False
        self.write(offset, piece)

    def flush(self) -> None:
        os.fsync(self.descriptor)
        if not self._keep_cached:
            drop_from_cache(self.descriptor)
        self._unflushed = 0

    def _count(self, size: int) -> None:
        self._unflushed += size
        if self._unflushed >= FLUSH_EVERY_BYTES:
            self.flush()

    def _set_direct(self, direct: bool) -> None:
        if direct != self._direct:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
            self._direct = direct


def write_file(
    file: Path | str,
    path: str,
    chunks: Chunks,
    space: DiskSpace,
    size: int | None,
    keep_cached: bool = False,
) -> FileEntry:
    """Writes and hashes a new file, whose place in the destination is `path`."""
    checksums = Checksums()
    with FileWriter(file, space, size, keep_cached) as writer:
        for chunk in chunks:
            writer.write(checksums.size, chunk)
            checksums.update(chunk)
        return checksums.entry(path, os.fstat(writer.descriptor).st_mtime_ns)
