"""No edit, no source and no other data set is lost to a command with default settings."""

import os

import pytest

from tests.auditing.helpers import flip
from tests.safety.searches import displaced_contents
from tests.shards.helpers import pairs, put, small_mds, write_mds_set
from tests.support.handmade import Handmade, tarball
from tests.support.trees import sha256_of, tree_of

pytestmark = pytest.mark.slow
EDIT = b"my edit"
CHANGES = {
    "nothing": lambda source: source,
    "that file": lambda source: source.file("d/a", b"new").tar("t.tar", {"t/m": b"new"}),
    "dropped": lambda source: source.drop("d/a").drop("t.tar"),
    "its folder a file": lambda source: (
        source.drop("d/a").drop("t.tar"),
        (source.folder / "d").rmdir(),
        source.file("d", b"file").file("t", b"file"),
    ),
}


@pytest.fixture
def staged(sync, source):
    source.file("d/a", b"a").file("stays", b"s").tar("t.tar", {"t/m": b"m"})
    sync()


@pytest.mark.parametrize("flags", [(), ("--prune", "--force")], ids=" ".join)
@pytest.mark.parametrize("change", CHANGES)
def test_a_sync_saves_an_edit_and_names_it(staged, sync, source, dest, change, flags):
    for path in ("d/a", "t/m"):
        (dest / path).write_bytes(EDIT)
    CHANGES[change](source)
    done = sync(*flags)
    assert displaced_contents(dest) == [EDIT, EDIT]
    assert sorted(done["displaced"]) == ["d/a", "t/m"]
    assert tree_of(dest) == source.expected


def test_a_rollback_saves_an_edit(staged, stagein, sync, source, dest):
    old = source.expected
    source.file("d/a", b"new").file("added", b"new")
    sync("--keep-previous")
    for path in ("d/a", "added"):
        (dest / path).write_bytes(EDIT)
    assert sorted(stagein("rollback", dest, "--json").json["displaced"]) == ["added", "d/a"]
    assert (tree_of(dest), displaced_contents(dest)) == (old, [EDIT, EDIT])


def test_a_repair_saves_an_edit(staged, stagein, source, dest):
    for path in ("d/a", "t/m"):
        (dest / path).write_bytes(EDIT)
    done = stagein("audit", dest, "--repair", "--no-prefect", "--json").json
    assert (tree_of(dest), displaced_contents(dest)) == (source.expected, [EDIT, EDIT])
    assert done["displaced"] == ["d/a", "t/m"]


def test_a_second_edit_does_not_take_the_place_of_the_first(staged, sync, dest):
    for content in (b"first", b"second"):
        (dest / "d/a").write_bytes(content)
        sync()
    assert displaced_contents(dest) == [b"first", b"second"]


def test_rot_and_a_touch_are_no_edits(staged, stagein, sync, source, dest):
    flip(dest / "d/a")
    stagein("audit", dest, "--no-prefect", expect=1)
    os.utime(dest / "t/m", (1e9, 1e9))
    source.tar("t.tar", {"t/m": b"new"})
    sync()
    assert (tree_of(dest), displaced_contents(dest)) == (source.expected, [])


@pytest.fixture
def in_place(sync, source):
    source.file("0.tar", pairs("a")).file("1.tar", pairs("b"))
    source.file("x.tar", tarball({"x/member": b"m"}))
    own = tree_of(source.folder)
    sync(to=source.folder)
    return lambda: own.items() <= tree_of(source.folder).items()


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("--split", "0/2", "--prune"), 2),
        (("--only", "0.tar", "--replace", "--prune"), 2),
        (("--extract", "x.tar", "--prune"), 0),
        (("--extract", "x.tar"), 0),
        (("--force", "--keep-previous"), 0),
    ],
    ids=str,
)
def test_a_source_in_its_destination_stays(in_place, stagein, sync, source, flags, code):
    sync(*flags, to=source.folder, expect=code)
    assert in_place()
    stagein("remove", source.folder)
    assert in_place()
    assert not (source.folder / "x").exists()


def test_it_stays_when_another_source_takes_the_folder(in_place, stagein, sync, source, tmp_path):
    (tmp_path / "other").mkdir()
    other = Handmade(tmp_path / "other", host="other").file("0.tar", pairs("z"))
    assert "in the way" in sync("--prune", url=other.folder, to=source.folder, expect=5)["error"]
    other.drop("0.tar").file("new", b"new")
    sync("--prune", "--replace", url=other.folder, to=source.folder)
    stagein("remove", source.folder)
    assert in_place()


