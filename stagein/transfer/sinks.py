"""Where a stream ends: in a file as it is, or in a file that is made from it."""

import os
from contextlib import closing
from pathlib import Path

from stagein.archive.codecs import decompress
from stagein.destination.disk_space import DiskSpace
from stagein.errors import DataError
from stagein.formats.webdataset.cut import cut_samples
from stagein.hashing import Checksums, entry_of_bytes, new_hasher
from stagein.model import (
    SMALL_BYTES,
    Chunks,
    Copy,
    CutSamples,
    Decompress,
    Digests,
    FileEntry,
    Item,
)
from stagein.peers.feed import Feed
from stagein.transfer.context import TransferContext
from stagein.transfer.digests import BadParts, impostor_note, mismatch, require_data
from stagein.transfer.writer import FileWriter, write_file


def set_execute_bits(item: Item, file: Path | str) -> None:
    """Lets those who may read an executable item's file also run it."""
    if item.executable:
        mode = os.stat(file).st_mode
        if (wanted := mode | (mode & 0o444) >> 2) != mode:
            os.chmod(file, wanted)


def is_tiny(item: Item) -> bool:
    stored, *others = item.objects
    is_join = others or item.joined_sha256 or item.joined_digests
    is_plain = isinstance(item.sink, Copy) and not (is_join or item.shard)
    return (
        is_plain and bool(stored.digests or stored.is_listed) and (stored.size or 0) <= SMALL_BYTES
    )


def copy_tiny(feed: Feed, file: str, context: TransferContext) -> tuple[FileEntry, Digests]:
    """Copies without a stream, which for tiny files would cost more than their bytes.

    Also returns the digests that proved it.
    """
    item = feed.item
    [stored] = item.objects
    content = memoryview(bytearray(stored.size or 0))
    if content and not feed.read_into(0, content):
        with closing(context.open(stored)) as reader:
            reader.read_into(0, content)
    digests = stored.digests or context.source.stated_digests(stored)
    entry = entry_of_bytes(item.path, content, 0)
    for algorithm, expected in digests:
        if algorithm == "sha256":
            found = str(entry.sha256)
        else:
            (hasher := new_hasher(algorithm, len(content))).update(content)
            found = hasher.hexdigest()
        if found != expected:
            fault = mismatch(stored.name, algorithm, expected, found, stored.is_listed)
            raise BadParts(fault + impostor_note(content), [0])
    require_data(item, content, context.source)
    with FileWriter(file, context.space, None) as writer:
        writer.write(0, content)
        return entry._replace(mtime_ns=os.fstat(writer.descriptor).st_mtime_ns), digests


def cut(chunks: Chunks, item: Item, sink: CutSamples, file: Path, space: DiskSpace) -> FileEntry:
    kept = cut_samples(chunks, item.objects[0].name, sink)
    return write_file(file, item.path, kept, space, None, keep_cached=True)


def expand(chunks: Chunks, item: Item, sink: Decompress, file: Path, space: DiskSpace) -> FileEntry:
    name, others = item.objects[0].name, Checksums(dict(sink.digests).keys() - {"sha256"})

    def wrong_size(found: str) -> DataError:
        return DataError(
            f"{name} decompresses to {found} bytes, but the index says {sink.size:,}. "
            "Upload the shard again, or correct the index."
        )

    def bounded() -> Chunks:
        for chunk in others.tee(decompress(chunks, sink.codec, name)):
            if others.size > sink.size:
                raise wrong_size(f"at least {others.size:,}")
            yield chunk

    entry = write_file(file, item.path, bounded(), space, sink.size, keep_cached=True)
    if entry.size != sink.size:
        raise wrong_size(f"{entry.size:,}")
    for algorithm, digest in sink.digests:
        if (found := others.digests().get(algorithm, str(entry.sha256))) != digest:
            raise DataError(mismatch(item.path, algorithm, digest, found))
    return entry
