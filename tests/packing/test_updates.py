"""An update moves only what changed, judged by bytes."""

import json
import random
import shutil

import pytest

from stagein.errors import SourceChanged
from stagein.packing import cuts, deletions, tree
from tests.packing.folders import fill, manifest_of, packed, synced, whole_tree
from tests.support.handmade import MIB, noise
from tests.support.trees import tree_of

PART = 64 << 10


@pytest.fixture
def small_tarballs(monkeypatch):
    monkeypatch.setattr(cuts, "LEAST_BYTES", 4096)


def members(count, folder="set"):
    return {f"{folder}/{n % 7}/{n:04}": noise(300 + n % 900, n) for n in range(count)}


def tarballs(out):
    manifest = manifest_of(out)
    entries = manifest["files"] | manifest["joins"]
    return {name: entry["sha256"] for name, entry in entries.items() if "extract_to" in entry}


@pytest.mark.slow
def test_an_append_moves_at_most_two_parts(stagein, s3, machine, dest, tmp_path):
    content = noise(32 * PART - 100)
    data, url = fill(tmp_path / "data", {"train.bin": content}), s3.new_url()
    packed(data, url, part_bytes=PART)
    synced(url, dest)
    (data / "train.bin").write_bytes(content + noise(1000, 1))
    machine("b")
    update = stagein("pack", data, url, "--json").json
    assert 0 < update["bytes_written"] <= 2 * PART
    result = synced(url, dest)
    assert 0 < result.bytes_fetched <= 2 * PART
    assert (tree_of(dest), result.version) == (tree_of(data), update["version"])


