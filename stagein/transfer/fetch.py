"""Brings one item into an attempt's folder, verified: from the source, or from its own place."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path

from stagein.destination.readiness import entry_problem
from stagein.destination.records import EntryList, RecordHeader
from stagein.destination.work import Attempt
from stagein.errors import DataError, HashMismatch, SourceChanged
from stagein.model import CutSamples, Decompress, Digests, FileEntry, Item, Untar
from stagein.peers.feed import Feed
from stagein.peers.parents import NoPeer
from stagein.peers.protocol import Unpacked
from stagein.peers.staged import StagedItem, proof_at_peer
from stagein.runtime.retry import retry
from stagein.shards import check_shard
from stagein.transfer import sinks
from stagein.transfer.digests import BadParts, StreamDigests
from stagein.transfer.from_records import copy_from_records
from stagein.transfer.resume import PieceLog
from stagein.transfer.reuse import LocalParts
from stagein.transfer.stream import Stream, TransferContext
from stagein.transfer.untar import extract
from stagein.transfer.unzip import read_range

MOST_PASSES = 4


def _header_for(item: Item, proofs: Sequence[Digests] = (), tag_name: str = "") -> RecordHeader:
    """`proofs` has the digests that each part passed, if they are more than the manifest's."""
    if isinstance(item, StagedItem):
        proof, archive = proof_at_peer(item.header.verified_by), item.header.archive_sha256
        return RecordHeader(item.path, item.identity, "data", proof, int(time.time()), archive)
    proofs = proofs or [part.digests for part in item.objects]
    algorithms = {algorithm for digests in proofs for algorithm, _ in digests if all(proofs)}
    if isinstance(item.sink, Decompress):
        algorithms.update(algorithm for algorithm, _ in item.sink.digests)
    if item.sha256 or "sha256" in algorithms:
        proof = "sha256"
    elif algorithms or not all(part.is_listed and part.tag for part in item.objects):
        proof = min(algorithms, default="count" if item.shard else "size")
    else:
        proof = f"size+{tag_name}"
    archive = item.sha256 if isinstance(item.sink, Untar) else None
    return RecordHeader(item.path, item.identity, "data", proof, int(time.time()), archive)


class _UnhashedFault(DataError):
    """A sink's error on bytes that have no hash: a damaged download would look the same."""


