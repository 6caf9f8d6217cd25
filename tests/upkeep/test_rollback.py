"""--keep-previous, rollback, and what a sync does afterwards."""

import gzip
import json
import os
import shutil

import pytest

import stagein as package
from stagein.destination import journal
from tests.holds.conftest import ask
from tests.support.handmade import MIB, noise, sha256
from tests.support.make_shards import make_shards
from tests.support.trees import tree_of


def catalogs(dest):
    return tree_of(dest / ".stagein/catalog")


def assert_back(dest, version, tree):
    assert (package.check(dest).version, tree_of(dest)) == (version, tree)
    assert package.check(dest)
    assert package.audit(dest, no_prefect=True, sha256=True).ok
    assert not {"previous", "work"} & set(os.listdir(dest / ".stagein"))


@pytest.mark.slow
@pytest.mark.parametrize("prune", [True, False])
def test_the_old_tree_comes_back_without_its_source(stagein, source, dest, stage, update, prune):
    source.file("same", b"same").file("join", noise(3000), parts=2).file("swap", b"a file")
    source.file("dropped/deep/file", b"x").tar("z.tgz", {"z/a": b"z"}, compress=gzip.compress)
    source.tar("t.tar", {"t/a": b"a", "t/link": "a", "t/sub/old": b"old", "t/empty": None})
    old, tree, old_catalogs = stage(), tree_of(dest), catalogs(dest)
    inode = (dest / "join").stat().st_ino
    source.drop("swap").drop("dropped/deep/file").file("swap/inner", b"a folder now")
    source.file("join", noise(3000, 1), parts=2).file("added/file", b"added")
    source.tar("t.tar", {"t/a": b"new", "t/link": "sub", "t/sub": b"a file now"})
    new = update(prune=prune)
    shutil.rmtree(source.folder)

    done = stagein("rollback", dest, "--json").json
    assert (done["version"], done["rolled_back_from"]) == (old.version, new.version)
    assert_back(dest, old.version, tree)
    assert (catalogs(dest), (dest / "join").stat().st_ino) == (old_catalogs, inode)
    assert (dest / "t/empty").is_dir()
    assert not (dest / "added").exists()
    assert "rolled back already" in stagein("rollback", dest, expect=1).stderr


@pytest.mark.slow
def test_mds_shards_come_back_with_their_index(tmp_path, dest):
    first, second = (make_shards("mds", tmp_path / str(seed), 0.3, seed) for seed in (0, 1))
    old, tree = package.sync(first.source, dest, no_prefect=True), tree_of(dest)
    new = package.sync(second.source, dest, no_prefect=True, keep_previous=True, prune=True)
    assert new.version != old.version
    assert tree_of(dest)["index.json"] != tree["index.json"]
    package.rollback(dest)
    assert_back(dest, old.version, tree)
    assert package.sync(second.source, dest, no_prefect=True).version == old.version


def test_dropped_files_are_kept_with_their_version_whatever_is_pruned_later(
    source, dest, stage, update
):
    source.file("a", b"1").file("left", b"left").file("b", b"b")
    stage()
    source.drop("left")
    old, tree = update(prune=False), tree_of(dest)
    source.file("a", b"2").drop("b")
    update("2026-03-03 00:00:00", prune=False)
    assert stage(prune=True).pruned == 0
    package.rollback(dest)
    assert_back(dest, old.version, tree)
    assert tree.keys() == {"a", "b"}


def test_what_jobs_wrote_is_not_lost(source, dest, stage, update):
    source.file("state/same", b"1").file("state/both", b"1").file("a", b"1").file("gone", b"1")
    old = stage(mutable="state")
    source.file("state/both", b"2").file("a", b"2").file("added", b"2").drop("gone")
    update(mutable="state")
    for name in ("state/same", "state/both", "added", "gone"):
        (dest / name).write_bytes(b"a job's")
    with pytest.raises(package.DestinationError, match=r"(?s)--overwrite.*gone"):
        package.rollback(dest)
    assert sorted(package.rollback(dest, overwrite=True).displaced) == [
        "added",
        "gone",
        "state/both",
    ]
    ours, theirs = sha256(b"1"), sha256(b"a job's")
    tree = {"state/same": theirs, "state/both": ours, "a": ours, "gone": ours}
    assert_back(dest, old.version, tree)
    assert tree_of(dest / ".stagein/displaced") == {
        f"{path}.displaced": theirs for path in ("added", "gone", "state/both")
    }


def test_touching_and_staging_again_do_not_cost_the_kept_version(source, dest, stage, update):
    source.file("a", b"1").file("same", b"same")
    old, tree = stage(), tree_of(dest)
    source.file("a", b"2")
    update()
    stage(force=True)
    for file in (dest / "same", dest / ".stagein/previous/hidden/a"):
        os.utime(file, (1e9, 1e9))
    package.rollback(dest)
    assert_back(dest, old.version, tree)


