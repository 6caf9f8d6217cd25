"""One pass over an item, or over a slice of it. It can be pickled, for a child process."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from stagein.errors import DataError, SourceError
from stagein.hashing import chunks_of
from stagein.impostors import PEEK_BYTES
from stagein.model import CutSamples, Decompress, FileEntry, Item
from stagein.peers.feed import Feed
from stagein.shards import check_shard
from stagein.transfer import sinks
from stagein.transfer.context import Children, NotDone, OnProgress, TransferContext
from stagein.transfer.digests import Impostor, StreamDigests, impostor_note
from stagein.transfer.piece_reader import BadPiece, PieceReader
from stagein.transfer.proof import Proof
from stagein.transfer.resume import PieceLog
from stagein.transfer.reuse import LocalParts
from stagein.transfer.stream import Stream

Result = TypeVar("Result")


class UnhashedFault(DataError):
    """A sink's error on bytes that have no hash: a damaged download would look the same."""


@dataclass(frozen=True)
class Pass:
    item: Item  # with all the digests that it must pass
    proof: Proof
    file: str
    log: PieceLog
    local: LocalParts

    def reader(self, feed: Feed, context: TransferContext) -> PieceReader:
        return PieceReader(feed, context, self.proof, self.log, self.local)

    @contextmanager
    def stream(
        self,
        feed: Feed,
        context: TransferContext,
        advance: OnProgress,
        parts: range | None = None,
        reader: PieceReader | None = None,
        first_piece: int = 0,
    ) -> Iterator[Stream]:
        """For a sink. The block ends well only if the whole stream has passed its hashes."""
        digests = StreamDigests(self.item, self.proof, parts)
        reader = reader or self.reader(feed, context)
        with closing(Stream(reader, digests, advance, first_piece)) as stream:
            try:
                yield stream
            except Impostor:
                raise
            except DataError as fault:
                if not self.item.is_hashed:
                    raise UnhashedFault(f"{fault}{digests.impostor(0)}") from None
                # A damaged download breaks a sink before its hash is known.
                for _ in () if self.proof.pieces else stream.pieces:
                    pass
                raise
            stream.finish()


# What a pass is for. It is a module's function, or a partial of one.
Task = Callable[[Pass, Feed, TransferContext, OnProgress], Result]


@dataclass(frozen=True)
class Workers:
    """Who does the tasks of one pass: a child if there is one, and else this process."""

    feed: Feed
    context: TransferContext
    advance: OnProgress
    children: Children | None

    def here(self, task: Task[Result], one: Pass) -> Result:
        return task(one, self.feed, self.context, self.advance)

    def in_child(self, task: Task[Result], one: Pass, room: int = 0) -> Result:
        if not self.children:
            raise NotDone
        return self.children.do(partial(_in_child, task, one), self.advance, room)

    def anywhere(self, task: Task[Result], one: Pass, room: int = 0) -> Result:
        if self.children:
            try:
                return self.in_child(task, one, room)
            except (NotDone, DataError) as failure:
                one.log.read()  # the next try keeps what the child wrote
                if isinstance(failure, DataError):
                    raise
        return self.here(task, one)


def _in_child(
    task: Task[Result], one: Pass, context: TransferContext, advance: OnProgress
) -> Result:
    try:
        return task(one, Feed(one.item), context, advance)
    except BadPiece as fault:
        raise SourceError(str(fault)) from None  # so the run's own try turns to another mirror


def convert(
    notes: Path, one: Pass, feed: Feed, context: TransferContext, advance: OnProgress
) -> FileEntry:
    """Makes a file from the stream, and checks it if it is a shard."""
    item, file = one.item, Path(one.file)
    with one.stream(feed, context, advance) as stream:
        file.unlink(missing_ok=True)
        if isinstance(item.sink, Decompress):
            entry = sinks.expand(stream.chunks(), item, item.sink, file, context.space)
        else:
            assert isinstance(item.sink, CutSamples)
            entry = sinks.cut(stream.chunks(), item, item.sink, file, context.space)
    check(notes, one, feed, context, advance)
    return entry


def check(notes: Path, one: Pass, _feed: Feed, context: TransferContext, _: OnProgress) -> None:
    """Checks the structure of a written shard."""
    if spec := one.item.shard:
        try:
            check_shard(Path(one.file), one.item.path, spec, notes, context.processes)
        except DataError as fault:
            if one.item.is_hashed:
                raise
            head = bytes(next(chunks_of(one.file, most=PEEK_BYTES), b""))
            raise UnhashedFault(f"{fault}{impostor_note(head)}") from None
