"""Cutting a partial shard from the start of a whole one, as it arrives."""

from stagein.archive import codecs, tar
from stagein.archive.headers import BLOCK
from stagein.formats.shard import damaged
from stagein.formats.webdataset.tar_samples import split_name
from stagein.model import Chunks, CutSamples

_RECORD_BYTES = 20 * BLOCK  # tar and tarfile pad an archive to a multiple of this


def cut_samples(chunks: Chunks, name: str, sink: CutSamples) -> Chunks:
    """The tar's bytes up to sample `sink.samples`, then an end marker. Reads all of `chunks`."""
    codec, chunks = codecs.sniff(chunks)
    held = bytearray()  # what the tar reader has read, until it is known to be part of the result
    count = end = passed_on = 0

    def holding(stream: Chunks) -> Chunks:
        for chunk in stream:
            if count <= sink.samples:
                held.extend(chunk)
            yield chunk

    def pass_on() -> Chunks:
        nonlocal passed_on
        if piece := bytes(held[: end - passed_on]):
            del held[: len(piece)]
            passed_on += len(piece)
            yield piece

    chunks = codecs.decompress(chunks, codec, name) if codec else chunks
    members, key = tar.TarStream(holding(chunks), name, stop_at_end=True), None
    for member in members:
        if member.kind == "file" and (parts := split_name(member.name)) and parts[0] != key:
            count, key = count + 1, parts[0]
        if count <= sink.samples:
            end = member.end_offset
            for _ in members.data():
                yield from pass_on()
            yield from pass_on()
    for _ in chunks:  # its hash covers the rest too
        pass
    if count < sink.samples or sink.source_samples not in (None, count):
        stated = max(sink.samples, sink.source_samples or 0)
        raise damaged(name, f"is cut from {count:,} samples, but the manifest says {stated:,}")
    yield from pass_on()
    yield tar.END_MARKER + bytes(-(end + len(tar.END_MARKER)) % _RECORD_BYTES)
