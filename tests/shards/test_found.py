"""Shards that arrive as the files and tarballs of a transfer manifest."""

import hashlib
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.shards.helpers import catalog, mds_entry, pairs, put, small_mds, tar_named
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def transfer_source(folder, files, tarballs=()):
    listed = {}
    for name, content in files.items():
        put(folder / name, content)
        listed[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        listed[name] |= {"extract_to": "."} if name in tarballs else {}
    return put(folder / "manifest.json", json.dumps({"files": listed}).encode())


def lengths(*values):
    file = io.BytesIO()
    np.save(file, np.array(values, np.int64))
    return file.getvalue()


def test_shards_of_each_format_are_found_and_other_files_ignored(sync, stagein, dest, tmp_path):
    first, second = small_mds([b"m0", b"m1"]), small_mds([b"m2"])
    index = {"shards": [mds_entry("z.mds", first), mds_entry("a.mds", second)], "version": 2}
    inner = {
        "set/index.json": json.dumps(index).encode(),
        "set/z.mds": first,
        "set/a.mds": second,
        "set/images.tar": pairs("w0", "w1"),
    }
    files = {
        "all.tar": tar_of(list(inner.items())),
        "train.bin": bytes(4 * 10),
        "train.doc_lengths.npy": lengths(3, 0, 7),
        "code.tar": tar_named("LICENSE", "README.md", "setup.py", "Makefile"),
        "index.json": b'{"shards": 3}',
        "weights.bin": b"x",
        "table.parquet": b"x",
    }
    result = sync(transfer_source(tmp_path / "source", files, ["all.tar"]))
    assert "warning" not in result.stderr
    assert tree_of(dest).keys() == (files | inner).keys() - {"all.tar"}
    assert [(s["path"], s["format"], s["first_index"]) for s in catalog(dest, "shards")] == [
        ("set/z.mds", "mds", 0),
        ("set/a.mds", "mds", 2),
        ("set/images.tar", "webdataset", 3),
        ("train.bin", "tokens", 5),
    ]
    rows = catalog(dest, "samples")
    assert [row["key"] for row in rows] == ["m0", "m1", "m2", "w0", "w1", None, None, None]
    assert [(r["offset"], r["bytes"], r["tokens"]) for r in rows[5:]] == [
        (0, 12, 3),
        (12, 0, 0),
        (12, 28, 7),
    ]

    assert stagein("index", dest, "--json").json["written"] == ["set/sizes.json", "shardindex.json"]
    assert stagein("check", dest, "--json").json["version"] == result.json["version"]


def test_index_replaces_no_staged_file_and_nothing_under_a_job(sync, stagein, dest, tmp_path):
    sync(transfer_source(tmp_path / "source", {"a.tar": pairs("a", "b"), "sizes.json": b"{}"}))
    put(dest / "shardindex.json", b"a job's")
    before = tree_of(dest)
    stagein("hold", dest, "--", stagein.program, "index", dest, "--overwrite", expect=1)
    assert tree_of(dest) == before

    result = stagein("index", dest, "--overwrite", "--json")
    assert result.json["written"] == ["shardindex.json"]
    assert "sizes.json does not fit" in result.stderr
    stagein("check", dest)


def test_damage_that_is_allowed_is_named_and_in_no_catalog(sync, stagein, dest, tmp_path):
    files = {
        "train.bin": bytes(21),
        "train.doc_lengths.npy": lengths(3, 7),
        "cut.tar": pairs("a", "b")[:7000],
        "cut.mds": small_mds([b"k"])[:-1],
    }
    warnings = sync(transfer_source(tmp_path / "source", files), "--allow-damage").stderr
    assert "train.bin has 21 bytes, but the 10 tokens" in warnings
    assert "take 20 at a width of 2" in warnings
    assert "cut.tar: the tarball" in warnings
    assert "cut.mds has" in warnings
    assert catalog(dest, "samples") == catalog(dest, "shards") == []
    stagein("check", dest)


def test_documents_are_catalogued_across_batches(stagein, tmp_path):
    sizes = np.random.default_rng(0).integers(0, 5, 300_000)
    put(tmp_path / "x.doc_lengths.npy", lengths(*sizes))
    put(tmp_path / "x.bin", bytes(2 * int(sizes.sum())))
    stagein("index", tmp_path)
    table = pq.read_table(tmp_path / ".stagein/catalog/samples.pq")
    assert np.array_equal(table["index"], np.arange(len(sizes)))
    assert np.array_equal(table["offset"], 2 * (np.cumsum(sizes) - sizes))
    assert table.schema.metadata[b"stagein.format"] == b"1"
