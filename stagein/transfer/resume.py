"""The pieces of an unfinished file.

A sha256 state cannot be saved, so they are read back. Only a piece that its own digest has proven,
and that was flushed, is taken unread.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Self

from stagein.destination.durable import opened
from stagein.hashing import piece_hash
from stagein.model import PIECE_BYTES

FLUSH_EVERY_PIECES = 8
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_WRITE_FOLLOWS_NS = 50_000_000  # how soon after `expect_write` the file's times move


class PieceLog:
    """The hash of each written piece. One counts only if the disk agrees, so the log may tear.

    It holds nothing open, so a child process can take a copy and add to the same file.
    """

    def __init__(self, log: Path | None, file: str) -> None:
        """With no `log`, the pieces are remembered for this attempt alone."""
        self._log, self._file = log, file
        self.hashes: dict[int, str] = {}
        self.proven: set[int] = set()
        self.distrusted: Collection[int] = ()  # parts to fetch again, though they are on disk
        self.read()
        self._append("")

    def read(self) -> None:
        """Takes in what an earlier run or a child has written."""
        with suppress(FileNotFoundError):
            for line in self._log.read_bytes().splitlines() if self._log else ():
                with suppress(ValueError):
                    match line.decode().split():
                        case ["proven", numbers, "."]:
                            self.proven.update(map(int, numbers.split(",")))
                        case ["unproven"]:
                            self.proven.clear()
                        case [number, digest]:
                            self.hashes[int(number)] = digest
        self.proven &= self.hashes.keys()

    def only(self, numbers: Iterable[int]) -> Self:
        """A copy that knows only these pieces."""
        part = copy(self)
        part.hashes = {number: self.hashes[number] for number in numbers if number in self.hashes}
        part.proven = set()
        return part

    def load(self, number: int, buffer: memoryview) -> bool:
        if number not in self.hashes:
            return False
        with open(self._file, "rb", buffering=0) as file:
            read = os.preadv(file.fileno(), [buffer], number * PIECE_BYTES)
        return read == len(buffer) and piece_hash(buffer) == self.hashes[number]

    def add(self, number: int, written: memoryview) -> None:
        self.hashes[number] = piece_hash(written)
        is_due = (number + 1) % FLUSH_EVERY_PIECES == 0
        self._append(f"\n{number} {self.hashes[number]}", flush=is_due)

    def expect_write(self) -> None:
        """Keeps the log as new as the file, so that another's write to the file shows."""
        if self._log:
            os.utime(self._log)

    def note_proven(self, numbers: Collection[int]) -> None:
        """For pieces that have passed their digests, once they are flushed."""
        self.proven.update(numbers)
        self._append(f"\nproven {','.join(map(str, numbers))} .")

    def forget_proofs(self) -> None:
        """Before anything unproven is written to the file."""
        if self.proven:
            self.proven.clear()
            self._append("\nunproven", flush=True)

    def piece_hashes(self, count: int) -> str:
        return "".join(self.hashes[number] for number in range(count))

    def is_file_untouched(self, size: int | None) -> bool:
        """Whether nothing else has written, cut or removed the file since the last piece.

        Both times count: `chmod -R` moves both files' ctimes, and an mtime can be set back.
        """
        if not self._log:
            return False
        try:
            log, file = self._log.stat(), os.stat(self._file)
        except FileNotFoundError:
            return False
        later = max(file.st_ctime_ns - log.st_ctime_ns, file.st_mtime_ns - log.st_mtime_ns)
        return file.st_size == size and later <= _WRITE_FOLLOWS_NS

    def _append(self, text: str, flush: bool = False) -> None:
        if self._log:
            with opened(self._log, _APPEND) as log:
                os.write(log, text.encode())
                if flush:
                    os.fsync(log)