@pytest.mark.slow
def test_a_changed_member_moves_at_most_a_tenth(s3, machine, dest, tmp_path):
    files = {f"set/{number:03}": noise(MIB // 4, number) for number in range(200)}
    data, url = fill(tmp_path / "data", files), s3.new_url()
    size = packed(data, url, tarred=["set"]).bytes
    synced(url, dest)
    (data / "set/100").write_bytes(b"another size")
    machine("b")
    update, result = packed(data, url), synced(url, dest)
    assert 0 < update.bytes_written <= size / 10
    assert 0 < result.bytes_fetched <= size / 10
    assert (tree_of(dest), result.version) == (tree_of(data), update.version)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["deep/set", "."])
def test_any_edit_moves_only_its_own_tarball(small_tarballs, machine, folder, out, dest, tmp_path):
    data, choose = fill(tmp_path / "data", members(150, "deep/set")), random.Random(1).choice
    fill(data, {"deep/set/6/link": "../0/../1/0001", "deep/set/3/empty": None})
    packed(data, out, tarred=[folder])
    synced(out, dest)
    assert len(tarballs(out)) > 20
    edits = [
        lambda file: file.write_bytes(noise(2000)),
        lambda file: file.unlink(),
        lambda file: file.with_suffix(".\udcff new").write_bytes(b"new"),
        lambda file: file.with_suffix(".link").symlink_to("../5/../0"),
    ]
    for step, edit in enumerate(edits * 2):
        before = tarballs(out)
        edit(choose(sorted(data.glob("deep/set/*/0???"))))
        machine(f"m{step}")
        update = packed(data, out)
        assert len(before.items() - tarballs(out).items()) == len(update.written) == 1
        assert update.deletions.files == (step % 4 == 1)
        assert synced(out, dest, prune=True).version == update.version
        assert whole_tree(dest) == whole_tree(data)


@pytest.mark.parametrize("prune", [False, True])
def test_tarballs_split_as_they_grow_and_go_when_empty(small_tarballs, prune, out, dest, tmp_path):
    data = fill(tmp_path / "data", {"set/3/one": b"1", "set/empty": None})
    packed(data, out, tarred=["set"])
    synced(out, dest)
    assert list(tarballs(out)) == ["set.tar"]

    packed(fill(data, members(70)), out)
    assert synced(out, dest, prune=prune).left_over == 0
    assert len(tarballs(out)) > 10
    assert whole_tree(dest) == whole_tree(data)

    before = tarballs(out)
    shutil.rmtree(data / "set/3")
    assert packed(data, out).deletions.files == 11
    assert len(tarballs(out)) < len(before)
    assert len(tarballs(out).items() - before.items()) <= 2
    assert synced(out, dest, prune=prune).left_over == (0 if prune else 11)
    synced(out, dest, prune=True, only="set")
    assert whole_tree(dest) == whole_tree(data)


def test_renamed_and_copied_files_are_not_written_again(machine, out, dest, tmp_path):
    files = {"a": noise(100), "b": noise(200), "zeros": bytes(3 * PART)}
    data = fill(tmp_path / "data", files)
    packed(data, out, part_bytes=PART)
    (data / "b").rename(data / "renamed")
    fill(data, {"copy": files["a"], "zeros": bytes(4 * PART)})
    (data / "copy").chmod(0o755)
    machine("b")
    update = packed(data, out, keep_old=0)
    assert update.written == {"zeros": PART}  # a join cannot name one object twice
    assert synced(out, dest).version == update.version
    assert tree_of(dest) == tree_of(data)
    assert [path.name for path in dest.glob("[a-z]*") if path.stat().st_mode & 0o100] == ["copy"]

    before = manifest_of(out)
    machine("c")
    assert (packed(data, out).bytes_written, manifest_of(out)) == (0, before)


def test_an_object_that_is_lost_or_damaged_is_written_again(machine, out, dest, tmp_path):
    data = fill(tmp_path / "data", {name: name.encode() * 9 for name in "abcd"})
    packed(data, out)
    (out / "a").write_bytes(b"x" * 9)
    assert packed(data, out).written == {"a": 9}
    (out / "b").unlink()
    (out / "c").write_bytes(b"cut")
    machine("b")
    assert packed(data, out).written == {"b": 9, "c": 9}
    synced(out, dest)
    assert tree_of(dest) == tree_of(data)


def test_a_file_that_differs_from_its_log_is_hashed_again(monkeypatch, out, dest, tmp_path):
    monkeypatch.setattr(tree, "_stamp", lambda status: "as with rot")
    data = fill(tmp_path / "data", {"a": b"old"})
    packed(data, out)
    (out / "a").unlink()
    with pytest.raises(SourceChanged):
        packed(fill(data, {"a": b"new"}), out)
    packed(data, out)
    synced(out, dest)
    assert tree_of(dest) == tree_of(data)


@pytest.mark.slow
def test_the_options_of_out_hold_until_others_are_given(stagein, machine, out, tmp_path):
    data = fill(tmp_path / "data", {"a/1": noise(9000), "b/1": b"b", "c/1": b"c"})
    packed(data, out, tarred=["a", "c"], part_bytes=4096)
    shutil.rmtree(data / "c")
    machine("b")
    assert "wrote 0 B. It deleted 1 file." in stagein("pack", data, out).stdout
    assert (list(tarballs(out)), manifest_of(out)["part_bytes"]) == (["a.tar"], 4096)
    packed(data, out, tarred=["b"], part_bytes=5000)
    assert (list(tarballs(out)), manifest_of(out)["part_bytes"]) == (["b.tar"], 5000)
    assert stagein("pack", data, out, "--no-tar", "--json").json["deleted"] == 0
    assert not tarballs(out)


def test_a_count_of_deletions_says_when_it_is_not_whole(monkeypatch, out, tmp_path):
    data = fill(tmp_path / "data", {"set/big": noise(90_000), "set/small": b"1"})
    packed(data, out, tarred=["set"])
    monkeypatch.setattr(deletions, "MOST_READ_BYTES", 0)
    (data / "set/big").unlink()
    result = packed(data, out)
    assert not result.deletions.is_exact
    assert not result.warnings  # of a folder with nothing in common


@pytest.mark.slow
def test_plan_gives_the_version_unless_the_manifest_was_edited(stagein, out, dest, tmp_path):
    files = {"set/a": b"a", "set/link": "a", "plain": b"p", "empty": None, "caf\udce9": b""}
    printed = stagein("pack", fill(tmp_path / "data", files), out, "--tar", "set").stdout
    version = synced(out, dest).version
    assert f"Its version is {version} " in printed
    assert stagein("plan", out, "--json").json["version"] == version

    manifest = manifest_of(out)
    del manifest["files"]["plain"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert stagein("plan", out, "--json").json["version"] is None
