"""Brings one item into an attempt's folder, verified: from the source, or from its own place."""

import errno
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from pathlib import Path

from stagein.destination.readiness import entry_problem
from stagein.destination.records import EntryList, RecordHeader
from stagein.destination.work import Attempt
from stagein.errors import HashMismatch, SourceChanged
from stagein.model import SMALL_BYTES, Copy, Decompress, Digests, FileEntry, Item, Untar
from stagein.peers.feed import Feed
from stagein.peers.parents import NoPeer
from stagein.peers.protocol import Unpacked
from stagein.peers.staged import StagedItem, proof_at_peer
from stagein.runtime.retry import retry
from stagein.transfer import sinks
from stagein.transfer.context import TransferContext
from stagein.transfer.copying import copy
from stagein.transfer.digests import BadParts
from stagein.transfer.from_records import copy_from_records
from stagein.transfer.passes import Pass, UnhashedFault, Workers, check, convert
from stagein.transfer.resume import PieceLog
from stagein.transfer.reuse import LocalParts
from stagein.transfer.unpacking import Unpacking
from stagein.transfer.untar_log import StartOver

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


@dataclass
class Fetch:
    feed: Feed
    attempt: Attempt
    context: TransferContext
    on_progress: Callable[[int], None]
    local: LocalParts
    _progress: int = 0
    _passes: int = 0
    _mutex: threading.Lock = field(default_factory=threading.Lock)

    @property
    def item(self) -> Item:
        return self.feed.item

    def run(self) -> None:
        """Leaves the item's record in the attempt, or else nothing but what can be resumed."""
        item, attempt = self.item, self.attempt
        is_tarball = isinstance(item.sink, Untar)
        file = "" if is_tarball else attempt.place_for(item.path)
        try:
            log = PieceLog(attempt.piece_log if attempt.resumable and file else None, file)
            self._with_retries(file, log)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno == errno.EIO:
                attempt.resumable = False  # the page cache may hold what the disk does not
            self._advance(-self._progress)
            if is_tarball:
                attempt.resumable = os.path.exists(attempt.checkpoint)
            elif not attempt.resumable:
                Path(file).unlink(missing_ok=True)
            raise

    def _with_retries(self, file: str, log: PieceLog) -> None:
        """Fetches again what may have been damaged on its way.

        A fault is the data's own once it shows twice, or in bytes whose hash is right.
        """
        seen: list[str] = []

        def may_be_the_download(fault: Exception) -> bool:
            if isinstance(fault, Unpacked | StartOver):
                self.feed.wants_files |= isinstance(fault, Unpacked)
                self._advance(-self._progress)
                return True
            if isinstance(fault, BadParts):
                log.distrusted = fault.parts
                if self.local.drop(fault.parts):  # the old file has rotted; the source is untried
                    self._advance(-self._progress)
                    return True
            elif isinstance(fault, UnhashedFault):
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
        one = Pass(expected, self.context.proofs.of(expected), file, log, self.local)
        with closing(EntryList(self.attempt.folder)) as entries:
            self._sink(one, entries)
            header = _header_for(item, [part.digests for part in expected.objects], source.tag_name)
            verified_by = one.proof.verified_by(expected) or header.verified_by
            self.attempt.record(header._replace(verified_by=verified_by), entries)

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

    def _sink(self, one: Pass, entries: EntryList) -> None:
        item, notes, workers = self.item, self.attempt.notes, self._workers()
        if isinstance(item.sink, Untar):
            Unpacking(one, item.sink, self.feed, self.attempt, self.context, self._advance).run(
                entries
            )
        elif isinstance(item.sink, Copy):
            entries.add(copy(one, workers))
            sinks.set_execute_bits(item, one.file)
            if item.shard:
                workers.anywhere(partial(check, notes), one)
        else:
            entries.add(workers.anywhere(partial(convert, notes), one, item.disk_size or 0))

    def _workers(self) -> Workers:
        """Children know no peers and one mirror, so they have only the first pass."""
        feed, children = self.feed, self.context.children
        self._passes += 1
        is_large = (self.item.disk_size or 0) > SMALL_BYTES
        is_plain = self._passes == 1 and not (feed.parents or feed.relay)
        is_of_use = children and children.width and is_large and is_plain
        return Workers(feed, self.context, self._advance, children if is_of_use else None)

    def _advance(self, count: int) -> None:
        with self._mutex:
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
