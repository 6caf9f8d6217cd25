"""Updates and the options of `sync`: what is replaced, what is kept, and whose it is."""

import json
import os
import shutil
import time

import pytest

from tests.support.faulty import FileServer
from tests.support.handmade import MIB, noise, sha256, tarball
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

REF = "cache/hub/datasets--a--b/refs/main"


def test_force_fetches_everything_again(sync, source):
    source.file("a", noise(100))
    sync()
    assert sync("--force")["bytes_fetched"] == 100


def test_a_failed_update_leaves_the_last_version_and_keeps_its_work(stagein, sync, source, dest):
    source.file("a", b"old a").file("b", b"old b")
    version, old = sync()["version"], source.expected
    source.file("a", b"new a").file("b", b"new b")
    (source.folder / "b").write_bytes(b"bad b")

    failed = sync(expect=4)
    assert (failed["staged"], failed["failed"]) == (1, 1)
    assert tree_of(dest) == old
    stagein("check", dest, "--expect", version)

    source.file("b", b"new b")
    assert sync()["bytes_fetched"] == 5
    assert tree_of(dest) == source.expected


def test_prune_removes_only_what_stagein_wrote(sync, source, dest):
    source.file("gone/a", b"a").file("edited", b"e").file("stays", b"s")
    source.tar("t.tar", {"t/old": b"1", "t/sub/old": b"2", "t/empty": None, "t/keep": b"3"})
    sync()
    (dest / "t/mine").write_bytes(b"mine")
    (dest / "edited").write_bytes(b"now mine")
    source.drop("gone/a").drop("edited").tar("t.tar", {"t/empty": None, "t/keep": b"4"})

    assert sync("--prune")["pruned"] == 3
    assert tree_of(dest) == source.expected | {"t/mine": sha256(b"mine")}
    assert tree_of(dest / ".stagein/displaced") == {"edited.displaced": sha256(b"now mine")}
    assert sorted(os.listdir(dest / "t")) == ["empty", "keep", "mine"]
    assert not (dest / "gone").exists()


def test_a_file_and_a_folder_can_swap_places(stagein, sync, source, dest):
    source.file("x", b"file").file("y/inner/z", b"z").tar("t.tar", {"l": "y", "m/n": b"n"})
    sync()
    source.drop("x").drop("y/inner/z")
    shutil.rmtree(source.folder / "y")
    source.file("x/inner", b"i").file("y", b"file").tar("t.tar", {"l/k": b"k", "m": "x"})
    sync()
    assert tree_of(dest) == source.expected
    stagein("check", dest)


def test_a_member_can_move_between_items(sync, source, dest):
    source.tar("t.tar", {"t/a": b"a", "t/b": b"b"})
    sync()
    source.tar("t.tar", {"t/a": b"a"}).file("t/b", b"b2")
    sync("--prune")
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize("staged_before", [False, True])
@pytest.mark.parametrize("clash", [{"t/a": b"other"}, {"t": "elsewhere"}])
def test_two_items_may_not_write_one_path(sync, source, dest, clash, staged_before):
    source.file("t/a", b"a").file("elsewhere/a", b"e")
    if staged_before:
        sync()
    before = tree_of(dest)
    source.tar("clash.tar", clash)
    assert "Two items" in sync(expect=4)["error"]
    assert tree_of(dest) == before


def test_only_stages_whole_items_and_check_must_know(stagein, sync, source, dest):
    source.file("tok/a", b"a").file("big", noise(100), parts=2).tar("t.tar", {"t/x": b"x"})
    sync("--only", "tok", "--only", "*.tar")
    assert tree_of(dest).keys() == {"tok/a", "t/x"}
    assert "only a part" in stagein("check", dest, expect=1).stderr
    stagein("check", dest, "--only", "big", expect=1)
    stagein("check", dest, "--only", "*.tar", "--only", "tok/")

    assert sync("--only", "big", "--prune")["bytes_fetched"] == 100
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected
    stagein("check", dest)


def test_a_stale_manifest_is_refused_unless_allowed(sync, source, dest):
    source.file("a", b"new")
    sync()
    source.file("a", b"old").save(created="2025-12-31T23:59:59")
    assert "--allow-older" in sync(expect=2)["error"]
    assert (dest / "a").read_bytes() == b"new"
    sync("--allow-older")
    assert (dest / "a").read_bytes() == b"old"
    source.save(created="2020-01-01", host="another")
    sync()
    source.save(created="01/02")
    assert "Cannot tell whether" in sync()["log"]


def test_someones_file_is_adopted_if_it_verifies(stagein, sync, source, dest):
    source.file("joined", noise(9 * MIB), parts=2).tar("t.tar", {"t/x": b"x", "t/l": "x"})
    (dest / "t").mkdir(parents=True)
    (dest / "joined").write_bytes(noise(9 * MIB))
    (dest / "t/x").write_bytes(b"x")
    (dest / "t/l").symlink_to("x")
    assert sync()["bytes_fetched"] == (source.folder / "t.tar").stat().st_size
    assert tree_of(dest) == source.expected
    assert (dest / "joined").stat().st_nlink == 1
    stagein("check", dest)


@pytest.mark.parametrize(
    ("path", "content"),
    [("d/a", b"longer"), ("d/a", b"A"), ("t/x", b"X"), ("d", b"file"), ("d/a/in", b"folder")],
)
def test_someones_other_file_is_in_the_way_until_overwrite(sync, source, dest, path, content):
    source.file("d/a", b"a").tar("t.tar", {"t/x": b"x"})
    (dest / path).parent.mkdir(parents=True)
    (dest / path).write_bytes(content)
    assert "--overwrite" in sync(expect=5)["error"]
    assert tree_of(dest) == {path: sha256(content)}

    sync("--overwrite")
    assert tree_of(dest) == source.expected
    assert (dest / ".stagein/displaced" / f"{path}.displaced").read_bytes() == content


