"""Which hashes an item must pass: all of the manifest's, its parts', or its pieces'."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self

from stagein.errors import SourceError
from stagein.hashing import PIECE_DIGESTS, Checksums, piece_digest
from stagein.manifests import piece_list
from stagein.manifests.piece_list import DIGEST_BYTES, is_listable, owner_of
from stagein.model import BY_ALL, BY_PARTS, PIECE_BYTES, Item, PieceListFile
from stagein.sources import ReadPolicy, open_source, read_object

_log = logging.getLogger(__name__)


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


def read_proofs(verify: str, file: PieceListFile | None, policy: ReadPolicy) -> Proofs:
    """A list that cannot be used costs only speed, so that is a warning."""
    causes = []
    for url in file.urls if file else ():
        assert file
        try:
            return Proofs(verify, _read_list(file, url, policy))
        except (SourceError, ValueError) as error:
            causes.append(str(error).rstrip("."))
    if file:
        _log.warning(
            "Cannot use the piece list %s: %s. The manifest's own hashes are checked instead, "
            "which is slower. Copy that file beside the manifest.",
            file.stored.name,
            causes[0].partition(". ")[0],
        )
    return Proofs(verify)


def _read_list(file: PieceListFile, url: str, policy: ReadPolicy) -> dict[tuple[str, str], bytes]:
    if (file.stored.size or 0) > piece_list.MAX_LIST_BYTES:
        raise ValueError(f"it is over {piece_list.MAX_LIST_BYTES >> 30} GiB")
    with closing(open_source([url], policy)) as source:
        content = read_object(source, file.stored)
    (checksums := Checksums(["sha256"])).update(memoryview(content))
    if checksums.digest("sha256") != file.stored.sha256:
        raise ValueError("its sha256 is not the one that the manifest gives")
    return piece_list.decode(content)
