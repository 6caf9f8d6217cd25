"""While a destination is ready, a job that searches it finds the version and nothing else."""

import io
import json
import os
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.auditing.helpers import flip
from tests.safety.searches import found_by_a_job
from tests.shards.helpers import pairs
from tests.support.handmade import noise
from tests.support.trees import tree_of

LATER = "2026-02-02 00:00:00"


def table(rows):
    pq.write_table(pa.table({"n": range(rows)}), out := io.BytesIO())
    return out.getvalue()


@pytest.mark.slow
def test_state_catalogs_audits_kept_and_displaced_files_are_not_found(stagein, sync, source, dest):
    source.file("a.jsonl", b"1\n").file("set.parquet/0.parquet", table(5)).file("x.tar", pairs("a"))
    (dest / "b.json").mkdir(parents=True)
    (dest / "b.json/notes.txt").write_text("mine")
    source.file("b.json", b"{}")
    sync("--overwrite")
    source.file("a.jsonl", b"2\n").file("set.parquet/0.parquet", table(8000)).save(created=LATER)
    sync("--keep-previous")
    stagein("audit", dest, "--no-prefect")
    stagein("hold", dest, "--", "true")

    assert found_by_a_job(dest) == {*source.expected, "set.parquet"}
    assert duckdb.sql(f"select count(*) from '{dest}/**/*.parquet'").fetchall() == [(8000,)]
    assert pq.read_table(dest / ".stagein/catalog/files.pq").num_rows == 4
    stagein("rollback", dest)
    assert found_by_a_job(dest) == {*source.expected, "set.parquet"}
    assert (dest / "a.jsonl").read_bytes() == b"1\n"


@pytest.mark.slow
def test_an_update_under_way_or_waiting_is_not_found(
    stagein, sync, source, server, dest, start_job
):
    source.file("a.jsonl", b"1\n").tar("t.tar", {"t.jpg/0.jpg": b"old"})
    sync("--split", "0/1", url=server.url)
    staged, job = found_by_a_job(dest), start_job(dest)
    source.file("a.jsonl", b"2\n").file("0.tar", pairs("a")).save(created=LATER)
    source.tar("t.tar", {"t.jpg/0.jpg": b"new", "t.jpg/1.jpg": noise(2 << 20), "l.jpg": "t.jpg"})
    update = stagein.start("sync", server.url, dest, "--no-prefect", "--split", "0/1")
    while update.poll() is None:
        assert found_now(dest) in (staged, None)
    stagein.finish(update, expect=1)
    assert found_by_a_job(dest) == staged
    stagein.finish(job)
    assert sync("--split", "0/1", url=server.url)["bytes_fetched"] == 0
    assert source.expected.items() <= tree_of(dest).items()


def found_now(dest):
    try:
        return found_by_a_job(dest)
    except FileNotFoundError:  # a folder was renamed in mid-search
        return None


@pytest.mark.slow
def test_a_first_part_is_found_once_and_has_a_view_for_its_loader(stagein, sync, source, dest):
    source.file("set/0.tar", pairs("a", "b")).file("set/1.tar", pairs("c"))
    (source.folder / "set/1.tar").write_bytes(pairs("x"))
    sync("--first", "set/0.tar", expect=4)
    view = Path(stagein("check", dest, "--only", "set/0.tar", "--json").json["path"])
    assert found_by_a_job(dest) == {"set/0.tar"}
    (view / "set/0.tar").unlink()  # as by a purge
    stagein("hold", dest, "--only", "set/0.tar", "--", "true")
    [listed] = json.loads((view / "shardindex.json").read_text())["shardlist"]
    assert (view / listed["url"]).samefile(dest / "set/0.tar")
    assert pq.read_table(view / ".stagein/catalog/samples.pq").num_rows == 2

    source.file("set/1.tar", pairs("c"))
    sync()
    assert found_by_a_job(dest) == source.expected.keys()
    stagein("remove", dest)
    assert not os.path.lexists(view)


