"""The hashes of objects where they lie, read as `sync` reads them and then dropped."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from stagein.destination.disk_space import DiskSpace
from stagein.errors import HashMismatch
from stagein.hashing import PIECE_DIGESTS, Checksums
from stagein.model import PIECE_BYTES, SMALL_BYTES, Item
from stagein.packing.log import LogEntry, PackLog
from stagein.peers.feed import Feed
from stagein.progress import Tally, current_progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.retry import retry
from stagein.runtime.threads import io_threads, parallel_map
from stagein.sources import ReadPolicy, open_source, redact
from stagein.spool import Spool, sorted_spool
from stagein.transfer.context import TransferContext
from stagein.transfer.digests import BadParts, StreamDigests
from stagein.transfer.piece_reader import PieceReader
from stagein.transfer.stream import Stream
from stagein.transfer.window import Window


def hashes_of_each(
    items: Sequence[Item], data_url: str, policy: ReadPolicy, log: PackLog, tally: Tally
) -> Sequence[LogEntry]:
    """In their order. What `log` knows of an unchanged object is taken; all else is added to it."""

    def is_logged(item: Item, stamp: str) -> bool:
        if not ((tag := item.objects[0].tag) and log.has(item.path, stamp, tag)):
            return False
        return (item.size or 0) <= PIECE_BYTES or bool(log.objects[item.path].pieces)

    def rank(stamped: tuple[Item, str]) -> int:
        """One file's hash cannot be hurried. Small ones keep their order, which is the disk's."""
        return -size if (size := stamped[0].size or 0) > SMALL_BYTES else 0

    stamped = ((item, _stamp(item, data_url, policy)) for item in items)
    unread = sorted_spool((each for each in stamped if not is_logged(*each)), rank)
    current_progress().start("read", sum(item.size or 0 for item, _ in unread))
    source = open_source([data_url], replace(policy, on_bytes=tally.add))
    with closing(source), closing(Window()) as window:
        context = TransferContext(source, window, DiskSpace(Path()), raise_if_cancelled)

        def add_to_log(stamped: tuple[Item, str]) -> None:
            item, stamp = stamped
            try:
                sha256, pieces = retry(
                    lambda: _hashes(item, context), [0], lambda e: type(e) is BadParts
                )
            except BadParts as fault:
                raise HashMismatch(f"{fault} It is damaged there. Upload it again.") from None
            tag = item.objects[0].tag or ""
            log.add([LogEntry(item.path, stamp, tag, sha256, pieces=pieces)])

        for _ in parallel_map(add_to_log, unread, io_threads(), ahead=1000):
            pass
    return Spool(log.objects[item.path] for item in items)


def _stamp(item: Item, data_url: str, policy: ReadPolicy) -> str:
    """With the tag, it tells one version of an object, and whether that was judged to be data."""
    return f"{redact(data_url)}:{item.size}:{'taken' if policy.allow_damage else 'judged'}"


def _hashes(item: Item, context: TransferContext) -> tuple[str, str]:
    """Its sha256, and its piece digests if it has several pieces.

    Also checks the store's own checksum, so that a damaged download is never vouched for.
    """
    [stored] = item.objects
    if not stored.digests:
        stored = replace(stored, digests=context.source.stated_digests(stored), is_listed=True)
    digests = StreamDigests(replace(item, objects=(stored,)))
    listed = Checksums([PIECE_DIGESTS] if (item.size or 0) > PIECE_BYTES else [])
    digests.updaters.append(lambda piece: listed.update(piece.data))
    with closing(Stream(PieceReader(Feed(item), context), digests, lambda _: None)) as stream:
        stream.finish()
    return str(digests.sha256), listed.digests().get(PIECE_DIGESTS, "")