@dataclass
class Fetch:
    feed: Feed
    attempt: Attempt
    context: TransferContext
    on_progress: Callable[[int], None]
    local: LocalParts
    _progress: int = 0

    @property
    def item(self) -> Item:
        return self.feed.item

    def run(self) -> None:
        """Leaves the item's record in the attempt, or else nothing but resumable pieces."""
        item, attempt = self.item, self.attempt
        is_tarball = isinstance(item.sink, Untar)
        file = "" if is_tarball else attempt.place_for(item.path)
        try:
            with closing(PieceLog(attempt.piece_log if attempt.resumable else None, file)) as log:
                self._with_retries(file, log)
        except BaseException:
            self._advance(-self._progress)
            if not attempt.resumable and not is_tarball:
                Path(file).unlink(missing_ok=True)
            raise

    def _with_retries(self, file: str, log: PieceLog) -> None:
        """Fetches again what may have been damaged on its way.

        A fault is the data's own once it shows twice, or in bytes whose hash is right.
        """
        seen: list[str] = []

        def may_be_the_download(fault: Exception) -> bool:
            if isinstance(fault, Unpacked):
                self.feed.wants_files = True
                self._advance(-self._progress)
                return True
            if isinstance(fault, BadParts):
                log.distrusted = fault.parts
                if self.local.drop(fault.parts):  # the old file has rotted; the source is untried
                    self._advance(-self._progress)
                    return True
            elif isinstance(fault, _UnhashedFault):
                log.distrusted = range(len(self.item.objects))
            elif not (isinstance(fault, SourceChanged) and self.item.is_hashed):
                return False
            if self.feed.has_supplied and not isinstance(fault, SourceChanged):
                if self.feed.correct(log.hashes, self.attempt.folder):
                    log.distrusted = ()
                self._advance(-self._progress)
                return True
            is_sure = str(fault) in seen or len(seen) + 1 >= MOST_PASSES
            seen.append(str(fault))
            self._advance(-self._progress)
            return not is_sure or self._switch_copies(fault)

        try:
            retry(lambda: self._one_pass(file, log), repeat(0), may_be_the_download)
        except BadParts as fault:
            raise HashMismatch(
                f"{fault} It was wrong in {len(seen)} tries, so the source's copy is damaged, or "
                "has changed since the manifest was written. Upload it again, or name another "
                "copy with --from."
            ) from None

    def _switch_copies(self, fault: Exception) -> bool:
        """Turns to another mirror for the bad parts, whose hashes will judge its copies."""
        parts = fault.parts if isinstance(fault, BadParts) else ()
        names = [self.item.objects[part].name for part in parts]
        return bool(names) and all(map(self.context.source.switch_copy, names))

    def _one_pass(self, file: str, log: PieceLog) -> None:
        item, source, feed = self.item, self.context.source, self.feed
        if feed.wants_files and self._copy_from_records():
            return
        if sinks.is_tiny(item) and not self.local:
            entry, digests = sinks.copy_tiny(feed, file, self.context)
            sinks.set_execute_bits(item, file)
            self._advance(entry.size)
            self.attempt.record_files(_header_for(item, [digests], source.tag_name), [entry])
            return
        expected = self._with_stated_digests()
        hashes = StreamDigests(expected)
        with (
            closing(EntryList(self.attempt.folder)) as entries,
            closing(Stream(feed, hashes, self.context, self._advance, log, self.local)) as stream,
        ):
            try:
                self._sink(stream, Path(file), log, entries)
            except DataError as fault:
                if not expected.is_hashed:
                    raise _UnhashedFault(f"{fault}{stream.digests.impostor(0)}") from None
                for _ in stream.pieces:  # a damaged download breaks a sink before its hash is known
                    pass
                raise
            proofs = [part.digests for part in expected.objects]
            self.attempt.record(_header_for(item, proofs, source.tag_name), entries)

    def _copy_from_records(self) -> bool:
        """False if no peer can give the item's files, so that the origin is next."""
        try:
            copy_from_records(self.feed, self.attempt, self.context, self._advance)
        except NoPeer as nobody:
            self.feed.turn_to_origin(nobody)
            self._advance(-self._progress)
            return False
        self._advance((self.item.size or 0) - self._progress)
        return True

    def _with_stated_digests(self) -> Item:
        """The item with the checksums of its store, which its identity does without."""
        stated = self.context.source.stated_digests
        parts = (
            replace(part, digests=stated(part)) if part.is_listed and not part.digests else part
            for part in self.item.objects
        )
        return replace(self.item, objects=tuple(parts))

    def _sink(self, stream: Stream, file: Path, log: PieceLog, entries: EntryList) -> None:
        item, space, processes = self.item, self.context.space, self.context.processes
        chunks = (piece.data for piece in stream.pieces if piece.data)
        if isinstance(item.sink, Untar):
            self.attempt.empty()
            how = self.context.checkpoint, processes, self.context.keep_mtimes
            ranges = partial(read_range, self.context.open, item.objects), item.size or 0
            extract(chunks, item.path, item.sink, self.attempt.data, space, entries, *how, ranges)
        elif isinstance(item.sink, Decompress):
            file.unlink(missing_ok=True)
            entries.add(sinks.expand(chunks, item, item.sink, file, space))
        elif isinstance(item.sink, CutSamples):
            file.unlink(missing_ok=True)
            entries.add(sinks.cut(chunks, item, item.sink, file, space))
        else:
            entries.add(sinks.copy(stream, item, file, space, log))
            sinks.set_execute_bits(item, file)
        stream.finish()
        if item.shard:
            check_shard(file, item.path, item.shard, self.attempt.notes, processes)

    def _advance(self, count: int) -> None:
        self._progress += count
        self.on_progress(count)


def adopt(item: Item, entry: FileEntry, root: Path, attempt: Attempt) -> bool:
    """Links a verified file into the work area, so that it need not be fetched.

    Returns False if it has changed since.
    """
    file = Path(attempt.place_for(item.path))
    with suppress(OSError):
        os.link(root / item.path, file, follow_symlinks=False)
    if entry_problem(attempt.data, entry):
        file.unlink(missing_ok=True)
        return False
    sinks.set_execute_bits(item, file)
    attempt.record_files(_header_for(item), [entry])
    return True
