"""Where a stream ends: in a file as it is, or in a file that is made from it."""

import os
from pathlib import Path

from stagein.archive.codecs import decompress
from stagein.destination.room import Room
from stagein.errors import DataError
from stagein.hashing import new_hasher
from stagein.model import PIECE_BYTES, Chunks, CutSamples, Decompress, FileEntry, Item
from stagein.shards import cut_samples
from stagein.transfer.digests import mismatch
from stagein.transfer.resume import PieceLog
from stagein.transfer.stream import Stream
from stagein.transfer.writer import FileWriter, write_file


def copy(stream: Stream, item: Item, file: Path, room: Room, log: PieceLog) -> FileEntry:
    with FileWriter(file, room, item.size, keep_cached=item.shard is not None) as writer:
        for piece in stream.pieces:
            if piece.data and not piece.on_disk:
                writer.write_piece(piece.number * PIECE_BYTES, piece.data)
                log.add(piece.number, piece.data)
        written = os.fstat(writer.descriptor)
    digests = (stream.digests.sha256, log.piece_hashes())
    return FileEntry(item.path, "file", written.st_size, written.st_mtime_ns, *digests)


def cut(chunks: Chunks, item: Item, sink: CutSamples, file: Path, room: Room) -> FileEntry:
    kept = cut_samples(chunks, item.objects[0].name, sink)
    return write_file(file, item.path, kept, room, None, keep_cached=True)


def expand(chunks: Chunks, item: Item, sink: Decompress, file: Path, room: Room) -> FileEntry:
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

    entry = write_file(file, item.path, counted(), room, sink.size, keep_cached=True)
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
