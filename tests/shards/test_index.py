"""`stagein index`, on folders from elsewhere and on staged ones."""

import csv
import json
import shutil

import pytest

from tests.shards.helpers import (
    catalog,
    catalogued_samples,
    edited,
    pairs,
    put,
    small_mds,
    write_mds_set,
)
from tests.support.make_shards import tar_of
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def real_sets(shared, kind):
    with (shared / "real" / "SOURCES.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["path"].startswith(kind)]
    assert rows
    return {row["path"].removeprefix(kind): int(row["samples"]) for row in rows}


def writable_copy(folder, to):
    to.mkdir()
    for file in folder.iterdir():
        shutil.copyfile(file, to / file.name)
    return to


def test_real_mds_sets_give_their_counts_and_their_own_indexes(shared, stagein, tmp_path):
    for name, count in real_sets(shared, "mds/").items():
        folder = writable_copy(shared / "real" / "mds" / name, tmp_path / name)
        before = tree_of(folder)
        result = stagein("index", folder, "--json").json
        assert (result["samples"], result["written"]) == (count, [])
        (folder / "index.json").unlink()
        assert stagein("index", folder, "--json").json["samples"] == count
        assert tree_of(folder) == before


def test_real_tars_give_their_counts(shared, stagein, tmp_path):
    writable_copy(shared / "real" / "wds" / "webdataset", tmp_path / "webdataset")
    stagein("index", tmp_path)
    counts = {shard["path"]: shard["samples"] for shard in catalog(tmp_path, "shards")}
    assert counts == real_sets(shared, "wds/")
    listed = json.loads((tmp_path / "shardindex.json").read_text())["shardlist"]
    assert {shard["url"] for shard in listed} == counts.keys() - {"webdataset/sample.tgz"}
    packed = [row for row in catalog(tmp_path, "samples") if row["shard"].endswith(".tgz")]
    assert {(row["offset"], row["members"][0]["offset"]) for row in packed} == {(None, None)}


@pytest.mark.parametrize("kind", ["webdataset", "datacomp"])
def test_a_manifest_in_the_folder_gives_the_order_and_the_counts(kind, copy_of, stagein):
    source = copy_of(kind)
    stagein("index", source.source)
    assert catalogued_samples(source.source) == source.samples
    hashes = {row["path"]: row["sha256"] for row in catalog(source.source, "files")}
    assert hashes == tree_of(source.source)
    assert hashes.items() >= source.expected.items()

    first, last = source.samples[0][0], source.samples[-1][0]
    shutil.copyfile(source.source / last, source.source / first)
    assert "but the manifest says" in stagein("index", source.source, expect=4).stderr


def test_large_tars_are_scanned_in_other_processes_with_the_same_result(stagein, tmp_path):
    for number in (10, 2, 1):
        put(tmp_path / f"s-{number}.tar", tar_of([(f"k{number}.bin", bytes(3 << 20))]))
    stagein("index", tmp_path)
    rows = catalog(tmp_path, "samples")
    assert [(row["key"], row["members"]) for row in rows] == [
        (key, [{"field": "bin", "offset": 1536, "bytes": 3 << 20}]) for key in ("k1", "k2", "k10")
    ]
    put(tmp_path / "s-2.tar", (tmp_path / "s-1.tar").read_bytes()[: 5 << 19])
    assert "s-2.tar: the tarball" in stagein("index", tmp_path, expect=4).stderr


def test_all_damage_is_named_and_nothing_is_written(stagein, tmp_path):
    raw = small_mds([b"k"])
    write_mds_set(tmp_path / "set", {"cut.mds": raw, "gone.mds": raw, "good.mds": raw})
    put(tmp_path / "set" / "cut.mds", raw[:-3])
    (tmp_path / "set" / "gone.mds").unlink()
    put(tmp_path / "cut.tar", pairs("a", "b")[:5000])
    before = tree_of(tmp_path)
    error = stagein("index", tmp_path, "--json", expect=4).json["error"]
    assert "3 faults" in error
    assert f"set/cut.mds has {len(raw) - 3} bytes, but its index says {len(raw)}" in error
    assert "set/gone.mds is missing" in error
    assert "cut.tar" in error
    assert tree_of(tmp_path) == before
    assert not (tmp_path / ".stagein" / "catalog").exists()


def test_its_own_index_is_updated_but_someone_elses_needs_overwrite(stagein, tmp_path):
    put(tmp_path / "a.tar", pairs("a"))
    stagein("index", tmp_path)
    put(tmp_path / "b.tar", pairs("b", "c"))
    put(tmp_path / "sizes.json", b"mine")
    result = stagein("index", tmp_path, "--json")
    assert result.json["written"] == ["shardindex.json"]
    assert "sizes.json does not fit" in result.stderr
    assert (tmp_path / "sizes.json").read_bytes() == b"mine"

    stagein("index", tmp_path, "--overwrite")
    assert json.loads((tmp_path / "sizes.json").read_text()) == {"a.tar": 1, "b.tar": 2}
    (displaced,) = (tmp_path / ".stagein" / "displaced").rglob("sizes.json.displaced")
    assert displaced.read_bytes() == b"mine"


def test_a_merged_index_is_rebuilt_after_a_set_has_dropped_shards(stagein, tmp_path):
    def merged():
        entries = json.loads((tmp_path / "index.json").read_text())["shards"]
        return [(entry["raw_data"]["basename"], entry["samples"]) for entry in entries]

    one, two = small_mds([b"k"]), small_mds([b"k", b"l"])
    write_mds_set(tmp_path / "b", {"0.mds": one, "1.mds": one})
    put(tmp_path / "c/0.mds", one)
    stagein("index", tmp_path)
    (tmp_path / "b/1.mds").unlink()
    assert "but b/index.json lists" in stagein("index", tmp_path, expect=4).stderr

    write_mds_set(tmp_path / "b", {"0.mds": two})
    write_mds_set(tmp_path / "a", {"0.mds": one})
    (tmp_path / "c/0.mds").unlink()
    assert "such as b/1.mds" in stagein("index", tmp_path).stderr
    assert merged() == [("b/0.mds", 2), ("a/0.mds", 1)]
    assert not (tmp_path / "c/index.json").exists()

    shutil.rmtree(tmp_path / "a")
    shutil.rmtree(tmp_path / ".stagein")  # so the merged index is someone else's
    stagein("index", tmp_path, expect=4)
    stagein("index", tmp_path, "--overwrite")
    assert merged() == [("b/0.mds", 2)]


def test_sets_with_different_columns_get_a_warning(stagein, tmp_path):
    put(tmp_path / "a/0.mds", small_mds([b"k"]))
    write_mds_set(tmp_path / "b", {"0.mds": small_mds([b"l"])})
    assert "warning" not in stagein("index", tmp_path).stderr
    put(tmp_path / "c/0.mds", small_mds([b"m"]).replace(b"input_ids", b"token_ids"))
    warning = stagein("index", tmp_path).stderr
    assert "different columns" in warning
    assert "c/0.mds has {'id': 'str', 'token_ids'" in warning


def test_a_merge_keeps_each_sets_order_and_fits_the_disk(stagein, tmp_path):
    raw = small_mds([b"k"])
    with edited(write_mds_set(tmp_path / "b" / "inner", {"z.mds": raw, "y.mds": raw})) as index:
        packed = {"basename": "z.mds.zstd", "bytes": 9, "hashes": {}}
        index["shards"][0] |= {"compression": "zstd", "zip_data": packed}
    for number in (0, 2):
        put(tmp_path / "a" / f"shard.0000{number}.mds", raw)
    result = stagein("index", tmp_path)
    entries = json.loads((tmp_path / "index.json").read_text())["shards"]
    assert [entry["raw_data"]["basename"] for entry in entries] == [
        "a/shard.00000.mds",
        "a/shard.00002.mds",
        "b/inner/z.mds",
        "b/inner/y.mds",
    ]
    assert {entry["compression"] for entry in entries} == {None}
    assert "a/shard.00001.mds is not here" in result.stderr


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("mds", "index.json"),
        ("webdataset", "sizes.json"),
        ("datacomp", ".stagein/catalog/samples.pq"),
    ],
)
def test_a_staged_destination_gets_back_what_it_lost(kind, lost, generated, sync, stagein, dest):
    source = generated(kind)
    version = sync(source.source).json["version"]
    before, shards = tree_of(dest), catalog(dest, "shards")
    (dest / lost).unlink()
    stagein("check", dest, expect=1)
    assert stagein("index", dest, "--json").json["samples"] == len(source.samples)
    stagein("check", dest, "--expect", version)
    assert (tree_of(dest), catalog(dest, "shards")) == (before, shards)
    assert catalogued_samples(dest) == source.samples

    (dest / source.samples[0][0]).unlink()
    assert source.samples[0][0] in stagein("index", dest, expect=4).stderr


def test_a_folder_that_is_not_there_is_not_created(stagein, tmp_path):
    stagein("index", tmp_path / "typo", expect=2)
    assert not (tmp_path / "typo").exists()
