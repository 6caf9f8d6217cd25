"""Stage and audit a small source of each kind with a released stagein, and store both.

    python -m tests.staging.formats.store /path/to/released/bin/stagein format-2

Each archive holds source/ and dest/. Its times keep their nanoseconds, since a file's mtime is the
tag of an object that has no hash.
"""

import contextlib
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tests.shards.helpers import edited, pairs, put, small_mds, write_mds_set
from tests.support.command import Stagein
from tests.support.handmade import Handmade, noise
from tests.support.mock_hub import LFS_BYTES, MockHub
from tests.support.trees import entries_of

REPOSITORY = "datasets/example/stored"


def transfer(folder):
    source = Handmade(folder).file("joined", noise(300), parts=2).file("deep/plain", b"plain")
    source.tar("t.tar", {"t/member": b"member", "t/link": "member", "t/empty": None})
    source.tar("z.tar.gz", {"z/member": b"zipped"}, 2, gzip.compress, extract_to="under")


def mds_raw(folder):
    shards = {f"shard.0000{n}.mds": small_mds([b"a%d" % n, b"b%d" % n]) for n in range(2)}
    return write_mds_set(folder, shards)


def mds_compressed(folder):
    with edited(mds_raw(folder)) as index:
        for entry in index["shards"]:
            raw = folder / entry["raw_data"]["basename"]
            packed = put(raw.with_suffix(".mds.zstd"), zstandard.compress(raw.read_bytes()))
            stored = {"basename": packed.name, "bytes": packed.stat().st_size, "hashes": {}}
            entry |= {"compression": "zstd", "zip_data": stored}
            raw.unlink()


def webdataset(folder):
    put(folder / "whole.tar", pairs("a", "b"))
    put(folder / "long.tar", pairs("c", "d", "e"))
    cut = {"source_file": "long.tar", "mode": "partial", "source_pairs": 3}
    shards = [{"file": "whole.tar", "pairs": 2}, {"file": "cut.tar", "pairs": 1} | cut]
    put(folder / "manifest.json", json.dumps({"num_pairs": 3, "shards": shards}).encode())


def datacomp(folder):
    listed = []
    for n in range(2):
        (folder / f"m{n}").mkdir()
        rows = pa.table({"uid": [f"{n}a", f"{n}b"], "text": ["one", "two"]})
        pq.write_table(rows, folder / f"m{n}/rows.parquet")
        span = {"start_index": 2 * n, "end_index": 2 * n + 1}
        listed.append({"metadata_dir": f"m{n}", "samples": 2} | span)
    put(folder / "merged_info.json", json.dumps({"shards_info": listed}).encode())


def hub(folder):
    put(folder / "README.md", b"Kept in git.")
    put(folder / "data/in-lfs.bin", bytes(LFS_BYTES))


KINDS = {
    "transfer": transfer,
    "mds-raw": mds_raw,
    "mds-decompressed": mds_compressed,
    "mds-kept-compressed": mds_compressed,
    "webdataset": webdataset,
    "datacomp": datacomp,
    "hub": hub,
}


def sync_stored(stagein, kind, folder):
    """Stages folder/source to folder/dest, and returns the JSON."""
    source, env = folder / "source", {}
    flags = ["--keep-compressed"] if kind == "mds-kept-compressed" else []
    with contextlib.ExitStack() as stack:
        if kind == "hub":
            mock = stack.enter_context(MockHub())
            files = {name: (source / name).read_bytes() for name, _ in entries_of(source)}
            mock.commit(REPOSITORY, dict(sorted(files.items())))
            source, env = f"hf://{REPOSITORY}", mock.env
        flags += ["--node", "node", "--no-prefect", "--json"]
        return stagein("sync", source, folder / "dest", *flags, env=env).json


def store(stagein, name):
    for kind, write in KINDS.items():
        folder = Path("/tmp", name, kind)  # receipts and reports hold this path
        (folder / "source").mkdir(parents=True)
        write(folder / "source")
        sync_stored(stagein, kind, folder)
        stagein("audit", folder / "dest", "--node", "node", "--no-prefect")
        archive = Path(__file__).with_name(f"{name}-{kind}.tar.gz")
        options = ["--format=pax", "--sort=name", "--numeric-owner", "--owner=0", "--group=0"]
        subprocess.run(["tar", *options, "-czf", archive, "-C", folder, "."], check=True)
    shutil.rmtree(Path("/tmp", name))


if __name__ == "__main__":
    store(Stagein(sys.argv[1]), sys.argv[2])
