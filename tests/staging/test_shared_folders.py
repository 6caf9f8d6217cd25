"""Other users, links and mounts in a destination: what stops a publish is found before a fetch."""

import fcntl
import json
import shutil
import subprocess

import pytest

from stagein.destination.durable import opened
from tests.support.disks import make_image, mounted
from tests.support.handmade import MIB, noise
from tests.support.trees import MANIFESTS, tree_of
from tests.support.users import as_nobody

pytestmark = pytest.mark.slow


@pytest.fixture
def dest(open_folder):
    return open_folder / "dest"


@pytest.fixture
def colleague(server, dest):
    """Runs the same sync as the user nobody."""

    def run(*flags, expect=0):
        command = ("sync", server.url, dest, "--no-prefect", "--json", *flags)
        with as_nobody(*command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
        assert process.returncode == expect, output
        return json.loads(output)

    return run


def test_a_colleague_needs_the_right_to_write_only_for_a_change(sync, source, server, colleague):
    source.file("a", b"a").tar("t.tar", {"t/b": b"b"})
    version = sync(url=server.url, umask=0o022)["version"]
    assert (colleague()["version"], colleague("--node", "other")["cached"]) == (version, 2)

    source.file("new", b"new")
    error = colleague(expect=5)["error"]
    assert "belongs to root" in error
    assert "chmod -R g+rwX" in error
    assert server.script.bytes_served("new") == 0


def test_the_remedy_lets_a_colleague_update(sync, source, server, dest, colleague):
    source.file("d/a", b"old").tar("t.tar", {"t/b": b"old"})
    sync(url=server.url, umask=0o022)
    subprocess.run(["chgrp", "-R", "65534", dest], check=True)
    subprocess.run(["chmod", "-R", "g+rwX", dest], check=True)
    source.file("d/a", b"new").tar("t.tar", {"t/b": b"new"})
    colleague()
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        ("d", 0o755),
        ("d", 0o1777),
        ("t/sub", 0o755),
        ("dropped", 0o755),
        (".stagein/catalog", 0o755),
        (".stagein/hold", 0o644),
    ],
)
def test_one_closed_place_is_found_first(
    stagein, sync, source, server, dest, colleague, path, mode
):
    source.file("d/a", b"old").file("dropped/b", b"b").tar("t.tar", {"t/sub/c": b"old"})
    sync()
    subprocess.run(["chmod", "-R", "a+rwX", dest], check=True)
    (dest / path).chmod(mode)
    source.file("d/a", b"new").drop("dropped/b").tar("t.tar", {"t/sub/c": b"new"})
    error = colleague("--prune", expect=5)["error"]
    assert f"{dest / path}" in error
    assert "belongs to root" in error
    assert server.script.bytes_served("d/a") == 0
    stagein("check", dest)


@pytest.mark.parametrize("item", ["file", "extract_to", "top", "moved"])
def test_a_link_to_another_disk_is_found_first(sync, source, server, dest, tmp_path, item):
    elsewhere = tmp_path / "elsewhere"
    if item == "file":
        source.file("train/a", b"a")
    elif item == "extract_to":
        source.tar("t.tar", {"a": b"a"}, extract_to="train")
    else:
        source.tar("t.tar", {"train/a": b"a"})
    if item == "top":
        source.manifest["files"]["t.tar"]["top"] = "train"
    if item == "moved":
        sync()
        shutil.move(dest / "train", elsewhere)
        source.tar("t.tar", {"train/a": b"new"})
    for folder in (elsewhere, dest):
        folder.mkdir(exist_ok=True)
    (dest / "train").symlink_to(elsewhere)
    source.file("other", b"other")
    assert f"train (a link to {elsewhere})" in sync(url=server.url, expect=5)["error"]
    assert server.script.bytes_served("other") == 0


def test_a_tarball_without_a_top_stops_once_it_meets_the_link(sync, source, dest, tmp_path):
    dest.mkdir()
    (dest / "train").symlink_to(tmp_path)
    source.tar("t.tar", {"train/a": noise(9 * MIB)})
    failed = sync(expect=5)
    assert "a link to" in failed["error"]
    assert (failed["staged"], failed["failed"]) == (0, 1)
    source.tar("t.tar", {"test/a": b"a"})
    sync()


@pytest.mark.parametrize("obstacle", ["folder", "link", "other content"])
def test_anything_in_a_files_place_is_found_first(sync, source, server, dest, obstacle):
    source.file("a", b"a").file("other", b"other")
    dest.mkdir()
    if obstacle == "folder":
        (dest / "a").mkdir()
        (dest / "a/mine").touch()
    elif obstacle == "link":
        (dest / "a").symlink_to("nowhere")
    else:
        (dest / "a").write_bytes(b"A")
    assert "in the way" in sync(url=server.url, expect=5)["error"]
    assert server.script.bytes_served("other") == 0


def test_someones_index_is_found_first(sync, source, dest):
    shard = {"basename": "shard.00000.mds", "bytes": 8, "hashes": {}}
    index = json.loads((MANIFESTS / "mds-index.json").read_text())
    entry = index["shards"][0] | {"raw_data": shard, "zip_data": None, "compression": None}
    (source.folder / "index.json").write_text(json.dumps(index | {"shards": [entry]}))
    (source.folder / shard["basename"]).write_bytes(bytes(8))
    dest.mkdir()
    (dest / "index.json").write_text("{}")
    failed = sync(expect=5)
    assert ("index.json" in failed["error"], failed["bytes_fetched"]) == (True, 0)


@pytest.mark.parametrize("bind", [False, True])
def test_a_mount_inside_is_found_first(sync, source, tmp_path, stack, bind):
    disk = stack.enter_context(mounted(make_image(tmp_path / "dest.img", 16)))
    (disk / "train").mkdir()
    what = ["--bind", disk / "lost+found"] if bind else ["-t", "tmpfs", "tmpfs"]
    subprocess.run(["mount", *what, disk / "train"], check=True)  # it goes with the disk's
    source.file("train/a", b"a")
    failed = sync(to=disk, expect=5)
    assert ("another file system" in failed["error"], failed["bytes_fetched"]) == (True, 0)


def test_a_held_mount_point_can_be_updated(stagein, sync, source, tmp_path, stack):
    disk = stack.enter_context(mounted(make_image(tmp_path / "dest.img", 16)))
    source.file("a", b"old")
    sync(to=disk)
    source.file("a", b"new")
    held = ("hold", disk, "--", stagein.program, "sync", source.folder, disk, "--no-prefect")
    assert "A job holds" in stagein(*held, expect=1).stderr


def test_someones_own_flock_on_a_mount_point_is_not_waited_for(stagein, source, tmp_path, stack):
    disk = stack.enter_context(mounted(make_image(tmp_path / "dest.img", 16)))
    source.file("a", b"a")
    with opened(disk) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        stagein.finish(stagein.start("sync", source.folder, disk, "--no-prefect"), timeout=60)
    assert (disk / "a").read_bytes() == b"a"
