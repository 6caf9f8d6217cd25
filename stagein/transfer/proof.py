"""Which hashes an item must pass: all of the manifest's, its parts', or its pieces'."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from stagein.hashing import PIECE_DIGESTS, piece_digest
from stagein.model import BY_ALL, BY_PARTS, PIECE_BYTES, Item

DIGEST_BYTES = 32


@dataclass(frozen=True)
class Proof:
    pieces: bytes = b""  # their digests, end to end
    parts: bool = True
    whole: bool = True  # if not, the manifest's sha256 of the whole goes into the record unchecked

    @property
    def is_by_pieces_alone(self) -> bool:
        return not (self.parts or self.whole)

    def passes(self, number: int, piece: memoryview) -> bool:
        return not self.pieces or self.pieces.startswith(piece_digest(piece), number * DIGEST_BYTES)

    def verified_by(self, item: Item) -> str | None:
        """For the record, unless the manifest's own hashes were all checked."""
        if self.whole:
            return None
        if self.pieces:
            return PIECE_DIGESTS
        return min(name for part in item.objects for name, _ in part.digests) + "-parts"


@dataclass(frozen=True)
class Proofs:
    verify: str = BY_ALL
    listed: Mapping[tuple[str, str], bytes] = field(default_factory=dict, hash=False, repr=False)

    def of(self, item: Item) -> Proof:
        is_join = len(item.objects) > 1 and item.joined_sha256
        if self.verify == BY_PARTS and is_join and all(part.digests for part in item.objects):
            return Proof(whole=False)
        pieces = self.listed.get(owner_of(item), b"") if self.listed and is_listable(item) else b""
        if len(pieces) != DIGEST_BYTES * -(-(item.size or 0) // PIECE_BYTES) or not pieces:
            return Proof()
        return Proof(pieces, parts=self.verify == BY_ALL, whole=self.verify == BY_ALL)

    def only_for(self, items: Iterable[Item]) -> Self:
        owners = map(owner_of, filter(is_listable, items))
        return replace(self, listed={key: self.listed[key] for key in owners if key in self.listed})


def is_listable(item: Item) -> bool:
    """Whether piece digests can stand in for its hashes, and gain anything."""
    return bool(item.sha256) and (item.size or 0) > PIECE_BYTES


def owner_of(item: Item) -> tuple[str, str]:
    """What its piece digests belong to: its sha256, and its parts' sizes and hashes."""
    parts = json.dumps([(part.size, part.digests) for part in item.objects])
    return str(item.sha256), hashlib.sha256(parts.encode()).hexdigest()[:32]
