"""The hashes of an item's stream: of the whole and of each part, each in a lane of its own."""

import hashlib
from collections.abc import Callable, Collection

from stagein.errors import DataError, HashMismatch
from stagein.hashing import Hasher, new_hasher
from stagein.impostors import PEEK_BYTES, name_impostor
from stagein.model import Copy, Item
from stagein.transfer.pieces import Piece


class BadParts(HashMismatch):
    def __init__(self, message: str, parts: Collection[int] = ()) -> None:
        super().__init__(message)
        self.parts = parts


def mismatch(name: str, algorithm: str, expected: str, found: str) -> str:
    return f"{name} has {algorithm} {found}, but the manifest says {expected}."


def impostor_note(head: bytes | memoryview) -> str:
    """A sentence for an error, if what arrived is not data at all."""
    what = name_impostor(head)
    return f" What the source sent is {what}." if what else ""


class StreamDigests:
    def __init__(self, item: Item) -> None:
        self._item = item
        self._whole = hashlib.sha256() if item.sha256 or isinstance(item.sink, Copy) else None
        self._heads: dict[int, bytes] = {}
        self._found: dict[tuple[int, str], str] = {}
        self._hashers: dict[tuple[int, str], Hasher] = {}
        # A lane takes the pieces in order. Lanes may run beside each other.
        self.lanes: list[Callable[[Piece], None]] = [self._hash_whole] if self._whole else []
        if any(self._own_algorithms(part) for part in range(len(item.objects))):
            self.lanes.append(self._hash_parts)

    @property
    def sha256(self) -> str | None:
        return self._whole.hexdigest() if self._whole else None

    def peek(self, piece: Piece) -> None:
        for part, offset, start, end, _ in piece.segments:
            if offset == 0:
                self._heads[part] = bytes(piece.data[start : min(end, start + PEEK_BYTES)])

    def impostor(self, part: int) -> str:
        return impostor_note(self._heads.get(part, b""))

    def verify(self) -> None:
        """Once every piece has passed every lane."""
        faults: dict[int, str] = {}
        for part, stored in enumerate(self._item.objects):
            for algorithm, expected in stored.digests:
                if (found := self._found[part, algorithm]) != expected:
                    faults[part] = mismatch(stored.name, algorithm, expected, found)
                    faults[part] += self.impostor(part)
        if faults:
            raise BadParts(" ".join(faults.values()), faults.keys())
        expected_whole = self._item.joined_sha256
        if expected_whole and self.sha256 != expected_whole:
            raise DataError(
                mismatch(self._item.path, "sha256", expected_whole, str(self.sha256))
                + " Every part is right, so the manifest's order of parts, or its hash of the "
                "join, is at fault. Mend the manifest, or pack the data again."
            )

    def _own_algorithms(self, part: int) -> list[str]:
        """The first part is a prefix of the whole, so its sha256 comes free."""
        algorithms = [algorithm for algorithm, _ in self._item.objects[part].digests]
        return [name for name in algorithms if part or name != "sha256" or not self._whole]

    def _hash_whole(self, piece: Piece) -> None:
        assert self._whole
        for part, _, start, end, ends_part in piece.segments:
            self._whole.update(piece.data[start:end])
            if ends_part and part == 0:
                self._found[0, "sha256"] = self._whole.hexdigest()

    def _hash_parts(self, piece: Piece) -> None:
        for part, offset, start, end, ends_part in piece.segments:
            for algorithm in self._own_algorithms(part):
                key = (part, algorithm)
                if offset == 0:
                    self._hashers[key] = new_hasher(algorithm, self._item.objects[part].size or 0)
                self._hashers[key].update(piece.data[start:end])
                if ends_part:
                    self._found[key] = self._hashers.pop(key).hexdigest()
