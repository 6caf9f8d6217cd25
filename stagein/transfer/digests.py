"""The hashes of an item's stream: of the whole and of each part."""

from collections import defaultdict
from collections.abc import Callable, Collection

from stagein.errors import DataError, HashMismatch
from stagein.hashing import Checksums
from stagein.impostors import PEEK_BYTES, impostor_for, name_impostor
from stagein.model import Copy, Item
from stagein.paths import printable
from stagein.sources import Source
from stagein.transfer.pieces import Piece
from stagein.transfer.proof import Proof


class BadParts(HashMismatch):
    def __init__(self, message: str, parts: Collection[int] = ()) -> None:
        super().__init__(message)
        self.parts = list(parts)


class Impostor(DataError):
    """The source has something else in the data's place."""


def mismatch(name: str, algorithm: str, expected: str, found: str, is_listed: bool = False) -> str:
    by = "its store" if is_listed else "the manifest"
    return f"{name} has {algorithm} {found}, but {by} says {expected}."


def impostor_note(head: bytes | memoryview) -> str:
    """A sentence for an error, if what arrived is not data at all."""
    what = name_impostor(head)
    return f" What the source sent is {what}." if what else ""


def require_data(item: Item, head: bytes | memoryview, source: Source) -> None:
    """Raises if a plain file that starts with `head` is a page, a pointer or an error message.

    A manifest's hash vouches for any content. A store's checksum proves only the download.
    """
    stored = item.objects[0]
    is_vouched = item.joined_sha256 or (stored.digests and not stored.is_listed)
    if is_vouched or source.allows_damage or not isinstance(item.sink, Copy):
        return
    if what := impostor_for(item.path, head, source.is_served(stored.name)):
        raise Impostor(
            f"{printable(item.path)} is not the data: what the source sent is {what}. "
            "Leave it out with --exclude, or if it is meant to be that, add --allow-damage."
        )


class StreamDigests:
    def __init__(self, item: Item, proof: Proof | None = None, parts: range | None = None) -> None:
        """For some of the `parts`, if the proof does without the whole."""
        self._item, self._proof = item, proof or Proof()
        self.parts = range(len(item.objects)) if parts is None else parts
        needs_whole = item.sha256 or item.joined_digests or isinstance(item.sink, Copy)
        needs_whole = needs_whole and self._proof.whole
        self._whole = Checksums({"sha256", *dict(item.joined_digests)}) if needs_whole else None
        self._heads: dict[int, bytes] = {}
        self._found: dict[int, dict[str, str]] = defaultdict(dict)  # by part and algorithm
        # Each takes the pieces in order. They may run beside each other.
        self.updaters: list[Callable[[Piece], None]] = [self._hash_whole] if self._whole else []
        if self._proof.parts and any(map(self._own_algorithms, self.parts)):
            self.updaters.append(self._hash_parts)

    @property
    def sha256(self) -> str | None:
        return self._whole.digests()["sha256"] if self._whole else self._item.sha256

    def peek(self, piece: Piece, source: Source) -> None:
        """Keeps the start of each part for errors, and refuses an item that is an impostor."""
        for part, offset, start, end, _ in piece.segments:
            if offset == 0:
                self._heads[part] = bytes(piece.data[start : min(end, start + PEEK_BYTES)])
                if part == 0:
                    require_data(self._item, piece.data[start:end], source)

    def impostor(self, part: int) -> str:
        return impostor_note(self._heads.get(part, b""))

    def verify(self) -> None:
        """Raises if a hash is wrong. Every piece must have passed every updater."""
        faults: dict[int, str] = {}
        for part in self.parts if self._proof.parts else ():
            stored = self._item.objects[part]
            for algorithm, expected in stored.digests:
                if (found := self._found[part][algorithm]) != expected:
                    faults[part] = mismatch(
                        stored.name, algorithm, expected, found, stored.is_listed
                    )
                    faults[part] += self.impostor(part)
        if faults:
            raise BadParts(" ".join(faults.values()), faults.keys())
        if not self._whole:
            return
        item, whole = self._item, self._whole.digests()
        for algorithm, stated in (("sha256", item.joined_sha256), *item.joined_digests):
            if stated and whole[algorithm] != stated:
                raise DataError(
                    mismatch(item.path, algorithm, stated, whole[algorithm])
                    + " Every part is right, so the manifest's order of parts, or its hash of the "
                    "join, is at fault. Correct the manifest, or pack the data again."
                )

    def _own_algorithms(self, part: int) -> list[str]:
        """What to compute for a part. The first is a prefix of the whole, so its sha256 is free."""
        algorithms = [algorithm for algorithm, _ in self._item.objects[part].digests]
        return [name for name in algorithms if part or name != "sha256" or not self._whole]

    def _hash_whole(self, piece: Piece) -> None:
        assert self._whole
        for part, _, start, end, ends_part in piece.segments:
            self._whole.update(piece.data[start:end])
            if ends_part and part == 0:
                self._found[0].update(self._whole.digests())

    def _hash_parts(self, piece: Piece) -> None:
        for part, offset, start, end, ends_part in piece.segments:
            if offset == 0:
                size = self._item.objects[part].size or 0
                self._part = Checksums(self._own_algorithms(part), size)
            self._part.update(piece.data[start:end])
            if ends_part:
                self._found[part].update(self._part.digests())