def test_a_dropped_shard_leaves_the_tree_and_comes_back_without_a_fetch(sync, source, dest):
    source.file("0.tar", pairs("a")).file("1.tar", pairs("b")).tar("t.tar", {"t/a.jpg": b"a"})
    sync()
    source.drop("1.tar").drop("t.tar")
    assert sync()["left_over"] == 2
    assert found_by_a_job(dest) == {"0.tar"}
    assert not (dest / "t").exists()
    source.file("1.tar", pairs("b")).tar("t.tar", {"t/a.jpg": b"a"})
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected
    assert not (dest / ".stagein/aside").exists()


def test_another_shares_shards_leave_the_tree(sync, source, dest, tmp_path):
    for number in range(6):
        source.file(f"{number}.tar", pairs(f"key{number}"))
    sync("--split", "0/2")
    sync("--split", "1/2")
    sync("--split", "1/2", to=tmp_path / "fresh")
    assert found_by_a_job(dest) == found_by_a_job(tmp_path / "fresh")


def test_what_is_set_aside_goes_with_the_next_update_or_with_prune(sync, source, dest):
    source.file("stays", b"s").file("first", b"1").file("second", b"2")
    sync()
    source.drop("first")
    sync()
    source.drop("second")
    sync()
    assert [path.name for path in dest.glob(".stagein/aside/*/hidden/*")] == ["second"]
    assert sync("--prune")["pruned"] == 1
    assert not (dest / ".stagein/aside").exists()


def test_parts_that_are_staged_in_turn_are_not_fetched_again_for_the_whole(sync, source, dest):
    for name in "abc":
        source.file(f"{name}.jsonl", name.encode())
    for name in "abc":
        sync("--only", f"{name}.jsonl", "--prune")
        assert found_by_a_job(dest) == {f"{name}.jsonl"}
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize("way", ["sync", "rollback"])
def test_a_private_folder_comes_back_private(stagein, sync, source, dest, way):
    source.file("stays", b"s").tar("t.tar", {"t": None, "t/a": b"a"})
    sync()
    (dest / "t").chmod(0o700)
    source.drop("t.tar")
    sync(*["--keep-previous"] * (way == "rollback"))
    source.tar("t.tar", {"t": None, "t/a": b"a"})
    sync() if way == "sync" else stagein("rollback", dest)
    assert (dest / "t").stat().st_mode & 0o777 == 0o700


def test_rot_among_the_files_set_aside_does_not_come_back(sync, source, dest):
    source.file("stays", b"s").file("a.txt", b"content")
    sync()
    source.drop("a.txt")
    sync()
    flip(next(dest.glob(".stagein/aside/*/hidden/a^txt")))
    source.file("a.txt", b"content")
    assert sync()["bytes_fetched"] == len(b"content")
    assert tree_of(dest) == source.expected


def test_names_with_carets_and_of_the_greatest_length_survive_an_update(
    stagein, sync, source, dest
):
    names = ["^", "^^/x", "a^b.c", "a.b^c", "^stagein/x.json", ".^/.json", "n" * 250 + ".json"]
    source.file("stays", b"s")
    sync()
    for content in (b"1", b"2"):
        old = source.expected
        source.tar("t.tar", {f"t/{name}": content + name.encode() for name in names})
        for name in names:
            source.file(name, content + name.encode())
        sync("--keep-previous")
        assert tree_of(dest) == source.expected
    stagein("rollback", dest)
    assert tree_of(dest) == old


NAMES = st.text(".^as", min_size=1, max_size=4).filter(lambda name: name not in (".", ".."))


@given(st.lists(NAMES | st.sampled_from([".stagein", "^stagein"]), min_size=1).map("/".join))
def test_a_disguise_can_be_undone_and_never_leaves_its_tree(path):
    from stagein.destination.hidden import disguised, is_state

    hidden = disguised(path)
    assert (disguised(hidden), len(hidden), is_state(hidden)) == (path, len(path), is_state(path))
    assert not {".", ".."} & set(hidden.split("/"))