def test_overwrite_does_not_move_a_source(sync, source):
    source.file("a", b"source").tar("t.tar", {"t.tar": b"a member"})
    own = tree_of(source.folder)
    assert "never moves" in sync("--overwrite", to=source.folder, expect=5)["error"]
    assert tree_of(source.folder) == own


def test_an_mds_index_that_is_the_source_stays(stagein, sync, tmp_path):
    folder = tmp_path / "mds"
    write_mds_set(folder, {"shard.00000.mds": small_mds([b"a", b"b"])})
    own = tree_of(folder)
    sync("--overwrite", url=folder, to=folder, expect=None)
    stagein("remove", folder)
    assert tree_of(folder) == own


@pytest.mark.parametrize("kind", ["files", "tarball"])
def test_an_unrelated_source_needs_replace(staged, stagein, sync, source, dest, tmp_path, kind):
    (tmp_path / "other").mkdir()
    other = Handmade(tmp_path / "other")
    other.file("b", b"b") if kind == "files" else other.tar("t.tar", {"u/b": b"b"})
    assert "--replace" in sync(url=other.folder, expect=2)["error"]
    stagein("plan", other.folder, dest, expect=2 if kind == "files" else 0)
    assert tree_of(dest) == source.expected
    sync("--replace", url=other.folder)
    assert tree_of(dest) == other.expected


def test_the_same_source_may_rename_everything(staged, sync, source, dest):
    source.drop("d/a").drop("stays").drop("t.tar").file("renamed", b"r")
    sync(url=source.folder / "manifest.json")
    assert tree_of(dest) == source.expected


def test_an_older_manifest_is_noticed_after_a_purge_of_the_receipt(staged, sync, source, dest):
    next(dest.glob(".stagein/receipt*")).unlink()
    source.file("d/a", b"stale").save(created="2025-01-01 00:00:00")
    assert "--allow-older" in sync(expect=2)["error"]
    assert (dest / "d/a").read_bytes() == b"a"


@pytest.mark.parametrize("linked", ["files", "folder"])
def test_a_source_of_links_into_the_destination_keeps_its_files(
    stagein, sync, source, dest, linked
):
    for name in ("0", "1"):
        put(dest / f"d/{name}.tar", pairs(name))
    own = tree_of(dest)
    for path in own if linked == "files" else ["d"]:
        (source.folder / path).parent.mkdir(exist_ok=True)
        (source.folder / path).symlink_to(dest / path)
    assert sync("--no-manifest")["bytes_fetched"] == 0
    sync("--no-manifest", "--split", "0/2", "--prune", expect=2)
    stagein("remove", dest)
    assert tree_of(dest) == own


@pytest.mark.parametrize("mirrors", [0, 1])
def test_a_list_in_place_is_read_again_and_never_copied(stagein, sync, dest, tmp_path, mirrors):
    def list_files(*names):
        lines = (f"{sha256_of(dest / name)}  {name}\n" for name in names)
        (dest / "SHA256SUMS").write_text("".join(lines))

    (tmp_path / "empty").mkdir()
    flags = ["--from", dest, "--from", tmp_path / "empty"] * mirrors
    inodes = {name: put(dest / name, name.encode()).stat().st_ino for name in "ab"}
    list_files("a", "b")
    sync(*flags, url=dest)
    assert sync("--force", *flags, url=dest)["bytes_fetched"] == 0
    list_files("a")
    sync("--prune", *flags, url=dest)
    stagein("remove", dest)
    assert {name: (dest / name).stat().st_ino for name in "ab"} == inodes


def test_a_changed_source_in_place_fails_by_its_hash(in_place, sync, source):
    (source.folder / "0.tar").write_bytes(pairs("z"))
    assert "sha256" in sync(to=source.folder, expect=4)["error"]
    assert (source.folder / "0.tar").read_bytes() == pairs("z")


def test_an_unrelated_source_is_noticed_after_a_purge_of_the_receipt(staged, sync, dest, tmp_path):
    next(dest.glob(".stagein/receipt*")).unlink()
    (tmp_path / "other").mkdir()
    other = Handmade(tmp_path / "other").file("b", b"b")
    assert "--replace" in sync("--prune", url=other.folder, expect=2)["error"]


def test_folders_keep_their_modes_in_the_tree_and_out_of_it(sync, source, dest):
    source.file("train/1", b"1")
    sync()
    (dest / "train").chmod(0o2770)
    put(dest / "private/key", b"secret").parent.chmod(0o700)
    source.drop("train/1").file("train/2", b"2").file("private", b"a file")
    sync("--overwrite")
    folders = dest / "train", dest / ".stagein/displaced/private"
    assert [folder.stat().st_mode & 0o7777 for folder in folders] == [0o2770, 0o700]