@pytest.mark.parametrize("lost", ["same", ".stagein/previous/hidden/a"])
def test_a_kept_version_that_is_not_whole_is_refused(source, dest, stage, update, lost):
    source.file("a", b"1").file("same", b"same")
    stage()
    source.file("a", b"2")
    new = update()
    (dest / lost).write_bytes(b"damage")
    tree = tree_of(dest)
    with pytest.raises(package.NotReady, match=rf"(?s)not whole.*\n  {os.path.basename(lost)}: "):
        package.rollback(dest)
    assert (tree_of(dest), package.check(dest).version) == (tree, new.version)
    assert not (dest / ".stagein/work").exists()


def test_only_the_last_update_is_kept(source, dest, stage, update):
    with pytest.raises(package.NotReady, match="no such folder"):
        package.rollback(dest)
    source.file("a", b"1")
    stage()
    source.file("a", b"2")
    second = update()
    source.file("a", b"3")
    update()
    assert package.datasets(dest)[0].previous_version == second.version
    source.file("a", b"4")
    update(keep_previous=False)
    with pytest.raises(package.NotReady, match="--keep-previous"):
        package.rollback(dest)
    assert not (dest / ".stagein/previous").exists()


def test_an_update_that_was_cut_off_is_rolled_back(source, dest, stage, update, monkeypatch):
    source.file("a", b"1")
    old, tree = stage(), tree_of(dest)
    source.file("a", b"2")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_carry_out", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            update()
    steps = (dest / ".stagein/work/clearing").read_text().splitlines()
    assert {json.loads(step)[0] for step in steps} == {"move"}  # which the first release knows
    package.rollback(dest)
    assert_back(dest, old.version, tree)


@pytest.mark.slow
def test_a_rollback_waits_for_jobs(stagein, source, dest, stage, update, start_job):
    source.file("a", b"1\n")
    old, tree = stage(), tree_of(dest)
    source.file("a", b"2\n")
    update()
    job = start_job(dest)
    assert "not rolled back" in stagein("rollback", dest, expect=1).stderr
    assert package.check(dest).waiting is None
    waiting = stagein.start("rollback", dest, "--wait", "10m")
    assert any("for the jobs that hold" in line for line in waiting.stderr)
    assert ask(job, f"cat {dest}/a") == "2"
    stagein.finish(job)
    stagein.finish(waiting)
    assert_back(dest, old.version, tree)


@pytest.mark.parametrize("created", ["2026-02-02 00:00:00", "2026-02-03 00:00:00"])
def test_a_sync_stays_until_there_is_a_newer_version(source, dest, stage, update, caplog, created):
    source.tar("t.tar", {"a": b"1"})
    old = stage()
    source.tar("t.tar", {"a": b"2"})
    bad = update()
    package.rollback(dest)
    stayed = update(created)  # under a later `created`, only its bytes show that it is the same
    assert stayed.version == old.version
    assert bool(stayed.bytes_fetched) == (created != bad.receipt.origin.created)
    assert f"--expect {bad.version}" in caplog.text
    source.tar("t.tar", {"a": b"3"})
    assert update("2026-03-03 00:00:00").version not in (old.version, bad.version)
    assert package.datasets(dest)[0].rolled_back_from is None


def test_staying_is_an_error_once_damaged_and_can_be_overridden(source, dest, stage, update):
    source.file("a", b"1")
    old = stage()
    source.file("a", b"2")
    bad = update()
    package.rollback(dest)
    planned = package.plan(source.folder, dest)
    assert (planned.version, planned.replace) == (old.version, [])
    assert stage(expect=old.version).version == old.version
    (dest / "a").unlink()
    with pytest.raises(package.NotReady, match="is damaged"):
        stage()
    assert stage(expect=bad.version).version == bad.version


@pytest.mark.slow
def test_a_kept_version_gives_way_only_if_that_makes_room(source, disk):
    dest = disk / "dest"

    def update(megabytes, seed):
        source.file("a", noise(megabytes * MIB, seed))
        planned = package.plan(source.folder, dest)
        package.sync(source.folder, dest, no_prefect=True, keep_previous=True)
        return planned

    update(9, 0)
    update(9, 1)
    kept = package.datasets(dest)[0].previous_version
    with pytest.raises(package.DestinationError, match="Too little room"):
        update(20, 2)
    assert package.plan(source.folder, dest).warnings
    assert package.datasets(dest)[0].previous_version == kept
    planned = update(9, 3)
    assert (planned.warnings, "kept previous version" in planned.notes[0]) == ([], True)
    package.rollback(dest)
    assert tree_of(dest) == {"a": sha256(noise(9 * MIB, 1))}
