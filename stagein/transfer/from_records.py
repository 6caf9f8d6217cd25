"""Copies the files that an archive gave a peer, and proves them against that peer's record.

The record's paths and links must pass the rules for an archive's members.
"""

import stat
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stagein.destination.records import EntryList, RecordHeader
from stagein.destination.work import Attempt
from stagein.errors import DataError
from stagein.hashing import Checksums, is_piece_of
from stagein.model import PIECE_BYTES, SMALL_BYTES, Decompress, FileEntry, Item, Untar
from stagein.paths import clean_path, printable
from stagein.peers.feed import Feed, in_requests, spans_of
from stagein.peers.parents import NoPeer, Parents
from stagein.peers.protocol import Listing, Member, Span
from stagein.peers.staged import StagedItem, proof_at_peer
from stagein.runtime.threads import parallel_map
from stagein.shards import check_shard
from stagein.transfer.context import TransferContext
from stagein.transfer.untar_index import open_index
from stagein.transfer.untar_rules import check_link, check_outside_top, place
from stagein.transfer.untar_tree import RefusedLater, TreeWriter
from stagein.transfer.unzip import read_range
from stagein.transfer.writer import write_file

_REQUESTS_AHEAD = 4
_MOST_SMALL_RANGES = 100  # from the origin; for more, the whole archive is quicker


class BadRecord(Exception):
    """A peer's record breaks the rules, or its files are not those that it names."""


def copy_from_records(
    feed: Feed, attempt: Attempt, context: TransferContext, on_progress: Callable[[int], None]
) -> None:
    """Leaves the item's record in the attempt. Raises NoPeer once none is left to try."""
    item, parents = feed.item, feed.parents
    assert parents
    while True:
        peer, listing = parents.listing(item.identity, item.path, attempt.folder, feed.avoided)
        with closing(listing), closing(EntryList(attempt.folder)) as entries:
            copy = _RecordCopy(item, listing, parents, context, on_progress)
            try:
                if isinstance(item.sink, Untar):
                    attempt.empty()
                    copy.into_tree(item.sink, attempt.data, entries)
                else:
                    (file := Path(attempt.place_for(item.path))).unlink(missing_ok=True)
                    copy.into_file(file, entries)
                    if item.shard:
                        check_shard(file, item.path, item.shard, attempt.notes, context.processes)
            except BadRecord as fault:
                if not parents.has_origin:
                    raise DataError(
                        f"{printable(item.path)} cannot be copied from {peer.url}: {fault}. "
                        "Nothing of it was kept. Stage that folder again."
                    ) from None
                feed.distrust(peer)
                continue
            proof, archive = (
                proof_at_peer(listing.header.verified_by),
                listing.header.archive_sha256,
            )
            header = RecordHeader(
                item.path, item.identity, "data", proof, int(time.time()), archive
            )
            attempt.record(header, entries)
            return


