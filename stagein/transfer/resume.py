"""The pieces of an unfinished file. A sha256 state cannot be saved, so they are read back."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from stagein.hashing import piece_hash
from stagein.model import PIECE_BYTES

_FLUSH_EVERY_PIECES = 8


class PieceLog:
    """The hash of each written piece. One counts only if the disk agrees, so the log may tear."""

    def __init__(self, log: Path | None, file: str) -> None:
        """With no `log`, the pieces are remembered for this attempt alone."""
        self._file = file
        self.hashes: dict[int, str] = {}
        self.distrusted: Collection[int] = ()  # parts to fetch again, though they are on disk
        self._log = log.open("a+b", buffering=0) if log else None
        if self._log:
            self._log.seek(0)
            for line in self._log.read().splitlines():
                with suppress(ValueError):
                    number, digest = line.decode().split()
                    self.hashes[int(number)] = digest

    def load(self, number: int, buffer: memoryview) -> bool:
        if number not in self.hashes:
            return False
        with open(self._file, "rb", buffering=0) as file:
            read = os.preadv(file.fileno(), [buffer], number * PIECE_BYTES)
        return read == len(buffer) and piece_hash(buffer) == self.hashes[number]

    def add(self, number: int, written: memoryview) -> None:
        self.hashes[number] = piece_hash(written)
        if self._log:
            self._log.write(f"\n{number} {self.hashes[number]}".encode())
            if (number + 1) % _FLUSH_EVERY_PIECES == 0:
                os.fsync(self._log.fileno())

    def piece_hashes(self) -> str:
        return "".join(self.hashes[number] for number in sorted(self.hashes))

    def close(self) -> None:
        if self._log:
            self._log.close()
