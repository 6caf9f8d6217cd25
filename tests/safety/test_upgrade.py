"""Destinations that format 1 left in the middle of their lives; see store_upkeep.py."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import zstandard

from tests.safety.searches import displaced_contents, found_by_a_job
from tests.safety.upgrade_scenes import editions, unpack
from tests.shards.helpers import edited
from tests.staging.formats.store import mds_compressed
from tests.support.handmade import sha256
from tests.support.trees import CHECKOUT, tree_of

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path, stagein):
    """Unpacks a scene. Returns its destination, its version, and a sync from its source."""

    def open_scene(name):
        source, dest = unpack(name, tmp_path)
        receipt = (source if name == "in_place" else dest) / ".stagein/receipt.json"

        def sync(*flags, **options):
            return stagein("sync", source, dest, "--no-prefect", "--json", *flags, **options).json

        return dest, json.loads(receipt.read_text())["version"], sync

    return open_scene


def test_readers_change_nothing(stored, stagein):
    dest, version, _ = stored("kept")
    before = tree_of(dest / ".stagein")
    assert stagein("check", dest, "--expect", version, "--json").json["leftovers"] == [
        "dropped.txt"
    ]
    assert stagein("history", dest, "--json").json["previous_version"]
    assert stagein("list", dest, "--json").json["datasets"][0]["last_audit"]["ok"]
    assert stagein("plan", dest.with_name("source"), dest, "--json").json["bytes_to_fetch"] == 0
    assert tree_of(dest / ".stagein") == before


def test_a_sync_hides_all_else_and_the_kept_version_comes_back(stored, stagein, tmp_path):
    (dest, version, sync), (first, second) = stored("kept"), editions(tmp_path)
    (dest / ".stagein/holder-none-0.json").write_text("{}")  # of a job that has ended
    done = sync()
    assert (done["version"], done["bytes_fetched"]) == (version, 0)
    assert (tree_of(dest), found_by_a_job(dest)) == (second, second.keys())
    assert displaced_contents(dest) == [b"mine"]
    assert len(stagein("audit", dest, "--no-prefect", "--json").json["history"]) == 1
    stagein("rollback", dest)
    assert (tree_of(dest), found_by_a_job(dest)) == (first, first.keys())
    stagein("audit", dest, "--no-prefect")


def test_a_job_keeps_its_catalogs_and_an_update_its_work(stored, stagein, start_job, tmp_path):
    (dest, version, sync), (first, second) = stored("waiting"), editions(tmp_path)
    job = start_job(dest)
    assert sync(expect=1)["bytes_fetched"] == 0
    stagein("check", dest, "--expect", version)
    catalogs = {f".stagein/catalog/{name}.parquet" for name in ("files", "shards", "samples")}
    assert found_by_a_job(dest) == first.keys() | catalogs
    assert pq.read_table(dest / ".stagein/catalog/samples.parquet").num_rows == 1
    stagein.finish(job)
    assert sync()["bytes_fetched"] == 0
    assert (tree_of(dest), found_by_a_job(dest)) == (second, second.keys())


def test_a_rollback_still_holds(stored, tmp_path):
    (dest, version, sync), (first, _) = stored("rolled_back"), editions(tmp_path)
    assert sync()["version"] == version
    assert "was rolled back" in sync("--split", "0/2", expect=1)["error"]
    assert tree_of(dest) == first


def test_a_first_part_keeps_its_indexes(stored, stagein, tmp_path):
    (dest, version, sync), (first, _) = stored("first_part"), editions(tmp_path)
    for _ in ("in format 1", "upgraded"):
        found = stagein("check", dest, "--only", "set.v1", "--expect", version, "--json").json
        [listed] = json.loads(Path(found["path"], "shardindex.json").read_text())["shardlist"]
        assert Path(found["path"], listed["url"]).samefile(dest / "set.v1/0.tar")
        stagein("audit", dest, "--no-prefect")
    assert found_by_a_job(dest) == {"set.v1/0.tar"}
    assert sync()["bytes_fetched"] == len(b"1\n")
    assert tree_of(dest) == first


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_source_that_was_staged_in_place_is_not_removed(stored, stagein, upgraded):
    folder = stored("in_place")[0].with_name("source")
    receipt = folder / ".stagein/receipt.json"  # it names the place where it was stored
    receipt.write_text(receipt.read_text().replace("/tmp/format-1/in_place/source", str(folder)))
    own = {path: value for path, value in tree_of(folder).items() if not path.startswith("t/")}
    if upgraded:
        stagein("audit", folder, "--no-prefect")
    stagein("remove", folder)
    assert tree_of(folder) == own


def test_a_folder_of_format_1_can_be_copied(stored, stagein, tmp_path):
    dest, version, _ = stored("kept")
    assert (
        stagein("sync", dest, tmp_path / "copy", "--no-prefect", "--json").json["version"]
        == version
    )
    assert pq.read_table(tmp_path / "copy/.stagein/catalog/samples.pq").num_rows == 1


@pytest.mark.parametrize("scene", ["kept", "waiting"])
def test_an_upgrade_may_be_killed_anywhere(tmp_path, scene):
    command = [sys.executable, "-m", "tests.safety.upgrade_scenes", scene, tmp_path, "5"]
    assert int(subprocess.check_output(command, cwd=CHECKOUT)) > 5


def test_a_shard_that_its_raw_hash_had_proven_is_not_fetched_for_a_new_tag(sync, source):
    mds_compressed(source.folder)
    with edited(source.folder / "index.json") as index:
        for entry in index["shards"]:
            raw = zstandard.decompress((source.folder / entry["zip_data"]["basename"]).read_bytes())
            entry["raw_data"]["hashes"] = {"sha256": sha256(raw)}
    version = sync()["version"]
    for shard in source.folder.glob("*.zstd"):
        shard.chmod(0o600)  # the upgrade changes a local file's tag as this does
    done = sync()
    assert (done["version"], done["staged"], done["bytes_fetched"]) == (version, 2, 0)
