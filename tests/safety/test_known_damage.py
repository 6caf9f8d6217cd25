"""Damage that is known is never published, and a mark goes only when the bytes were proven."""

import pyarrow.parquet as pq
import pytest

from tests.auditing.helpers import flip
from tests.shards.helpers import pairs
from tests.support.handmade import noise
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


@pytest.fixture
def waiting(stagein, sync, source, dest, start_job):
    """An update that a job has kept from being published, and that reuses the member `t/same`."""
    source.tar("t.tar", {"t/same": b"the same", "t/changed": b"1"})
    sync()
    source.tar("t.tar", {"t/same": b"the same", "t/changed": b"2"})
    job = start_job(dest)
    sync(expect=1)
    stagein.finish(job)
    assert (dest / "t/same").stat().st_nlink == 2


@pytest.mark.parametrize("audited", [True, False])
def test_a_waiting_update_does_not_publish_rot(waiting, stagein, sync, source, dest, audited):
    flip(dest / "t/same")
    if audited:
        stagein("audit", dest, "--no-prefect", expect=1)
    sync()
    assert tree_of(dest) == source.expected


def test_a_waiting_update_does_not_undo_a_repair(waiting, stagein, sync, source, dest, tmp_path):
    (old := tmp_path / "old").mkdir()
    type(source)(old).tar("t.tar", {"t/same": b"the same", "t/changed": b"1"})
    flip(dest / "t/same")
    stagein("audit", dest, "--no-prefect", "--repair", "--source", old)
    sync()
    assert tree_of(dest) == source.expected


def test_rot_during_the_wait_is_not_published(stagein, sync, source, dest, start_job, start_sync):
    source.tar("t.tar", {"t/same": b"the same", "t/changed": b"1"})
    sync()
    source.tar("t.tar", {"t/same": b"the same", "t/changed": b"2"})
    job, update = start_job(dest), start_sync()
    flip(dest / "t/same")
    stagein.finish(job)
    stagein.finish(update)
    assert tree_of(dest) == source.expected


@pytest.fixture
def wrong_order(sync, source):
    source.file("join", noise(4000), parts=2).manifest["joins"]["join"]["parts"].reverse()
    source.save()
    sync("--verify", "parts")


def test_nothing_weaker_clears_what_the_sha256_found(wrong_order, stagein, sync, dest):
    stagein("audit", dest, "--no-prefect", "--sha256", expect=1)
    assert "sha256" in stagein("audit", dest, "--no-prefect", expect=1).stderr
    stagein("check", dest, expect=1)
    stagein("audit", dest, "--no-prefect", "--repair", expect=4)
    stagein("check", dest, expect=1)
    assert "order of parts" in sync("--verify", "parts", expect=4)["error"]
    stagein("check", dest, expect=1)


def test_verify_all_finds_and_marks_what_parts_let_pass(wrong_order, stagein, sync, source, dest):
    sync("--verify", "all", expect=4)
    stagein("check", dest, expect=1)
    source.file("join", noise(4000), parts=2)
    sync()
    assert tree_of(dest) == source.expected
    stagein("check", dest)


@pytest.mark.parametrize("others", [0, 201], ids=["planned", "idle"])
def test_verify_all_proves_from_the_disk(sync, source, dest, others):
    for number in range(others):
        source.file(f"small/{number}", b"%d" % number)
    source.file("join", noise(4000), parts=2)
    first, again = sync("--verify", "parts"), sync("--verify", "all")
    assert (again["version"], again["bytes_fetched"]) == (first["version"], 0)
    [catalog] = dest.glob(".stagein/catalog/files.*")
    assert set(pq.read_table(catalog)["verified_by"].to_pylist()) == {"sha256"}
    assert sync("--verify", "all")["staged"] == 0


def test_unreadable_marks_are_found_again_by_the_sha256(wrong_order, stagein, dest):
    stagein("audit", dest, "--no-prefect", "--sha256", expect=1)
    next(dest.glob(".stagein/damaged*")).write_text("{")
    stagein("audit", dest, "--no-prefect", expect=1)
    stagein("check", dest, expect=1)


def test_a_rollback_does_not_publish_rot_from_the_kept_version(stagein, sync, source, dest):
    source.file("a", b"old")
    sync()
    source.file("a", b"new")
    sync("--keep-previous")
    flip(next(dest.glob(".stagein/previous/**/a")))
    assert "a: content changed" in stagein("rollback", dest, expect=1).stderr
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize("flags", [(), ("--allow-damage",)], ids=str)
def test_an_update_mends_a_cached_shard_that_has_rotted(sync, source, dest, flags):
    source.file("0.tar", pairs("a", "b", "c"))
    sync()
    flip(dest / "0.tar", 2048 + 150)  # in the third header
    source.file("new", b"new")
    assert sync(*flags)["warnings"] == []
    assert tree_of(dest) == source.expected


def test_rot_in_a_mutable_file_is_remembered_until_it_is_no_longer_one(stagein, sync, source, dest):
    source.file("notes", b"right")
    sync("--mutable", "notes")
    flip(dest / "notes")
    stagein("audit", dest, "--no-prefect", "--repair")
    stagein(
        "hold",
        dest,
        "--",
        stagein.program,
        "sync",
        source.folder,
        dest,
        "--no-prefect",
        "--mutable",
        "notes",
    )
    sync()
    assert tree_of(dest) == source.expected


def test_a_copy_of_damaged_shards_needs_consent_too(sync, source, dest, tmp_path):
    source.file("0.tar", pairs("a", "b", "c")[:4200])
    sync("--allow-damage")
    assert "--allow-damage" in sync(url=dest, to=tmp_path / "copy", expect=4)["error"]
    sync("--allow-damage", url=dest, to=tmp_path / "copy")
