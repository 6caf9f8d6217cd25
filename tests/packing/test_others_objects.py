"""`pack` replaces or removes an object only if it is still the one that it wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stagein.errors import DestinationError
from stagein.packing import lease
from stagein.packing.store import Store
from tests.packing.folders import Meddler, fill, manifest_of, packed, synced
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import CHECKOUT, tree_of

MINE, THEIRS = b"pack's bytes", b"theirs, too!"  # of one size


class Folder:
    def __init__(self, path):
        self.url = path

    def put(self, name, content):
        """In place, and with the old mtime, which is the hardest to notice."""
        file = self.url / name
        old = file.stat() if file.exists() else None
        file.write_bytes(content)
        if old:
            os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))

    def get(self, name):
        return (self.url / name).read_bytes()

    def names(self):
        return set(tree_of(self.url))


class Bucket:
    def __init__(self, s3):
        self.url, self._s3 = s3.new_url(), s3

    def put(self, name, content):
        self._s3.put(f"{self.url}/{name}", content)

    def get(self, name):
        return self._s3.get(f"{self.url}/{name}")

    def names(self):
        prefix = f"{self.url.rpartition('/')[2]}/"
        found = self._s3.client.list_objects_v2(Bucket=self._s3.bucket, Prefix=prefix)["Contents"]
        return {each["Key"].removeprefix(prefix) for each in found}


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.server)])
def place(request, out):
    return Folder(out) if request.param == "folder" else Bucket(request.getfixturevalue("s3"))


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", {"same": b"same", "notes": MINE, "gone": b"gone"})


def drop(data, *names):
    for name in names:
        (data / name).unlink()
    return data


@pytest.mark.slow
def test_old_objects_are_counted_and_a_colleagues_stays(stagein, place, data):
    packed(data, place.url)
    packed(drop(data, "notes", "gone"), place.url)
    place.put("notes", THEIRS)
    command = "pack", data, place.url, "--keep-old", 0
    told, done = stagein(*command, "--dry-run").stdout, stagein(*command)
    assert "notes" in place.names()
    assert place.get("notes") == THEIRS
    assert "gone" not in place.names()
    assert "remove  gone (an old object, 4 B)" in told
    assert "It would remove 1 old object, 4 B." in told
    assert "It removed 1 old object, 4 B." in done.stdout
    assert "leaves them alone" in done.stderr
    assert not packed(data, place.url).warnings


@pytest.mark.parametrize("returns", ["never", "at once", "later"])
def test_an_object_that_was_written_over_is_neither_used_nor_touched(
    place, machine, returns, data, dest
):
    packed(data, place.url)
    if returns == "later":
        packed(drop(data, "notes"), place.url)
    place.put("notes", THEIRS)
    machine("b")
    packed(drop(data, "notes") if returns == "never" else fill(data, {"notes": MINE}), place.url)
    packed(data, place.url, keep_old=0)
    assert place.get("notes") == THEIRS
    synced(place.url, dest)
    assert tree_of(dest) == tree_of(data)


def test_an_object_that_is_written_over_during_the_run_stays(place, data):
    packed(data, place.url)
    meddler = Meddler(1, lambda: place.put("notes", THEIRS))
    result = packed(fill(drop(data, "notes"), {"new": b"new"}), place.url, meddler, keep_old=0)
    assert (place.get("notes"), dict(result.removed)) == (THEIRS, {})


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_an_object_that_appears_under_a_new_name_during_the_run_stays(place, size, data, dest):
    packed(data, place.url)
    fill(data, {"new": noise(size)})
    with pytest.raises(DestinationError, match="Something else wrote new"):
        packed(data, place.url, Meddler(1, lambda: place.put("new", THEIRS)))
    packed(data, place.url, keep_old=0)
    assert place.get("new") == THEIRS
    synced(place.url, dest)
    assert tree_of(dest) == tree_of(data)


def test_its_own_objects_go_unread_from_any_machine(monkeypatch, place, machine, data):
    packed(data, place.url)
    machine("b")
    monkeypatch.delattr(Store, "chunks")
    drop(data, "notes", "gone")
    foreseen = packed(data, place.url, keep_old=0, dry_run=True).removed
    assert packed(data, place.url, keep_old=0).removed == foreseen == {"notes": 12, "gone": 4}


@pytest.mark.parametrize("resumed_on", ["a", "b"])
@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_name_that_a_stopped_pack_meant_to_use_is_not_its_own(
    monkeypatch, place, machine, resumed_on, is_wanted, data, dest
):
    def write(store, name, *args, real=Store.write):
        if name == "notes":
            raise DestinationError("stopped")
        return real(store, name, *args)

    with monkeypatch.context() as patch, pytest.raises(DestinationError, match="stopped"):  # noqa: PT012
        patch.setattr(Store, "write", write)
        packed(data, place.url)
    place.put("notes", THEIRS)
    machine(resumed_on)
    packed(data if is_wanted else drop(data, "notes"), place.url, keep_old=0)
    assert place.get("notes") == THEIRS
    synced(place.url, dest)
    assert tree_of(dest) == tree_of(data)


@pytest.mark.slow
def test_a_killed_pack_leaves_nothing_in_a_folder(monkeypatch, machine, out, tmp_path):
    data = fill(tmp_path / "data", {"big": noise(3000)})
    script = (
        "import os, sys; from tests.packing.folders import Meddler, packed; "
        "packed(*sys.argv[1:], Meddler(2500, lambda: os.kill(os.getpid(), 9)), part_bytes=1000)"
    )
    killed = subprocess.run([sys.executable, "-c", script, data, out], cwd=CHECKOUT, check=False)
    assert killed.returncode == -signal.SIGKILL
    machine("b")
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.05)
    result = packed(data, out, part_bytes=1000)
    assert (result.bytes_written, result.warnings) == (1000, [])
    assert set(tree_of(out)) == {"manifest.json", *manifest_of(out)["files"]}
    assert len(packed(fill(data, {"big": b"small"}), out, keep_old=0).removed) == 3


@pytest.mark.parametrize("is_edited", [True, False])
def test_an_object_that_someone_else_listed_is_used_but_never_removed(is_edited, data, out):
    manifest = {"files": {}}
    if is_edited:
        packed(data, out)
        manifest = manifest_of(out)
    manifest["files"]["theirs"] = {"bytes": len(THEIRS), "sha256": sha256(THEIRS)}
    fill(out, {"theirs": THEIRS, "manifest.json": json.dumps(manifest).encode()})
    assert "theirs" not in packed(fill(data, {"theirs": THEIRS}), out, overwrite=True).written
    assert list(packed(drop(data, "theirs", "gone"), out, keep_old=0).removed) == ["gone"]
    assert (out / "theirs").exists()


def test_a_piece_list_that_was_written_over_needs_overwrite(out, tmp_path):
    data = fill(tmp_path / "data", {"big": bytes(9 * MIB)})
    packed(data, out)
    [listed] = out.glob("*.pieces")
    content = listed.read_bytes()
    listed.write_bytes(THEIRS)
    with pytest.raises(DestinationError, match="did not write"):
        packed(data, out)
    assert listed.read_bytes() == THEIRS
    packed(data, out, overwrite=True)
    assert listed.read_bytes() == content


def test_a_copy_of_out_is_updated_and_cleared_up(data, out, tmp_path):
    packed(data, out)
    copy = shutil.copytree(out, tmp_path / "copy")
    result = packed(drop(data, "gone"), copy, keep_old=0)
    assert (result.bytes_written, list(result.removed), result.warnings) == (0, ["gone"], [])


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["ca5ae7c", "afd3b78"])
def test_the_objects_of_earlier_releases_are_told_from_others(release, commit, place, data, dest):
    release(commit)("pack", data, place.url)
    place.put("notes", THEIRS)
    result = packed(fill(drop(data, "notes", "gone"), {"new": b"new"}), place.url, keep_old=0)
    assert (dict(result.written), list(result.removed)) == ({"new": 3}, ["gone"])
    assert place.get("notes") == THEIRS
    synced(place.url, dest)
    assert tree_of(dest) == tree_of(data)


def test_a_stored_pack_of_format_1_opens_whole_and_is_updated(monkeypatch, out, dest, tmp_path):
    """afd3b78 wrote it by two packs, of which the second dropped `gone` and `notes`."""
    shutil.copytree(Path(__file__).with_name("format_1"), out)
    files = {"big": b"0123456789" * 300, "changed": b"second", "same": b"same", "set/a": b"a"}
    data, before = fill(tmp_path / "data", files | {"set/link": "a"}), manifest_of(out)
    assert synced(out, dest).version == before["version"]
    assert tree_of(dest) == tree_of(data)

    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.05)
    fill(out, {"notes": THEIRS, ".stagein/pack-lease.json": b'{"host": "dead"}'})
    same = packed(data, out, keep_old=0)
    assert (same.bytes_written, same.version) == (0, before["version"])
    assert (same.created, sorted(same.removed)) == (before["created"], ["changed", "gone"])
    assert (out / "notes").read_bytes() == THEIRS
    assert synced(out, dest).bytes_fetched == 0

    update = packed(fill(data, {"big": files["big"] + b"more"}), out, exclude=["same"])
    assert update.written == {"big": 956}
    state = {path.name for path in (out / ".stagein").iterdir()}
    assert state == {"pack-options", "pack-spares", "pack-tags"}
    assert synced(out, dest).version == update.version
