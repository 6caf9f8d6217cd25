"""Cutting a partial shard from the start of a whole one, as it arrives."""

import sys

from stagein.archive import codecs, tar
from stagein.archive.headers import BLOCK
from stagein.model import Chunks, CutSamples
from stagein.shards.files import damaged, split_name

_RECORD_BYTES = 20 * BLOCK  # tar and tarfile pad an archive to a multiple of this


def cut_samples(chunks: Chunks, name: str, sink: CutSamples) -> Chunks:
    """The tar's bytes up to sample `sink.samples`, then an end marker. Reads all of `chunks`."""
    codec, chunks = codecs.sniff(chunks)
    lookback = _Lookback(codecs.decompress(chunks, codec, name) if codec else chunks)
    members = tar.TarStream(lookback.chunks, name, stop_at_end=True)
    count, key, end = 0, None, 0
    for member in members:
        if member.kind == "file" and (parts := split_name(member.name)) and parts[0] != key:
            count, key = count + 1, parts[0]
        if count > sink.samples:
            lookback.limit = end
            continue
        end = member.end_offset
        for _ in members.data():
            yield from lookback.take(end)
        yield from lookback.take(end)
    lookback.limit = end
    for _ in lookback.chunks:  # its hash covers the rest too
        pass
    if count < sink.samples or sink.source_samples not in (None, count):
        stated = max(sink.samples, sink.source_samples or 0)
        raise damaged(name, f"is cut from {count:,} samples, but the manifest says {stated:,}")
    yield from lookback.take(end)
    yield tar.END_MARKER + bytes(-(end + len(tar.END_MARKER)) % _RECORD_BYTES)


class _Lookback:
    """Keeps what the tar reader has read, until it is known to be part of the result."""

    def __init__(self, chunks: Chunks) -> None:
        self.limit = sys.maxsize  # nothing after this offset is wanted
        self.chunks = self._kept(chunks)
        self._held = bytearray()
        self._taken = 0

    def take(self, end: int) -> Chunks:
        if piece := bytes(self._held[: end - self._taken]):
            del self._held[: len(piece)]
            self._taken += len(piece)
            yield piece

    def _kept(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            if self._taken + len(self._held) < self.limit:
                self._held += chunk
            yield chunk