@dataclass
class _RecordCopy:
    item: Item
    listing: Listing
    parents: Parents
    context: TransferContext
    on_progress: Callable[[int], None]  # in the item's own bytes, which may be compressed
    _small_ranges: int = 0

    def into_tree(self, sink: Untar, root: Path, entries: EntryList) -> None:
        """Writes under `root`, which is empty and stands for the destination."""
        context = self.context
        try:
            with (
                open_index(root, entries) as index,
                closing(TreeWriter(root, context.space, index, context.processes)) as tree,
                closing(self.pieces()) as pieces,
            ):
                self._write_tree(sink, tree, pieces)
        except (ValueError, RefusedLater) as reason:
            raise BadRecord(f"a member of its record {reason}") from None
        self.require_match(entries)

    def into_file(self, file: Path, entries: EntryList) -> None:
        """For an item that was decompressed or cut. The manifest's word on the result counts."""
        item, size, stated = self.item, self.listing.header.size, {}
        if isinstance(item.sink, Decompress):
            size, stated = item.sink.size, dict(item.sink.digests)
        others = Checksums(stated.keys() - {"sha256"})
        with closing(self.pieces()) as pieces:
            entry = write_file(file, item.path, others.tee(pieces), self.context.space, size, True)
        found = others.digests() | {"sha256": entry.sha256}
        if others.size != size or not stated.items() <= found.items():
            raise BadRecord("it is not what the manifest describes")
        entries.add(entry)
        self.require_match(entries)

    def require_match(self, entries: EntryList) -> None:
        if entries.digest != self.listing.header.digest:
            raise BadRecord("its files are not those of its record")

    def pieces(self) -> Generator[memoryview, None, None]:
        """The pieces of the members that have bytes of their own, in order. Raises NoPeer."""
        entries: dict[str, FileEntry] = {}  # of the spans that are under way

        def spans() -> Iterator[Span]:
            for entry, _, hard_link_to in self.listing.members():
                if entry.kind == "file" and entry.size and hard_link_to is None:
                    entries[entry.path] = entry
                    yield from spans_of(self.item.identity, entry)

        def read(batch: Sequence[Span]) -> list[tuple[Span, memoryview | NoPeer]]:
            return list(zip(batch, self.parents.spans(batch), strict=True))

        batches = parallel_map(read, in_requests(spans()), _REQUESTS_AHEAD, _REQUESTS_AHEAD)
        with closing(batches):
            for batch in batches:
                self.context.checkpoint()
                for span, content in batch:
                    if (entry := entries.get(span.path)) is None:
                        raise BadRecord("it names a file twice")
                    if span.offset + span.length == entry.size:
                        del entries[span.path]
                    if isinstance(content, NoPeer):
                        yield self._from_origin(entry, span, content)
                    else:
                        yield content
                share = sum(span.length for span, _ in batch) / max(1, self.listing.header.size)
                self.on_progress(int(share * (self.item.size or 0)))

    def _from_origin(self, entry: FileEntry, span: Span, nobody: NoPeer) -> memoryview:
        """A member of a plain tarball lies in it as it is, so one range of that will do."""
        self._small_ranges += span.length < SMALL_BYTES
        is_worth_it = self._small_ranges <= _MOST_SMALL_RANGES
        if is_worth_it and entry.offset is not None and not isinstance(self.item, StagedItem):
            start = entry.offset + span.offset
            objects = self.item.objects
            content = memoryview(read_range(self.context.open, objects, start, span.length))
            if is_piece_of(entry, span.offset // PIECE_BYTES, content):
                return content
        raise nobody

    def _write_tree(self, sink: Untar, tree: TreeWriter, pieces: Iterator[memoryview]) -> None:
        folder, now_ns = place("", sink.extract_to), time.time_ns()
        top = place(folder, sink.top or "")
        links: list[Member] = []

        def mtime_of(entry: FileEntry) -> int:
            return entry.mtime_ns if self.context.keep_mtimes else now_ns

        for member in self.listing.members():
            entry, path, mode = member.entry, member.entry.path, (member.mode or 0) & 0o777
            if not path or clean_path(path) != path:
                raise ValueError(f"has the odd path {printable(path)!r}")
            if top and not path.startswith(f"{top}/"):
                check_outside_top(path, entry.kind == "folder", top)
            if entry.kind == "folder":
                tree.folder(path, mtime_of(entry), is_member=True)
                tree.index.describe_folder(path, mode, mtime_of(entry) or now_ns)
            elif entry.kind == "link" or member.hard_link_to is not None:
                links.append(member)
            else:
                self._write_file(tree, entry, mode | stat.S_IRUSR, mtime_of(entry), pieces)
        tree.drain()
        for entry, _, hard_link_to in links:  # last, when every real folder is known
            if hard_link_to is None:
                check_link(entry.path, entry.link_target or "", tree.index.has_folder)
                tree.link(entry.path, entry.link_target or "", mtime_of(entry))
            elif (original := tree.index.find(hard_link_to)) and original.kind == "file":
                tree.hard_link(entry.path, original)
        tree.finish()

    def _write_file(
        self,
        tree: TreeWriter,
        entry: FileEntry,
        mode: int,
        mtime_ns: int,
        rest: Iterator[memoryview],
    ) -> None:
        pieces = islice(rest, -(-entry.size // PIECE_BYTES))

        def write(file: str) -> FileEntry:
            written = write_file(file, entry.path, pieces, tree.space, entry.size)
            return written._replace(offset=entry.offset)

        if entry.size <= SMALL_BYTES:
            tree.small_file((entry.path, b"".join(pieces), mode, mtime_ns, entry.offset))
        else:
            tree.large_file(entry.path, write, mode, mtime_ns)
