"""`stagein remove` and `stagein list`."""

import contextlib
import os
import shutil
import time

import pytest

import stagein as package
from stagein.destination import removal
from stagein.destination.layout import Destination
from stagein.destination.lock import locked
from tests.support.handmade import MIB, noise
from tests.support.trees import tree_of
from tests.support.users import as_nobody


@pytest.mark.slow
def test_only_what_stagein_wrote_is_removed(stagein, source, dest, stage, tmp_path):
    for name in ("plain", "edited", "touched", "linked/file", "in-the-way", "deep/er/file"):
        source.file(name, name.encode())
    source.tar("t.tar", {"t/link": "a", "t/a": b"a", "t/empty": None})
    dest.mkdir()
    (dest / "in-the-way").write_text("mine")
    stage(overwrite=True)
    (dest / "edited").write_text("EDITED")
    os.utime(dest / "touched", (1e9, 1e9))
    (dest / "deep/mine").write_text("mine")
    (dest / "linked").rename(tmp_path / "elsewhere")
    (dest / "linked").symlink_to(tmp_path / "elsewhere")
    before = tree_of(tmp_path)

    planned = stagein("remove", dest, "--dry-run", "--json").json
    assert tree_of(tmp_path) == before
    done = stagein("remove", dest, "--json").json
    left = [".stagein/displaced", "deep/mine", "edited", "linked"]
    assert [one["path"] for one in done["left"]] == left
    assert (done["files"], done["left"]) == (planned["files"], planned["left"])
    assert sorted(os.listdir(dest)) == [".stagein", "deep", "edited", "linked"]
    assert (os.listdir(dest / "deep"), done["files"]) == (["mine"], 6)
    assert list(tree_of(dest / ".stagein")) == ["displaced/in-the-way.displaced"]
    assert (tmp_path / "elsewhere/file").exists()
    assert package.remove(dest).files == 0
    assert package.datasets(tmp_path) == []


@pytest.mark.slow
def test_nothing_is_removed_under_a_job_or_another_run(stagein, source, dest, stage):
    source.file("a", b"a")
    stage()
    with package.hold(dest):
        assert f"process {os.getpid()}" in stagein("remove", dest, expect=1).stderr
        assert "Would remove 1 file" in stagein("remove", dest, "--dry-run", expect=1).stdout
    with locked(Destination(dest)), pytest.raises(package.Held, match="Another run"):
        removal.remove(Destination(dest), if_free=True)
    assert package.check(dest)


@pytest.mark.slow
def test_a_sync_that_waited_for_a_removal_stages_anew(stagein, source, dest, stage):
    source.file("a", b"a")
    stage()
    with locked(Destination(dest)):
        waiting = stagein.start("sync", source.folder, dest, "--no-prefect")
        assert any("Waiting for process" in line for line in waiting.stderr)
        shutil.rmtree(dest)
    stagein.finish(waiting)
    assert tree_of(dest) == source.expected


def test_files_are_known_after_a_purge_took_the_records(source, dest, stage):
    source.file("a", b"a").tar("t.tar", {"t/b": b"b"})
    stage()
    (dest / ".stagein/records").unlink()
    assert package.remove(dest).files == 2
    assert not dest.exists()


def test_a_sync_after_half_a_removal_brings_mutable_files_back(source, dest, stage):
    source.file("state", b"1").file("a", b"a")
    stage(mutable="state")
    for name in (".stagein/receipt", "state"):
        (dest / name).unlink()
    assert stage(mutable="state").staged == 1
    assert tree_of(dest) == source.expected


@pytest.mark.slow
def test_a_full_disk_is_no_obstacle(source, disk):
    source.file("a", noise(MIB))
    package.sync(source.folder, disk / "dest", no_prefect=True)
    for size in (MIB, 4096):
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(size)):
                os.fsync(filler.fileno())
    assert os.statvfs(disk).f_bavail <= 1  # ext4 may keep a block back for an extent
    assert package.remove(disk / "dest").bytes_freed >= MIB
    assert not (disk / "dest").exists()


@pytest.mark.slow
def test_the_list_shows_each_data_set(stagein, source, tmp_path):
    root = tmp_path / "root"

    def stage(name, **options):
        return package.sync(source.folder, root / name, no_prefect=True, **options)

    source.file("a", noise(MIB)).file("b", b"b")
    old = stage("team/kept")
    stage("part", only="b")
    stage("damaged")
    (root / "damaged/b").unlink()
    source.file("a", noise(MIB, 1))
    stage("team/kept", keep_previous=True)
    (source.folder / "b").write_bytes(b"?")
    with pytest.raises(package.ItemsFailed, match="b has sha256"):
        stage("unfinished")
    package.audit(root / "part", no_prefect=True)
    (root / "loop").symlink_to(root)

    with package.hold(root / "team/kept"):
        listed = stagein("list", root, "--json").json["datasets"]
        assert f"process {os.getpid()}" in stagein("list", root).stdout
    names = ("damaged", "part", "team/kept", "unfinished")
    assert [one["path"] for one in listed] == [str(root / name) for name in names]
    damaged, part, kept, unfinished = listed
    assert [one["ready"] for one in listed] == [False, True, True, False]
    assert (damaged["problem"], damaged["last_use"]) == ("b: missing", None)
    assert (part["last_audit"]["ok"], part["size"], kept["last_audit"]) == (True, 1, None)
    assert (kept["previous_version"], kept["holders"][0]["pid"]) == (old.version, os.getpid())
    assert min(kept["previous_bytes"], unfinished["unfinished_bytes"]) >= MIB

    assert package.remove(root / "team/kept", previous=True).bytes_freed == kept["previous_bytes"]
    [after] = package.datasets(root / "team")
    assert (after.ready, after.previous_bytes) == (True, 0)
    assert "No such file" in stagein("list", tmp_path / "typo", expect=2).stderr


@pytest.mark.slow
def test_a_job_that_cannot_write_leaves_its_last_use(sync, source, open_folder):
    source.file("a", b"a")
    dest, started = open_folder / "dest", time.time()
    sync(to=dest, umask=0o022)
    assert package.datasets(dest)[0].last_use is None
    with as_nobody("hold", dest, "--", "true") as job:
        job.wait()
    assert job.returncode == 0
    assert Destination(dest).last_use.stat().st_size
    assert package.datasets(dest)[0].last_use >= started
