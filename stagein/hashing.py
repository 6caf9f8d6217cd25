"""The hash functions that manifests name, and the piece hashes that receipts keep."""

import hashlib
import os
from collections.abc import Callable
from typing import IO, Protocol

import xxhash

from stagein.model import PIECE_BYTES, FileEntry

GIT_BLOB = "git-sha1"
PIECE_HASH_DIGITS = 16
_XXHASH = {"xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"}
ALGORITHMS = frozenset(
    {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")} | _XXHASH
)


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


def new_hasher(algorithm: str, size: int = 0) -> Hasher:
    """`size` is the content's, which a git blob id covers."""
    if algorithm == GIT_BLOB:
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    if algorithm in _XXHASH:
        hasher: Hasher = getattr(xxhash, algorithm)()
        return hasher
    return hashlib.new(algorithm, usedforsecurity=False)


def piece_hash(piece: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(piece)


class PieceHasher:
    """Hashes a file piece by piece, however its bytes are cut into chunks."""

    def __init__(self) -> None:
        self._finished: list[str] = []
        self._current = xxhash.xxh3_64()
        self._filled = 0

    def update(self, data: bytes | memoryview, /) -> None:
        rest = memoryview(data)
        while rest:
            head, rest = rest[: PIECE_BYTES - self._filled], rest[PIECE_BYTES - self._filled :]
            self._current.update(head)
            self._filled += len(head)
            if self._filled == PIECE_BYTES:
                self._finished.append(self._current.hexdigest())
                self._current.reset()
                self._filled = 0

    def hexdigest(self) -> str:
        """The value of `FileEntry.pieces`; empty for an empty file."""
        return "".join(self._finished) + (self._current.hexdigest() if self._filled else "")


def entry_for(
    path: str, file: IO[bytes], on_bytes: Callable[[int], None] = lambda count: None
) -> FileEntry:
    """Hashes a file that is already on disk, whose place in the destination is `path`."""
    sha256, pieces, before = hashlib.sha256(), PieceHasher(), os.fstat(file.fileno())
    while chunk := file.read(min(PIECE_BYTES, before.st_size + 1)):
        sha256.update(chunk)
        pieces.update(chunk)
        on_bytes(len(chunk))
    digests = (sha256.hexdigest(), pieces.hexdigest())
    return FileEntry(path, "file", before.st_size, before.st_mtime_ns, *digests)
