"""Sets from Mosaic's own writers, in each codec and format, and the corners of an index."""

import json
import shutil

import pytest

from tests.shards.helpers import catalog, edited, small_mds, write_mds_set
from tests.support import loaders
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

COUNT = 60
HASHES = ["blake2b", "md5", "sha1", "xxh3_128", "xxh64"]
VARIANTS = {
    "raw": ("MDS", {"hashes": HASHES}),
    "zstd": ("MDS", {"compression": "zstd:7", "hashes": HASHES}),
    **{codec: ("MDS", {"compression": codec}) for codec in ("gz", "bz2", "br", "snappy")},
    "json": ("JSON", {"compression": "zstd", "hashes": ["sha1"]}),
    "csv": ("CSV", {}),
    "tsv": ("TSV", {"compression": "gz"}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    loaders.ask(*(("write_mds", root / name, k, COUNT, o) for name, (k, o) in VARIANTS.items()))
    return root


@pytest.fixture
def merged(written, stagein, tmp_path):
    """All the variants under one index, and their names in its order."""
    root = shutil.copytree(written, tmp_path / "merged")
    assert stagein("index", root, "--json").json["samples"] == COUNT * len(VARIANTS)
    return root


def test_every_codec_and_format_is_merged_staged_and_read(merged, sync, stagein, dest, tmp_path):
    sync(merged)
    sync(merged, "--keep-compressed", to=tmp_path / "packed")
    ids = [str(number) for number in range(COUNT)] * len(VARIANTS)
    assert loaders.ask(("mds_ids", dest), ("mds_ids", tmp_path / "packed")) == [ids, ids]
    stagein("check", dest)

    for row, number in zip(catalog(dest, "samples"), ids, strict=True):
        content = (dest / row["shard"]).read_bytes()[row["offset"] :][: row["bytes"]]
        assert content.count(f" {number} ".encode()) == 9
        if row["shard"].endswith(".mds"):
            assert (row["key"], row["tokens"]) == (number, int(number) + 1)


def test_lost_indexes_are_rebuilt_byte_for_byte(written, stagein, tmp_path):
    root = tmp_path / "sets"
    for name in (name for name, (kind, _) in VARIANTS.items() if kind == "MDS"):
        shutil.copytree(written / name, root / "deep" / name)
    before = tree_of(root)
    for index in list(root.rglob("index.json")):
        index.unlink()
    stagein("index", root)
    after = tree_of(root)
    assert after.pop("index.json")
    assert after == before


@pytest.mark.parametrize(
    ("name", "role", "options"),
    [
        ("raw", "raw_data", []),
        ("zstd", "zip_data", []),
        ("zstd", "raw_data", []),
        ("zstd", "raw_data", ["--keep-compressed"]),
    ],
)
def test_each_hash_in_an_index_is_checked(name, role, options, written, sync, dest, tmp_path):
    source = shutil.copytree(written / name, tmp_path / "source")
    with edited(source / "index.json") as index:
        hashes = index["shards"][1][role]["hashes"]
        right, hashes["xxh64"] = hashes["xxh64"], "0" * 16
    error = sync(source, *options, expect=4).json["error"]
    assert all(part in error for part in ("shard.00001.mds", right, "0" * 16))
    assert tree_of(dest) == {}


def test_an_empty_shard_is_fine_and_unknown_keys_are_dropped(sync, dest, tmp_path):
    shards = {"b.mds": small_mds([]), "a.mds": small_mds([b"k"])}
    with edited(write_mds_set(tmp_path / "source", shards)) as index:
        index["shards"][0] |= {"note": "mine", "samples": "0"}
    sync(tmp_path / "source")
    assert [(s["path"], s["samples"]) for s in catalog(dest, "shards")] == [
        ("b.mds", 0),
        ("a.mds", 1),
    ]
    assert "note" not in json.loads((dest / "index.json").read_text())["shards"][0]


def test_raw_shards_stand_in_for_compressed_ones_that_are_gone(sync, dest, tmp_path):
    with edited(write_mds_set(tmp_path / "source", {"a.mds": small_mds([b"k"])})) as index:
        packed = {"basename": "a.mds.zstd", "bytes": 9, "hashes": {}}
        index["shards"][0] |= {"compression": "zstd", "zip_data": packed}
    sync(tmp_path / "source")
    assert json.loads((dest / "index.json").read_text())["shards"][0]["compression"] is None
