"""Small data sets for the conformance suite. Each format of the registry needs at least one."""

import gzip
import io
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.shards.helpers import mds_entry, pairs, small_mds

COUNTS = (3, 2)  # the samples of an example's two shards


class Example(NamedTuple):
    format: str
    shards: list[dict[str, bytes]]  # the files of each of its two shards
    others: tuple[tuple[str, bytes], ...] = ()  # such as an index
    # Whether the format misses a cut of this file of the second shard to so many bytes.
    cannot_tell: Callable[[str, int], bool] = lambda path, size: False


def parquet(*uids):
    file = io.BytesIO()
    pq.write_table(pa.table({"uid": uids}), file)
    return file.getvalue()


def token_stream(stem, *lengths):
    file = io.BytesIO()
    np.save(file, np.array(lengths, "<i8"))
    return {f"{stem}.bin": bytes(2 * sum(lengths)), f"{stem}.doc_lengths.npy": file.getvalue()}


MDS = {"shard.00000.mds": small_mds([b"a", b"b", b"c"]), "shard.00001.mds": small_mds([b"d", b"e"])}
MDS_INDEX = {"shards": [mds_entry(name, raw) for name, raw in MDS.items()], "version": 2}
TARS = {"0.tar": pairs("a", "b", "c"), "1.tar": pairs("d", "e")}
TAR_BYTES = 4 * 2048 + 1024  # of the second: four members with pax headers, and the end marker


def raw(files):
    return [{name: content} for name, content in files.items()]


def gzipped(files):
    return [{f"{name}.gz": gzip.compress(content)} for name, content in files.items()]


EXAMPLES = {
    "mds": Example("mds", raw(MDS), (("index.json", json.dumps(MDS_INDEX).encode()),)),
    "mds with no index": Example("mds", raw(MDS)),
    "compressed mds": Example("mds", gzipped(MDS)),
    # Only padding follows the end marker.
    "webdataset": Example("webdataset", raw(TARS), cannot_tell=lambda _, size: size >= TAR_BYTES),
    "compressed webdataset": Example("webdataset", gzipped(TARS)),
    "datacomp": Example(
        "datacomp", raw({"0.parquet": parquet("a", "b", "c"), "1.parquet": parquet("d", "e")})
    ),
    # Nothing states a token's width, so half of a stream is a whole one of narrower tokens.
    "tokens": Example(
        "tokens",
        [token_stream("0", 3, 1, 4), token_stream("1", 5, 9)],
        cannot_tell=lambda path, size: (path, size) == ("1.bin", 5 + 9),
    ),
}
