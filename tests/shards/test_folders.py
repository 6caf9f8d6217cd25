"""Shards in a source that has no manifest, or one that does not call them shards."""

import json
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.shards.helpers import catalog, pairs, put, small_mds, tar_named, write_mds_set
from tests.shards.test_found import transfer_source
from tests.support import loaders
from tests.support.command import require
from tests.support.mock_hub import MockHub
from tests.support.trees import sha256_of, tree_of

pytestmark = pytest.mark.slow
FILES = {"d/0.tar": pairs("a", "b"), "d/1.tar": pairs("c"), "w/shard.00000.mds": small_mds([b"m"])}
STORED_HUB = Path(__file__).with_name("format-1-hub-shards.tar.gz")  # FILES, staged by ca5ae7c
INDEXES = {"d/sizes.json", "shardindex.json", "index.json", "w/index.json"}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        put(tmp_path / "folder" / name, content)
    return tmp_path / "folder"


def test_a_prefix_of_tars_is_read_by_both_loaders_and_updated_by_one_object(
    s3, sync, dest, tmp_path
):
    written, newer = loaders.ask(
        ("write_tars", tmp_path / "old-%d.tar", [f"k{n:02}" for n in range(40)], 10),
        ("write_tars", tmp_path / "new-%d.tar", [f"new{n:02}" for n in range(25)], 25),
    )
    url = s3.new_url()
    for number in range(4):
        s3.put(f"{url}/train-{number}.tar", (tmp_path / f"old-{number}.tar").read_bytes())
    sync(url, "--no-manifest")
    assert len(catalog(dest, "samples")) == 40
    first = shutil.copytree(dest, tmp_path / "first")

    s3.put(f"{url}/train-1.tar", replacement := (tmp_path / "new-0.tar").read_bytes())
    s3.delete(f"{url}/train-3.tar")
    update = sync(url, "--no-manifest", "--prune").json
    assert (update["staged"], update["cached"], update["bytes_fetched"]) == (1, 2, len(replacement))
    updated = written[:10] + newer + written[20:30]
    assert loaders.ask(
        *(("webdataset", sorted(each.glob("*.tar"))) for each in (first, dest)),
        *(("wids", each / "shardindex.json") for each in (first, dest)),
    ) == [written, updated, written, updated]


def test_the_same_files_are_one_version_however_they_came(sync, stagein, folder, tmp_path):
    sums = "".join(f"{sha256_of(folder / name)}  {name}\n" for name in FILES)
    listed = put(shutil.copytree(folder, tmp_path / "listed") / "SHA256SUMS", sums.encode())
    version = sync(transfer_source(tmp_path / "packed", FILES), to=tmp_path / "0").json["version"]
    assert tree_of(tmp_path / "0").keys() == FILES.keys()
    with MockHub() as hub:
        hub.commit("datasets/o/r", FILES)
        sources = [(folder, "--no-manifest"), (listed,), ("hf://datasets/o/r",)]
        for number, source in enumerate(sources, 1):
            result = sync(*source, to=(dest := tmp_path / str(number)), env=hub.env).json
            assert (result["version"], len(catalog(dest, "samples"))) == (version, 4)
            assert tree_of(dest).keys() == FILES.keys() | INDEXES


def test_a_hub_destination_of_the_first_release_stays_as_it_is(sync, stagein, dest):
    dest.mkdir()
    subprocess.run([require("tar"), "-xf", STORED_HUB, "-C", dest], check=True)
    version, before = stagein("check", dest, "--json").json["version"], tree_of(dest)
    with MockHub() as hub:
        hub.commit("datasets/o/r", FILES)
        result = sync("hf://datasets/o/r", "--node", "node", env=hub.env).json
        assert (result["version"], result["bytes_fetched"], tree_of(dest)) == (version, 0, before)

        stagein("index", dest)
        hub.commit("datasets/o/r", FILES | {"d/2.tar": pairs("d")})
        assert "Run it again" not in sync("hf://datasets/o/r", env=hub.env).stderr
    assert len(json.loads((dest / "shardindex.json").read_text())["shardlist"]) == 3


def test_written_indexes_are_stageins_own(sync, stagein, folder, dest):
    version, whole = sync(folder, "--no-manifest").json["version"], tree_of(dest)
    for mend in (("index",), ("audit", "--repair", "--no-prefect")):
        (dest / "shardindex.json").unlink()
        put(dest / "index.json", b"{}")
        assert "shardindex.json: missing" in stagein("check", dest, expect=1).stderr
        stagein(*mend, dest)
        stagein("check", dest, "--expect", version)
        assert tree_of(dest) == whole

    shutil.rmtree(folder / "w")
    put(folder / "d/sizes.json", b'{"0.tar": 2}')
    allowed = sync(folder, "--no-manifest", "--prune", "--allow-damage")
    assert "lacks 1 shard, such as d/1.tar" in allowed.stderr
    assert tree_of(dest) == tree_of(folder) | {"shardindex.json": whole["shardindex.json"]}


@pytest.mark.parametrize("damage", [pairs("c", "d")[:5000], b"<html>"], ids=["cut", "page"])
def test_damage_that_no_publisher_vouches_for_stops_the_publish(damage, s3, sync, folder, dest):
    put(folder / "d/1.tar", damage)
    put(folder / "code.tar", tar_named("LICENSE", "setup.py", "Makefile")[:5000])
    error = sync(url := s3.upload(folder), "--no-manifest", expect=4).json["error"]
    assert ("an HTML page" if damage == b"<html>" else "1 fault") in error
    assert "d/1.tar" in error
    assert tree_of(dest) == {}

    result = sync(url, "--no-manifest", "--exclude", "d/1.tar").json
    assert (result["bytes_fetched"], len(catalog(dest, "samples"))) == (0, 3)


def test_an_index_that_lists_a_missing_shard_stops_the_publish(sync, tmp_path, dest):
    raw = small_mds([b"k"])
    write_mds_set(source := tmp_path / "set", {"a.mds": raw, "b.mds": raw})
    (source / "b.mds").unlink()
    assert "b.mds is missing" in sync(source, "--no-manifest", expect=4).stderr
    sync(source, "--no-manifest", "--exclude", "index.json")
    assert len(json.loads((dest / "index.json").read_text())["shards"]) == 1


def test_the_table_beside_a_tar_does_not_count_its_samples_again(stagein, tmp_path):
    put(tmp_path / "00000.tar", pairs("a", "b"))
    pq.write_table(pa.table({"uid": ["a", "b"]}), tmp_path / "00000.parquet")
    stagein("index", tmp_path)
    assert [row["key"] for row in catalog(tmp_path, "samples")] == ["a", "b"]
