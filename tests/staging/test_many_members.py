"""Tarballs with more members than are ever held in memory, or settled in one query."""

import os

import pytest

from benchmarks.measure import measure
from stagein.shards.discovery import MOST_NAMED
from tests.support.command import STAGEIN
from tests.support.handmade import sha256
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

ODD_NAME = os.fsdecode(b"t/\xff")


def numbered(count, content, pattern="t/{}"):
    return {pattern.format(number): content for number in range(count)}


def test_names_like_those_of_shards_cost_no_memory(source, tmp_path):
    def peak(*patterns):
        members = {}
        for pattern in patterns:
            members |= numbered(40_000 // len(patterns), b"x", pattern)
        source.tar("t.tar", members)
        command = [STAGEIN, "sync", source.folder, tmp_path / str(len(patterns)), "--no-prefect"]
        return measure(command, {}, tmp_path, flush=False)[0].memory_bytes

    named = peak("t/{}.bin", "t/{}_.doc_lengths.npy", "t/{}.tar", "t/{}/index.json")
    assert named - peak("t/{}.dat") < 40e6  # it would be 80 MB at 2 KB each


def test_the_receipt_names_the_first_damaged_shards_and_counts_the_rest(sync, source, dest):
    source.tar("t.tar", numbered(MOST_NAMED + 7, bytes([1, 0, 0, 0, 99, 0, 0, 0]), "t/{}.mds"))
    *named, last = sync("--allow-damage")["warnings"]
    assert [warning.split()[0] for warning in named] == [f"t/{n}.mds" for n in range(MOST_NAMED)]
    assert last == "7 more findings of this kind."
    assert tree_of(dest) == source.expected


def test_an_update_tells_each_file_apart_among_many(stagein, sync, source, dest):
    dropped, folder = numbered(700, b"dropped", "t/gone/{}/a"), numbered(700, b"in", "t/swap/{}")
    source.tar("t.tar", numbered(1200, b"old") | dropped | folder | {ODD_NAME: b"old"})
    sync()
    old = source.expected
    (dest / "t/theirs").write_bytes(b"theirs")
    changes = numbered(900, b"new") | {"t/swap": b"file", "t/theirs": b"ours", ODD_NAME: b"new"}
    source.tar("t.tar", numbered(1200, b"old") | changes)

    assert "t/theirs" in sync("--prune", expect=5)["log"]
    assert tree_of(dest) == old | {"t/theirs": sha256(b"theirs")}
    result = sync("--prune", "--overwrite", "--keep-previous")
    assert result["pruned"] == 1400
    assert tree_of(dest / ".stagein/displaced") == {"t/theirs.displaced": sha256(b"theirs")}
    assert tree_of(dest) == source.expected
    assert not (dest / "t/gone").exists()
    assert not (dest / ".stagein/work").exists()
    change = stagein("history", dest, "--json").json["versions"][-1]["difference"]
    assert (change["added"], change["changed"], change["removed"]) == (2, 901, 1400)

    stagein("rollback", dest)
    assert tree_of(dest) == old


def test_many_dropped_members_are_set_aside_and_pruned_later(sync, source, dest):
    source.tar("t.tar", numbered(1500, b"old"))
    sync()
    (dest / "t/1400").write_bytes(b"now a job's")
    source.tar("t.tar", numbered(700, b"new"))
    done = sync()
    assert (done["left_over"], done["displaced"]) == (799, ["t/1400"])
    assert tree_of(dest) == source.expected
    assert sync("--prune")["pruned"] == 799
    assert not (dest / ".stagein/aside").exists()
    assert (dest / ".stagein/displaced/t/1400.displaced").read_bytes() == b"now a job's"


def test_two_tarballs_may_share_a_large_folder_but_no_file(sync, source, dest):
    source.tar("a.tar", numbered(600, b"a", "t/a{}")).tar("b.tar", numbered(600, b"b", "t/b{}"))
    sync()
    before = source.expected
    assert tree_of(dest) == before
    source.tar("b.tar", numbered(600, b"new", "t/b{}") | {"t/a300": b"b"})
    assert "Two items of the manifest write t/a300" in sync(expect=4)["log"]
    assert tree_of(dest) == before
