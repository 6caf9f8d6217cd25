"""The one place where content is hashed: by a manifest's algorithms, and piece by piece."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, Self

import xxhash

from stagein.model import PIECE_BYTES, Chunks, FileEntry
from stagein.runtime.cancellation import raise_if_cancelled

GIT_BLOB = "git-sha1"
PIECES = "pieces"  # as an algorithm: the value of `FileEntry.pieces`
PIECE_DIGESTS = "blake3-pieces"  # likewise: each piece's BLAKE3, which a piece list gives
_PIECE_HASH_DIGITS = 16
_READ_BYTES = 1 << 20
_XXHASH = {"xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128"}
_CRC_DIGITS = {"crc32": 8, "crc32c": 8, "crc64nvme": 16}  # as object stores state them
ALGORITHMS = frozenset(
    {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")} | _XXHASH
)


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> object: ...
    def hexdigest(self) -> str: ...


def new_hasher(algorithm: str, size: int = 0) -> Hasher:
    """`size` is the content's, which a git blob id covers."""
    if algorithm == GIT_BLOB:
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    if algorithm == PIECES:
        return _PieceHasher(xxhash.xxh3_64)
    if algorithm == PIECE_DIGESTS:
        return _PieceHasher(_blake3)
    if algorithm in _CRC_DIGITS:
        return _Crc(algorithm)
    if algorithm in _XXHASH:
        hasher: Hasher = getattr(xxhash, algorithm)()
        return hasher
    return hashlib.new(algorithm, usedforsecurity=False)


def piece_hash(piece: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(piece)


def piece_digest(piece: bytes | memoryview) -> bytes:
    (hasher := _blake3()).update(piece)
    return bytes.fromhex(hasher.hexdigest())


def _blake3() -> Hasher:
    from blake3 import blake3

    return blake3()


def is_piece_of(entry: FileEntry, number: int, data: memoryview) -> bool:
    return entry.pieces.startswith(piece_hash(data), number * _PIECE_HASH_DIGITS)


class _Crc:
    def __init__(self, algorithm: str) -> None:
        from awscrt import checksums

        self._extend, self._digits = getattr(checksums, algorithm), _CRC_DIGITS[algorithm]
        self._value = 0

    def update(self, data: bytes | memoryview, /) -> None:
        self._value = self._extend(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:0{self._digits}x}"


class _PieceHasher:
    """Hashes a file piece by piece, however its bytes are cut into chunks."""

    def __init__(self, new: Callable[[], Hasher]) -> None:
        self._finished: list[str] = []
        self._new, self._current = new, new()
        self._filled = 0

    def update(self, data: bytes | memoryview, /) -> None:
        rest = memoryview(data)
        while rest:
            head, rest = rest[: PIECE_BYTES - self._filled], rest[PIECE_BYTES - self._filled :]
            self._current.update(head)
            self._filled += len(head)
            if self._filled == PIECE_BYTES:
                self._finished.append(self._current.hexdigest())
                self._current, self._filled = self._new(), 0

    def hexdigest(self) -> str:
        return "".join(self._finished) + (self._current.hexdigest() if self._filled else "")


class Checksums:
    """Several hashes of one stream: by default, those that a receipt keeps of a file."""

    def __init__(self, algorithms: Iterable[str] = ("sha256", PIECES), size: int = 0) -> None:
        self._hashers = {algorithm: new_hasher(algorithm, size) for algorithm in algorithms}
        self.size = 0  # of what it was fed

    def update(self, data: bytes | memoryview, /) -> None:
        self.size += len(data)
        for hasher in self._hashers.values():
            hasher.update(data)

    def tee(self, chunks: Chunks) -> Chunks:
        """Passes the chunks on, and hashes each."""
        for chunk in chunks:
            self.update(chunk)
            yield chunk

    def read(self, file: Path | str, on_bytes: Callable[[int], None] = lambda count: None) -> Self:
        """Hashes a file that is on disk. Raises Cancelled."""
        for chunk in chunks_of(file) if self._hashers else ():
            raise_if_cancelled()
            self.update(chunk)
            on_bytes(len(chunk))
        return self

    def digest(self, algorithm: str) -> str:
        return self._hashers[algorithm].hexdigest()

    def digests(self) -> dict[str, str]:
        """By algorithm, for the stream so far."""
        return {algorithm: hasher.hexdigest() for algorithm, hasher in self._hashers.items()}

    def entry(self, path: str, mtime_ns: int) -> FileEntry:
        digests = self.digests()
        return FileEntry(path, "file", self.size, mtime_ns, digests["sha256"], digests[PIECES])


def chunks_of(file: Path | str, offset: int = 0, most: int = sys.maxsize) -> Chunks:
    with open(file, "rb", buffering=0) as reader:
        buffer = memoryview(bytearray(min(_READ_BYTES, os.fstat(reader.fileno()).st_size + 1)))
        if offset:
            reader.seek(offset)
        while count := reader.readinto(buffer[:most]):
            most -= count
            yield buffer[:count]


def sha256_of(file: Path | str, on_bytes: Callable[[int], None] = lambda count: None) -> str:
    return Checksums(["sha256"]).read(file, on_bytes).digests()["sha256"]


def entry_of_file(
    root: Path, path: str, on_bytes: Callable[[int], None] = lambda count: None
) -> FileEntry:
    mtime_ns = (root / path).stat().st_mtime_ns  # first, so that a write meanwhile shows later
    return Checksums().read(root / path, on_bytes).entry(path, mtime_ns)


def entry_of_bytes(
    path: str, content: bytes | memoryview, mtime_ns: int, offset: int | None = None
) -> FileEntry:
    """`Checksums.entry` for at most one piece, without its cost for each of many tiny files."""
    sha256, pieces = hashlib.sha256(content).hexdigest(), piece_hash(content) if content else ""
    return FileEntry(path, "file", len(content), mtime_ns, sha256, pieces, None, offset)
