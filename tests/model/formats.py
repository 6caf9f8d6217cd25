"""What a source can hold. The same name, seed and size always give the same bytes."""

import gzip
import io
import json
import random
from pathlib import PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.make_shards import mds_shard, tar_of

Files = dict[str, bytes]


class Entry(NamedTuple):
    """Files that come, change and go together. Another seed changes their bytes, not their size."""

    files: Files
    seed: int
    size: int  # from 1 to 3
    members: Files | None = None  # what --extract makes of it


def text(seed, size):
    return random.Random(seed).randbytes(400 * size).hex().encode()


def plain(name, seed, size):
    return Entry({name: text(seed, size)}, seed, size)


def parquet(name, seed, size):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": [text(seed, size)]}), file, compression="none")
    return Entry({name: file.getvalue()}, seed, size)


def _archive(name, seed, size):
    """A tar, and where its members land. The first never changes, so an update can reuse it."""
    path = PurePosixPath(name)
    top = path.name.partition(".")[0]
    members = {f"{top}/{n}.jpg": text(f"{n and seed} {n}", 1) for n in range(size + 1)}
    return tar_of(list(members.items())), {f"{path.parent}/{m}": members[m] for m in members}


def tarball(name, seed, size):
    tar, members = _archive(name, seed, size)
    return Entry({name: gzip.compress(tar, compresslevel=0, mtime=0)}, seed, size, members)


def pieces(name, seed, size):
    tar, members = _archive(name, seed, size)
    return Entry({f"{name}.part00": tar[:3000], f"{name}.part01": tar[3000:]}, seed, size, members)


def webdataset(name, seed, size):
    keys = [f"{seed:05}{n}.{field}" for n in range(size) for field in ("jpg", "txt")]
    return Entry({name: tar_of([(key, text(key, 1)) for key in keys])}, seed, size)


def mds(name, seed, size):
    files, shards = {}, []
    for n in range(size):
        shard = {"column_encodings": ["bytes"], "column_names": ["text"], "column_sizes": [None]}
        shard |= {"compression": None, "format": "mds", "hashes": [], "size_limit": 1 << 20}
        shard |= {"version": 2}
        sample, basename = text(f"{seed} {n}", 1), f"shard.{n:05}.mds"
        raw = mds_shard(shard, [len(sample).to_bytes(4, "little") + sample])
        files[f"{name}/{basename}"] = raw
        raw_data = {"basename": basename, "bytes": len(raw), "hashes": {}}
        shards.append(shard | {"raw_data": raw_data, "zip_data": None, "samples": 1})
    files[f"{name}/index.json"] = json.dumps(
        {"shards": shards, "version": 2}, sort_keys=True
    ).encode()
    return Entry(files, seed, size)


# Few names, so that steps meet. `x` and `v1.json` are files in one version and folders in another.
FORMATS = {
    plain: (
        *("a.jsonl", "notes", "train/0.jsonl", "train/1.jsonl", "private/key.txt"),
        *("x", "x/y.json", "v1.json", "v1.json/c.jpg"),
    ),
    parquet: ("train/2.parquet", "b.parquet"),
    tarball: ("archives/one.tar.gz", "archives/two.tar.gz"),
    pieces: ("archives/cut.tar",),
    webdataset: ("shards/000.tar", "shards/001.tar"),
    mds: ("mds", "tokens"),
}
FORMAT_OF = {name: make for make, names in FORMATS.items() for name in names}

# The indexes that `sync` may write for loaders, and how to read the shards that each one lists.
INDEXES = {
    "index.json": lambda index: [shard["raw_data"]["basename"] for shard in index["shards"]],
    "shardindex.json": lambda index: [shard["url"] for shard in index["shardlist"]],
    "sizes.json": list,
}


def is_index(path):
    return PurePosixPath(path).name in INDEXES


def shards_in(path, content):
    index = PurePosixPath(path)
    return {str(index.parent / name) for name in INDEXES[index.name](json.loads(content))}
