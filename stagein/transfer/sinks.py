"""Where a stream ends: in a file as it is, or in a file that is made from it."""

import hashlib
import os
from contextlib import closing
from pathlib import Path

from stagein.archive.codecs import decompress
from stagein.destination.disk_space import DiskSpace
from stagein.errors import DataError
from stagein.hashing import new_hasher, piece_hash
from stagein.model import PIECE_BYTES, Chunks, Copy, CutSamples, Decompress, FileEntry, Item
from stagein.shards import cut_samples
from stagein.transfer.digests import BadParts, impostor_note, mismatch
from stagein.transfer.resume import PieceLog
from stagein.transfer.stream import SMALL_BYTES, Stream, TransferContext
from stagein.transfer.writer import FileWriter, write_file


def copy(stream: Stream, item: Item, file: Path, space: DiskSpace, log: PieceLog) -> FileEntry:
    with FileWriter(file, space, item.size, keep_cached=item.shard is not None) as writer:
        for piece in stream.pieces:
            if piece.data and not piece.on_disk:
                writer.write_piece(piece.number * PIECE_BYTES, piece.data)
                log.add(piece.number, piece.data)
        written = os.fstat(writer.descriptor)
    digests = (stream.digests.sha256, log.piece_hashes())
    return FileEntry(item.path, "file", written.st_size, written.st_mtime_ns, *digests)


def is_tiny(item: Item) -> bool:
    plain = isinstance(item.sink, Copy) and len(item.objects) == 1 and not item.shard
    hashes = [algorithm for algorithm, _ in item.objects[0].digests]
    return (
        plain
        and hashes == ["sha256"]
        and not item.joined_sha256
        and (item.size or 0) <= SMALL_BYTES
    )


def copy_tiny(item: Item, file: str, context: TransferContext) -> FileEntry:
    """Without a stream, which for thousands of tiny files would cost more than their bytes."""
    [stored] = item.objects
    content = memoryview(bytearray(stored.size or 0))
    if content:
        with closing(context.open(stored)) as reader:
            reader.read_into(0, content)
    if (sha256 := hashlib.sha256(content).hexdigest()) != stored.sha256:
        fault = mismatch(stored.name, "sha256", str(stored.sha256), sha256)
        raise BadParts(fault + impostor_note(content), [0])
    with FileWriter(file, context.space, None) as writer:
        writer.write(0, content)
        mtime_ns = os.fstat(writer.descriptor).st_mtime_ns
    pieces = piece_hash(content) if content else ""
    return FileEntry(item.path, "file", len(content), mtime_ns, sha256, pieces)


def cut(chunks: Chunks, item: Item, sink: CutSamples, file: Path, space: DiskSpace) -> FileEntry:
    kept = cut_samples(chunks, item.objects[0].name, sink)
    return write_file(file, item.path, kept, space, None, keep_cached=True)


def expand(chunks: Chunks, item: Item, sink: Decompress, file: Path, space: DiskSpace) -> FileEntry:
    name = item.objects[0].name
    expected = dict(sink.digests)
    hashers = {algorithm: new_hasher(algorithm) for algorithm in expected.keys() - {"sha256"}}

    def counted() -> Chunks:
        size = 0
        for chunk in decompress(chunks, sink.codec, name):
            size += len(chunk)
            if size > sink.size:
                raise _wrong_size(name, f"at least {size:,}", sink.size)
            for hasher in hashers.values():
                hasher.update(chunk)
            yield chunk
        if size != sink.size:
            raise _wrong_size(name, f"{size:,}", sink.size)

    entry = write_file(file, item.path, counted(), space, sink.size, keep_cached=True)
    for algorithm, digest in expected.items():
        found = hashers[algorithm].hexdigest() if algorithm in hashers else str(entry.sha256)
        if found != digest:
            raise DataError(mismatch(item.path, algorithm, digest, found))
    return entry


def _wrong_size(name: str, found: str, expected: int) -> DataError:
    return DataError(
        f"{name} decompresses to {found} bytes, but the index says {expected:,}. "
        "Upload the shard again, or mend the index."
    )
