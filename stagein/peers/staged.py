"""A staged folder as a manifest: an item for each record, with the identity that it had."""

import json
from collections.abc import Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

from stagein.destination.layout import Destination
from stagein.destination.receipt import Receipt, receipt_of
from stagein.destination.records import RecordHeader
from stagein.errors import DataError
from stagein.model import Item, Manifest, SourceObject, Untar
from stagein.paths import clean_path, printable
from stagein.peers.holdings import folder_id
from stagein.peers.peer import open_peer
from stagein.peers.protocol import Full, NotYet
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy, redact
from stagein.sources.failures import TransientError
from stagein.sources.retry import retrying
from stagein.spool import Spool

_AT_PEER = "@peer"


@dataclass(frozen=True, kw_only=True)
class StagedItem(Item):
    """What an item became in a staged folder: one file, or the files of an archive."""

    header: RecordHeader

    @cached_property
    def identity(self) -> str:
        return self.header.identity

    @property
    def is_hashed(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class StagedManifest(Manifest):
    """A manifest whose data lies in staged folders, or that is made from one."""

    folders: tuple[str, ...]
    offered: Set[str]  # the identities that they have, or are fetching
    digest: str  # of the origin's manifest, which these items may no longer give
    receipt: Receipt | None = None  # of the folder that is SOURCE; then there is no origin


class Holding(NamedTuple):
    """What a staged folder says of itself."""

    receipt: Receipt | None
    problems: list[str]
    items: Sequence[StagedItem]
    coming: list[str]  # the identities that a sync there is fetching
    folder: str | None  # its `folder_id`

    def is_of(self, destination: Destination | None) -> bool:
        return bool(destination and self.folder and self.folder == folder_id(destination))


def proof_at_peer(proof: str) -> str:
    """`verified_by` for files that are proven against the records of the node that had `proof`."""
    return proof.removesuffix(_AT_PEER) + _AT_PEER


def read_holding(url: str, policy: ReadPolicy) -> Holding:
    def read() -> Holding:
        with closing(open_peer(url, policy)) as peer, peer.lines("inventory") as lines:
            state = json.loads(next(lines))
            items = Spool(_item(url, *summary) for line in lines for summary in json.loads(line))
        receipt = state["receipt"] and receipt_of(state["receipt"])
        return Holding(receipt, state["problems"], items, state["coming"], state.get("folder"))

    return retrying(lambda: retry(read, repeat(0), _should_wait), redact(url))


def _should_wait(error: Exception) -> bool:
    if isinstance(error, Full):  # no share says so of this request, but a gateway before it may
        raise TransientError("the server answered HTTP 503")
    return isinstance(error, NotYet)


def _item(
    url: str, values: list[Any], sha256: str | None, is_executable: bool, top: str | None
) -> StagedItem:
    header = RecordHeader._make(values)
    try:
        if any(clean_path(path) != path for path in (header.item, top or "")):
            raise ValueError("is not a plain path")
        if not (header.identity.isascii() and header.identity.isalnum()):
            raise ValueError("has no identity")
    except ValueError as reason:
        raise DataError(
            f"The records of {redact(url)} name {printable(header.item)!r}, which {reason}. "
            "Stage that folder again."
        ) from None
    if sha256 is None:
        members = SourceObject(header.item, header.size)
        return StagedItem(header.item, (members,), Untar(top=top), header=header)
    file = SourceObject(header.item, header.size, (("sha256", sha256),))
    return StagedItem(header.item, (file,), executable=is_executable, header=header)
