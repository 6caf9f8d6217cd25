"""Brings one item into an attempt's folder, verified, and fetches again what came damaged."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from stagein.destination.records import EntryList, RecordHeader
from stagein.destination.work import Attempt
from stagein.errors import DataError, HashMismatch, SourceChanged, StageinError
from stagein.model import CutSamples, Decompress, Item, Untar
from stagein.shards import check_shard
from stagein.transfer import sinks
from stagein.transfer.digests import BadParts
from stagein.transfer.resume import PieceLog
from stagein.transfer.stream import Link, Stream
from stagein.transfer.untar import extract

MOST_PASSES = 4


def header_for(item: Item) -> RecordHeader:
    archive = item.sha256 if isinstance(item.sink, Untar) else None
    return RecordHeader(item.path, item.identity, "data", _proof(item), int(time.time()), archive)


def _proof(item: Item) -> str:
    algorithms = {algorithm for part in item.objects for algorithm, _ in part.digests}
    if isinstance(item.sink, Decompress):
        algorithms.update(algorithm for algorithm, _ in item.sink.digests)
    if item.sha256 or "sha256" in algorithms:
        return "sha256"
    return min(algorithms, default="count" if item.shard else "size")


class _InDoubt(Exception):
    """A sink's error on bytes that have no hash: a damaged download would look the same."""

    def __init__(self, fault: DataError) -> None:
        self.fault = fault


@dataclass
class Fetch:
    item: Item
    attempt: Attempt
    link: Link
    on_progress: Callable[[int], None]
    _progress: int = 0

    def run(self) -> None:
        """Leaves the item's record in the attempt, or else nothing but resumable pieces."""
        item, attempt = self.item, self.attempt
        is_tarball = isinstance(item.sink, Untar)
        file = "" if is_tarball else attempt.place_for(item.path)
        try:
            with closing(PieceLog(attempt.piece_log if attempt.resumable else None, file)) as log:
                self._until_sure(file, log)
        except BaseException:
            self._advance(-self._progress)
            if not attempt.resumable and not is_tarball:
                Path(file).unlink(missing_ok=True)
            raise

    def _until_sure(self, file: str, log: PieceLog) -> None:
        """A fault is the data's own once it shows twice, or in bytes whose hash is right."""
        seen: list[str] = []
        fault: StageinError
        while True:
            try:
                return self._one_pass(file, log)
            except BadParts as bad:
                fault, log.distrusted = bad, bad.parts
            except _InDoubt as doubt:
                fault, log.distrusted = doubt.fault, range(len(self.item.objects))
            except SourceChanged as change:
                if not self.item.is_hashed:
                    raise
                fault = change
            is_sure = str(fault) in seen or len(seen) + 1 >= MOST_PASSES
            if is_sure and not self._switch_copies(fault):
                raise _final(fault, len(seen) + 1)
            seen.append(str(fault))
            self._advance(-self._progress)

    def _switch_copies(self, fault: StageinError) -> bool:
        """Only a hash can show that another mirror's copy is the same data."""
        parts = fault.parts if isinstance(fault, BadParts) else ()
        names = [self.item.objects[part].name for part in parts]
        return bool(names) and all(map(self.link.source.switch_copy, names))

    def _one_pass(self, file: str, log: PieceLog) -> None:
        with closing(EntryList(self.attempt.folder)) as entries:
            if sinks.is_tiny(self.item):
                entries.add(sinks.copy_tiny(self.item, file, self.link))
                self._advance(self.item.size or 0)
            else:
                self._stream(Path(file), log, entries)
            self.attempt.record(header_for(self.item), entries)

    def _stream(self, file: Path, log: PieceLog, entries: EntryList) -> None:
        with closing(Stream(self.item, self.link, self._advance, log)) as stream:
            try:
                self._sink(stream, file, log, entries)
            except DataError as fault:
                if not self.item.is_hashed:
                    raise _InDoubt(DataError(f"{fault}{stream.digests.impostor(0)}")) from None
                for _ in stream.pieces:  # a damaged download breaks a sink before its hash is known
                    pass
                raise

    def _sink(self, stream: Stream, file: Path, log: PieceLog, entries: EntryList) -> None:
        item, room, processes = self.item, self.link.room, self.link.processes
        chunks = (piece.data for piece in stream.pieces if piece.data)
        if isinstance(item.sink, Untar):
            self.attempt.empty()
            root, pulse = self.attempt.data, self.link.checkpoint
            extract(
                chunks, item.path, item.sink, root, room, entries, pulse=pulse, processes=processes
            )
        elif isinstance(item.sink, Decompress):
            file.unlink(missing_ok=True)
            entries.add(sinks.expand(chunks, item, item.sink, file, room))
        elif isinstance(item.sink, CutSamples):
            file.unlink(missing_ok=True)
            entries.add(sinks.cut(chunks, item, item.sink, file, room))
        else:
            entries.add(sinks.copy(stream, item, file, room, log))
        stream.finish()
        if item.shard:
            check_shard(file, item.path, item.shard, self.attempt.notes, processes)

    def _advance(self, count: int) -> None:
        self._progress += count
        self.on_progress(count)


def _final(fault: StageinError, passes: int) -> StageinError:
    if isinstance(fault, BadParts):
        return HashMismatch(
            f"{fault} It was wrong in {passes} tries, so the source's copy is damaged, or has "
            "changed since the manifest was written. Upload it again, or name another copy with "
            "--from."
        )
    return fault
