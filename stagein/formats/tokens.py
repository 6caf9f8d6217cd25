"""Token streams: X.bin, whose documents have the lengths in X.doc_lengths.npy.

find: each file of lengths that has its stream beside it
scan: the lengths must add up to the stream's size, at 1, 2, 4 or 8 bytes for a token
rows: each document's offset and tokens, read again as a stream
"""

import math
import os
import re
from collections.abc import Container, Iterator
from typing import IO, TYPE_CHECKING

from stagein.errors import DataError
from stagein.formats.interface import Format
from stagein.formats.names import natural_order
from stagein.formats.search import Search
from stagein.formats.shard import Misfit, Scan, Shard, damaged
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.spool import sorted_spool

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

STREAM_ENDING = ".bin"
LENGTHS_ENDING = ".doc_lengths.npy"
_BATCH_DOCUMENTS = 1 << 18
_TOKEN_WIDTHS = (1, 2, 4, 8)
_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_INTEGER_TYPE = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?[iu][1248])['"]""")
_ONE_AXIS = re.compile(rb"""['"]shape['"]\s*:\s*\(\s*(\d{1,18})L?\s*,\s*\)""")


class TokenStream(Format):
    name = "tokens"
    endings = companion_endings = (LENGTHS_ENDING,)
    common_endings = (STREAM_ENDING,)

    def is_divided(self, path: str, paths: Container[str]) -> bool:
        stem = path.removesuffix(STREAM_ENDING)
        return stem != path and stem + LENGTHS_ENDING in paths

    def find(self, search: Search) -> Iterator[Shard]:
        files = search.files
        tables = search.named(lambda p: p.endswith(LENGTHS_ENDING) and _stream_of(p) in files)
        for path in sorted_spool((file.path for file in tables), natural_order):
            yield Shard(files[_stream_of(path)], files[path], ShardSpec(self.name))

    def scan(self, shard: Shard, processes: Processes | None) -> Scan:
        documents = tokens = 0
        with shard.table.location.open("rb") as file:
            for lengths in read_lengths(file, shard.table.path):
                documents += len(lengths)
                tokens += int(lengths.sum())
        size = shard.data.size
        width = min(
            _TOKEN_WIDTHS, key=lambda width: abs(math.log((size + 1) / (tokens * width + 1)))
        )
        if tokens * width != size:
            cause = (
                f"has {size:,} bytes, but the {tokens:,} tokens that {shard.table.path} lists "
                f"take {tokens * width:,} at a width of {width}"
            )
            raise damaged(shard.data.path, cause)
        return Scan(documents, {"width": width})

    def rows(self, shard: Shard, scan: Scan) -> Iterator["pa.Table"]:
        import pyarrow as pa

        position = 0
        with shard.table.location.open("rb") as file:
            for lengths in read_lengths(file, shard.table.path):
                sizes = lengths * scan.facts["width"]
                ends = sizes.cumsum() + position
                position = int(ends[-1])
                yield pa.table({"offset": ends - sizes, "bytes": sizes, "tokens": lengths})


def _stream_of(lengths: str) -> str:
    return lengths.removesuffix(LENGTHS_ENDING) + STREAM_ENDING


def read_lengths(file: IO[bytes], path: str) -> Iterator["NDArray[np.int64]"]:
    """A .npy file's integers, in batches. numpy's own reader raises and warns in too many ways."""
    import numpy as np

    start = file.read(8)
    if start[:6] != _MAGIC or start[6:7] not in (b"\1", b"\2", b"\3"):
        raise damaged(path, "is not a NumPy .npy file")
    header_bytes = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    header = file.read(min(header_bytes, _MAX_HEADER_BYTES))
    described, shape = _INTEGER_TYPE.search(header), _ONE_AXIS.search(header)
    is_whole = len(header) == header_bytes
    if not (described and shape and is_whole):
        cause = "does not hold a one-dimensional array of integers"
        raise damaged(path, cause, Misfit if is_whole else DataError)
    dtype, count, first = np.dtype(described[1].decode()), int(shape[1]), file.tell()
    if (size := file.seek(0, os.SEEK_END)) != (needed := first + count * dtype.itemsize):
        raise damaged(path, f"has {size:,} bytes, but its {count:,} lengths take {needed:,}")
    file.seek(first)
    while batch := file.read(_BATCH_DOCUMENTS * dtype.itemsize):
        lengths = np.frombuffer(batch, dtype).astype(np.int64, copy=False)
        # The upper bound keeps a batch's sum from overflowing.
        if lengths.min() < 0 or lengths.max() >= (1 << 63) // _BATCH_DOCUMENTS:
            wrong = lengths.min() if lengths.min() < 0 else lengths.max()
            raise damaged(path, f"gives a document {wrong:,} tokens")
        yield lengths
