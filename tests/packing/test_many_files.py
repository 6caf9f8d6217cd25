"""A pack whose lists are on disk, as those of millions of files are, does the same."""

import json
import os
import shutil
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagein import disk_dict, spool
from stagein.packing import document, spares, spooled_bytes
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.tree import walk
from tests.packing.folders import fill, manifest_of, packed, synced, whole_tree

FILES = {f"plain/{number % 3}/{number}": b"%d" % (number % 20) for number in range(40)}
FILES |= {f"tarred/{number}": b"%d" % number for number in range(40)}
FILES |= {"split": bytes(25_000), "link": "split", "empty": None, os.fsdecode(b"\xe9"): b"odd"}
NAMES = st.text('a:"], {}\\\n\udce9', max_size=6)


@pytest.fixture
def use_the_disk(monkeypatch):
    def use():
        monkeypatch.setattr(spool, "MOST_IN_MEMORY", 5)
        monkeypatch.setattr(spool, "PAGE_VALUES", 2)
        monkeypatch.setattr(disk_dict, "MOST_IN_MEMORY", 3)
        monkeypatch.setattr(spooled_bytes, "IN_MEMORY_BYTES", 300)

    return use


def pack_and_update(data, out, dest):
    """What each of four packs did. A node stages the first and the last."""
    fill(data, FILES)
    results = [packed(data, out, tarred=["tarred"], part_bytes=10_000), packed(data, out)]
    synced(out, dest)
    assert whole_tree(dest) == whole_tree(data)
    (data / "plain/0").rename(data / "plain/moved")
    shutil.rmtree(data / "plain/1")
    fill(data, {"plain/2/2": b"changed", "tarred/7": b"changed", "new": b"new"})
    results += [packed(data, out), packed(data, out, keep_old=0)]
    synced(out, dest, prune=True)
    assert whole_tree(dest) == whole_tree(data)
    return [
        (r.version, r.objects, r.bytes, dict(r.written), list(r.deletions.paths), r.old_bytes)
        for r in results
    ]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_the_results_are_the_same(request, store, use_the_disk, tmp_path):
    expected = pack_and_update(*(tmp_path / "in memory" / name for name in ("data", "out", "dest")))
    use_the_disk()
    out = request.getfixturevalue("s3").new_url() if store == "s3" else tmp_path / "out"
    first, idle, update, tidied = pack_and_update(tmp_path / "data", out, tmp_path / "dest")
    assert [first, idle, update, tidied] == expected
    assert (idle[3], len(update[4]), tidied[5]) == ({}, 27, 0)


def test_the_manifest_is_spelled_as_every_release_spelled_it(monkeypatch, out, tmp_path):
    monkeypatch.setattr(document, "_ENTRIES_AT_ONCE", 7)
    packed(fill(tmp_path / "data", FILES), out, tarred=["tarred"], part_bytes=10_000)
    spelled = json.dumps(manifest_of(out), indent=1, sort_keys=True) + "\n"
    assert (out / "manifest.json").read_text() == spelled


@given(st.dictionaries(NAMES, st.just([1, "", 0])), st.integers(1, 40))
def test_the_list_of_spares_is_read_wherever_it_is_cut(objects, chunk_bytes):
    content = json.dumps({"format": 1, "objects": objects})
    assert "".join(spares._encoded(objects)) == content
    with mock.patch.object(spooled_bytes, "_CHUNK_BYTES", chunk_bytes):
        runs = list(spares._decoded(SpooledBytes([content.encode()])))
    assert [each for run in runs for each in run["objects"].items()] == list(objects.items())


def test_a_large_folder_is_walked_in_byte_order(use_the_disk, tmp_path):
    use_the_disk()
    names = [*map(str, range(30)), "é", os.fsdecode(b"\xe9"), "\uffff"]
    fill(tmp_path, dict.fromkeys(names, b"") | {"1a/file": b"", "1b": "1a"})
    found = dict(walk(tmp_path, ordered=True))
    assert list(found) == sorted([*names, "1a", "1a/file", "1b"], key=os.fsencode)
    link = found["1b"]
    assert link.inode() == (tmp_path / "1b").lstat().st_ino
    assert (link.is_symlink(), link.is_dir(), link.is_dir(follow_symlinks=False)) == (1, 1, 0)
