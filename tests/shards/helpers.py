"""Small shards made by hand, and reading a catalog as a user would."""

import functools
import hashlib
import json
import struct
from contextlib import contextmanager

import pyarrow.parquet as pq

from tests.support.make_shards import mds_shard, tar_of

MDS_CONFIG = {
    "column_encodings": ["str", "ndarray:uint32"],
    "column_names": ["id", "input_ids"],
    "column_sizes": [None, None],
    "compression": None,
    "format": "mds",
    "hashes": [],
    "size_limit": 1 << 26,
    "version": 2,
}


def catalog(dest, name):
    return pq.read_table(dest / ".stagein" / "catalog" / f"{name}.pq").to_pylist()


def catalogued_samples(dest):
    """What the catalog's rows lead to, in the form of `Generated.samples`."""
    captions = functools.cache(lambda shard: pq.read_table(dest / shard)["text"].to_pylist())
    content_of = functools.cache(lambda shard: (dest / shard).read_bytes())
    listed = []
    for number, row in enumerate(catalog(dest, "samples")):
        assert row["index"] == number
        if row["bytes"] is None:
            content = captions(row["shard"])[row["offset"]].encode()
        else:
            content = whole = content_of(row["shard"])[row["offset"] :][: row["bytes"]]
            if members := row["members"]:
                content = b"".join(
                    whole[m["offset"] - row["offset"] :][: m["bytes"]] for m in members
                )
        listed.append((row["shard"], row["key"], hashlib.sha256(content).hexdigest()))
    return listed


@contextmanager
def edited(file):
    document = json.loads(file.read_text())
    yield document
    file.write_text(json.dumps(document))


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def tar_named(*names):
    return tar_of([(name, name.encode(errors="surrogateescape")) for name in names])


def pairs(*keys):
    return tar_named(*(f"{key}.{field}" for key in keys for field in ("jpg", "txt")))


def small_mds(keys):
    """A raw shard whose sample N has N + 1 tokens."""
    samples = []
    for count, key in enumerate(keys, 1):
        array = struct.pack("<BB", 1 << 2, count) + bytes(4 * count)
        samples.append(struct.pack("<II", len(key), len(array)) + key + array)
    return mds_shard(MDS_CONFIG, samples)


def mds_entry(name, raw):
    info = {"basename": name, "bytes": len(raw), "hashes": {}}
    count = int.from_bytes(raw[:4], "little")
    return MDS_CONFIG | {"raw_data": info, "zip_data": None, "samples": count}


def write_mds_set(folder, shards):
    for name, raw in shards.items():
        put(folder / name, raw)
    index = {"shards": [mds_entry(name, raw) for name, raw in shards.items()], "version": 2}
    return put(folder / "index.json", json.dumps(index, sort_keys=True).encode())
