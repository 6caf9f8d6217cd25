"""One item's pieces from peers, and what to do when the whole turns out wrong."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from stagein.hashing import is_piece_of
from stagein.model import PIECE_BYTES, SMALL_BYTES, Copy, FileEntry, Item
from stagein.peers.offer import Relay
from stagein.peers.parents import NoPeer, Parents
from stagein.peers.peer import Form, Peer
from stagein.peers.protocol import MOST_SPANS, Rotted, Span, piece_hash_in
from stagein.peers.staged import StagedItem


@dataclass
class Feed:
    """With no `parents`, every answer is that the origin must be asked."""

    item: Item
    parents: Parents | None = None
    relay: Relay | None = None
    content: memoryview | None = None  # of a small file that came with its batch
    has_supplied: bool = False
    avoided: set[Peer] = field(default_factory=set)  # whose record of the item is wrong
    _proven: tuple[Peer, FileEntry] | None = None  # a record that was made after the hash passed

    def __post_init__(self) -> None:
        self._form: Form = "file" if isinstance(self.item.sink, Copy) else "archive"
        if not self.item.is_identifiable:  # so a peer's may be of another version
            self.parents = self.relay = None
        # Whether to take the files that an archive gave a peer, and not the archive.
        self.wants_files = self._form == "archive" and isinstance(self.item, StagedItem)

    def read_into(
        self,
        number: int,
        buffer: memoryview,
        passes: Callable[[int, memoryview], bool] = lambda number, piece: True,
    ) -> bool:
        """Fills a piece of the item's stream. False if it must come from the origin."""

        def read(peer: Peer) -> None:
            peer.piece(self._form, self.item.identity, number, buffer)
            if self._proven and not is_piece_of(self._proven[1], number, buffer):
                raise Rotted
            if not passes(number, buffer):
                raise Rotted

        if self.content is not None:
            buffer[:], self.content = self.content, None
        elif not self.parents:
            return False
        else:
            try:
                self.parents.ask(self.item.path, read, self.avoided)
            except NoPeer as nobody:
                self.require_origin(nobody)
                return False
        self.has_supplied = True
        return True

    def pass_on(self, number: int, piece: memoryview) -> None:
        if self.relay and self._form == "archive" and piece:
            self.relay.add(self.item.identity, number, piece)

    def require_origin(self, nobody: NoPeer) -> None:
        """A staged item's objects are not the origin's, which thus cannot stand in."""
        if isinstance(self.item, StagedItem):
            raise nobody.error

    def turn_to_origin(self, nobody: NoPeer) -> None:
        self.require_origin(nobody)
        self.parents, self.has_supplied, self.wants_files = None, False, False

    def correct(self, written: MutableMapping[int, str], scratch: Path) -> bool:
        """After a wrong hash, removes from `written` the pieces to fetch again, if a peer can tell.

        A parent passes on pieces before it has proven them, so it is at fault only if its finished
        record has the same wrong bytes.
        """
        assert self.parents
        if self._form == "archive":
            self.wants_files = True
            return False
        if self._proven:
            self.distrust(self._proven[0])
        while True:
            try:
                peer, entry = self._finished_entry(self.parents, scratch)
            except NoPeer as nobody:
                self._proven = None
                self.turn_to_origin(nobody)
                return False
            wrong = [n for n, found in written.items() if piece_hash_in(entry, n) != found]
            if entry.pieces and (wrong or not written):
                self._proven = peer, entry
                for number in wrong:
                    del written[number]
                return True
            self.distrust(peer)

    def distrust(self, peer: Peer) -> None:
        assert self.parents
        self.parents.blame(peer, self.item.path)
        self.avoided.add(peer)

    def _finished_entry(self, parents: Parents, scratch: Path) -> tuple[Peer, FileEntry]:
        peer, listing = parents.listing(self.item.identity, self.item.path, scratch, self.avoided)
        with closing(listing):
            return peer, next((one.entry for one in listing.members()), FileEntry("", "file"))


def read_small_files(parents: Parents, items: Iterable[Item]) -> dict[str, memoryview]:
    """The contents of those that are plain and small, by identity, many to a request."""
    spans = (
        Span(item.identity, item.path, 0, item.size)
        for item in items
        if isinstance(item.sink, Copy) and item.is_identifiable
        if item.size and item.size <= SMALL_BYTES
    )
    contents: dict[str, memoryview] = {}
    for batch in in_requests(spans):
        with suppress(NoPeer):
            _, found = parents.ask(batch[0].path, lambda peer: peer.spans(batch))  # noqa: B023
            contents |= {s.identity: one for s, one in zip(batch, found, strict=True) if one}
    return contents


def spans_of(identity: str, entry: FileEntry) -> Iterator[Span]:
    for offset in range(0, entry.size, PIECE_BYTES):
        yield Span(identity, entry.path, offset, min(PIECE_BYTES, entry.size - offset))


def in_requests(spans: Iterable[Span]) -> Iterator[Sequence[Span]]:
    batch: list[Span] = []
    size = 0
    for span in spans:
        if len(batch) == MOST_SPANS or size + span.length > PIECE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(span)
        size += span.length
    if batch:
        yield batch