def test_a_displaced_file_is_not_lost_to_the_next_one(sync, source, dest):
    source.file("keep", b"k")
    for number in range(2):
        sync("--prune")
        (dest / "a").write_bytes(b"mine %d" % number)
        source.file("a", b"a")
        sync("--overwrite")
        source.drop("a")
    assert set(tree_of(dest / ".stagein/displaced").values()) == {
        sha256(b"mine 0"),
        sha256(b"mine 1"),
    }


def test_nothing_is_written_through_someones_link(sync, source, dest, tmp_path):
    source.file("d/a", b"a")
    (tmp_path / "outside").mkdir()
    dest.mkdir()
    (dest / "d").symlink_to(tmp_path / "outside")
    sync(expect=5)
    sync("--overwrite")
    assert tree_of(dest) == source.expected
    assert os.listdir(tmp_path / "outside") == []


def test_mutable_files_are_reported_and_not_restored(stagein, sync, source, dest):
    members = {REF: b"first", "cache/blob": b"blob"}
    source.tar("cache.tar", members).file("state.json", b"{}")
    sync("--mutable", "*.json")
    (dest / REF).write_bytes(b"the job's")
    (dest / "state.json").write_bytes(b'{"step": 1}')
    checked = stagein("check", dest, "--json").json
    assert {found["path"] for found in checked["changed_mutable"]} == {REF, "state.json"}
    assert sync("--mutable", "*.json")["bytes_fetched"] == 0

    (dest / "cache/blob").unlink()
    assert sync("--mutable", "*.json")["staged"] == 1
    assert (dest / REF).read_bytes() == b"the job's"

    source.tar("cache.tar", members | {REF: b"second"})
    sync("--mutable", "*.json")
    assert (dest / REF).read_bytes() == b"second"
    assert (dest / "state.json").read_bytes() == b'{"step": 1}'

    sync()
    assert tree_of(dest) == source.expected
    jobs = {REF: sha256(b"the job's"), "state.json": sha256(b'{"step": 1}')}
    assert tree_of(dest / ".stagein/displaced") == {f"{p}.displaced": jobs[p] for p in jobs}


def test_prune_does_not_follow_someones_link_to_a_folder(sync, source, dest, tmp_path):
    source.file("x/a", b"a").file("keep", b"k")
    sync()
    (dest / "x").rename(tmp_path / "moved")
    (dest / "x").symlink_to(tmp_path / "moved")
    source.drop("x/a")
    sync("--prune")
    assert os.listdir(tmp_path / "moved") == ["a"]


def test_only_costs_the_other_items_neither_their_work_nor_their_cache(sync, source, dest):
    source.tar("cache.tar", {REF: b"first", "cache/blob": b"blob"}).file("a", b"a").file("b", b"b")
    sync()
    (dest / REF).write_bytes(b"the job's")
    source.file("a", b"new a").file("b", b"new b")
    (source.folder / "b").write_bytes(b"bad b")
    sync(expect=4)
    source.file("b", b"new b")
    sync("--only", "./b")
    assert sync()["bytes_fetched"] == 0
    assert (dest / "a").read_bytes() == b"new a"


def test_an_update_removes_the_indexes_that_it_outdates(stagein, sync, source, dest):
    for name in "ab":
        source.file(f"w/{name}.tar", tarball({f"{name}.jpg": b"j", f"{name}.txt": b"t"}))
    sync()
    written = stagein("index", dest, "--json").json["written"]
    assert "w/sizes.json" in written
    source.drop("w/b.tar")
    assert "w/sizes.json" in sync("--prune")["log"]
    assert tree_of(dest) == source.expected


def test_mirrors_are_tried_in_order(sync, source, dest, tmp_path):
    source.file("a", b"a").file("b", b"b").file("c", b"c")
    first = shutil.copytree(source.folder, tmp_path / "first")
    (first / "b").unlink()
    (first / "c").write_bytes(b"C")
    manifest = shutil.move(source.folder / "manifest.json", tmp_path / "any name.txt")
    with FileServer(source.folder) as second:
        sync("--from", first, "--from", second.url, url=manifest)
        assert second.script.bytes_served("a") == 0
    assert tree_of(dest) == source.expected


def test_limit_rate_holds_over_all_connections(sync, source, server):
    for name in "abcd":
        source.file(name, noise(2 * MIB, name))
    sync("--limit-rate", "2M", url=server.url)
    # A limit is a floor under the time, which no slow machine can break.
    assert time.monotonic() - server.script.requests("a")[0].at > 3.0


@pytest.mark.parametrize("file", ["receipt", "records"])
def test_damaged_state_is_never_ready_and_says_what_to_do(stagein, sync, source, dest, file):
    source.file("a", noise(100)).file("b", b"b")
    sync()
    os.truncate(dest / ".stagein" / file, 50)
    assert "is damaged" in stagein("check", dest, expect=1).stderr
    assert "Remove the .stagein folder" in sync(expect=5)["error"]
    shutil.rmtree(dest / ".stagein")
    assert sync()["bytes_fetched"] == 0


def test_a_receipt_of_a_later_format_is_left_alone(sync, source, dest):
    source.file("a", b"a")
    sync()
    receipt = dest / ".stagein/receipt"
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"format": 99}))
    assert "newer stagein" in sync(expect=5)["error"]
