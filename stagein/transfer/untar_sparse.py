"""Writes a sparse member with its holes, and hashes it as it will be read."""

import hashlib
import os
from collections.abc import Callable, Iterator

from stagein.archive.cursor import Cursor
from stagein.archive.tar import Member
from stagein.destination.disk_space import DiskSpace
from stagein.hashing import PieceHasher
from stagein.model import Chunks, FileEntry
from stagein.transfer.untar_tree import DISK_BLOCK, whole_blocks
from stagein.transfer.writer import FileWriter

_ZEROS_BYTES = 1 << 20


def write_sparse(
    file: str, path: str, member: Member, data: Chunks, space: DiskSpace, pulse: Callable[[], None]
) -> FileEntry:
    sha256, pieces = hashlib.sha256(), PieceHasher()
    with FileWriter(file, space, None) as writer:
        os.ftruncate(writer.descriptor, member.size)
        for chunk in _write_extents(writer, member, Cursor(data), space):
            pulse()
            sha256.update(chunk)
            pieces.update(chunk)
    return FileEntry(path, "file", member.size, 0, sha256.hexdigest(), pieces.hexdigest())


def _write_extents(
    writer: FileWriter, member: Member, stored: Cursor, space: DiskSpace
) -> Iterator[bytes | memoryview]:
    """Yields the file's whole content, holes included."""
    zeros = memoryview(bytes(_ZEROS_BYTES))
    position = taken = 0
    for offset, size in (*(member.sparse or ()), (member.size, 0)):
        for start in range(position, offset, _ZEROS_BYTES):
            yield zeros[: offset - start]
        space.take(whole_blocks(offset % DISK_BLOCK + size) - size)
        position = offset
        for chunk in stored.span(taken, size):
            writer.write(position, chunk)
            position += len(chunk)
            yield chunk
        taken += size
