"""Token streams: X.bin, whose documents have the lengths in X.doc_lengths.npy."""

import math
import os
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagein.errors import DataError
from stagein.shards.files import Misfit, Scan, Shard, damaged

_BATCH_DOCUMENTS = 1 << 18
_TOKEN_WIDTHS = (1, 2, 4, 8)
_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_INTEGER_TYPE = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?[iu][1248])['"]""")
_ONE_AXIS = re.compile(rb"""['"]shape['"]\s*:\s*\(\s*(\d{1,18})L?\s*,\s*\)""")


def read_lengths(file: IO[bytes], path: str) -> Iterator[NDArray[np.int64]]:
    """A .npy file's integers, in batches. numpy's own reader raises and warns in too many ways."""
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


def scan(shard: Shard) -> Scan:
    documents = tokens = 0
    with shard.table.location.open("rb") as file:
        for lengths in read_lengths(file, shard.table.path):
            documents += len(lengths)
            tokens += int(lengths.sum())
    size = shard.data.size
    width = min(_TOKEN_WIDTHS, key=lambda width: abs(math.log((size + 1) / (tokens * width + 1))))
    if tokens * width != size:
        cause = (
            f"has {size:,} bytes, but the {tokens:,} tokens that {shard.table.path} lists "
            f"take {tokens * width:,} at a width of {width}"
        )
        raise damaged(shard.data.path, cause)
    return Scan(documents, {"width": width})


def rows(shard: Shard, found: Scan) -> Iterator[pa.Table]:
    position = 0
    with shard.table.location.open("rb") as file:
        for lengths in read_lengths(file, shard.table.path):
            sizes = lengths * found.facts["width"]
            ends = np.cumsum(sizes) + position
            position = int(ends[-1])
            yield pa.table({"offset": ends - sizes, "bytes": sizes, "tokens": lengths})
