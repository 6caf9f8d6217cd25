"""An update takes what it can from the staged version, and proves it as it would a download."""

import os
import subprocess

import pytest

from tests.support.command import find
from tests.support.disks import mounted
from tests.support.handmade import MIB, noise
from tests.support.trees import tree_of

PART = 3 * MIB


def rot(file, offset):
    before = file.stat()
    with file.open("r+b") as rotting:
        rotting.seek(offset)
        rotting.write(b"rot")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def plan(stagein, source, dest):
    return lambda *flags: stagein("plan", source.folder, dest, "--json", *flags).json


def test_a_join_keeps_its_unchanged_parts(source, sync, dest, plan, stagein):
    source.file("train.bin", noise(4 * PART), parts=4)
    sync()
    source.file("train.bin", noise(4 * PART)[: 3 * PART] + noise(2 * PART, 1), parts=5)
    planned = plan()
    done = sync()
    assert planned["bytes_to_fetch"] == done["bytes_fetched"] == 2 * PART
    assert planned["version"] == done["version"]
    assert tree_of(dest) == source.expected
    stagein("audit", dest, "--no-prefect", "--sha256")


@pytest.mark.parametrize("size", [100, PART])
def test_a_renamed_file_is_not_fetched(source, sync, dest, plan, size):
    source.file("old", noise(size)).file("stays", b"stays")
    sync()
    source.drop("old").file("in/new", noise(size), parts=2)
    assert plan()["bytes_to_fetch"] == 0
    assert sync("--prune")["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected


def test_two_files_can_swap_their_names(source, sync, dest):
    source.file("a", noise(PART)).file("b", noise(PART, 1))
    sync()
    source.file("b", noise(PART)).file("a", noise(PART, 1))
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize(("size", "others"), [(PART, 0), (100, 0), (100, 300)])
def test_the_same_bytes_under_several_names_are_fetched_once(
    source, sync, dest, plan, size, others
):
    for number in range(others):
        source.file(f"other/{number}", b"%03d" % number)
    source.file("a", noise(size)).file("b", noise(size)).file("z/c", noise(size), parts=2)
    assert plan()["bytes_to_fetch"] == sync()["bytes_fetched"] == size + 3 * others
    assert tree_of(dest) == source.expected
    assert len({(dest / name).stat().st_ino for name in ("a", "b", "z/c")}) == 3


def test_a_repeat_comes_from_its_own_object_if_the_first_is_damaged(source, sync, dest):
    source.file("a", noise(PART)).file("b", noise(PART))
    (source.folder / "a").write_bytes(noise(PART, 1))
    assert sync(expect=4)["failed"] == 1
    (source.folder / "a").write_bytes(noise(PART))
    assert sync()["bytes_fetched"] == PART
    assert tree_of(dest) == source.expected


def test_rot_in_the_staged_version_costs_only_its_part(source, sync, dest):
    source.file("old", noise(4 * PART), parts=4).file("stays", b"stays")
    sync()
    rot(dest / "old", PART + 5)
    source.drop("old").file("new", noise(4 * PART), parts=4)
    assert sync("--prune")["bytes_fetched"] == PART
    assert tree_of(dest) == source.expected


def test_force_reuses_nothing_that_is_staged(source, sync):
    source.file("a", noise(PART), parts=2)
    sync()
    assert sync("--force")["bytes_fetched"] == PART


@pytest.mark.slow
def test_unchanged_parts_share_their_blocks_where_there_are_reflinks(source, sync, tmp_path):
    if os.geteuid() or not find("mkfs.xfs"):
        pytest.skip("a file system with reflinks needs root and mkfs.xfs")
    with (image := tmp_path / "xfs").open("wb") as file:
        file.truncate(320 * MIB)
    subprocess.run([find("mkfs.xfs"), "-q", image], check=True)
    with mounted(image, options="loop") as disk:
        source.file("old", noise(16 * PART), parts=16)
        sync(to=disk / "d")
        rot(disk / "d/old", 5 * PART)
        free = os.statvfs(disk).f_bavail
        source.drop("old").file("new", noise(16 * PART), parts=16)
        assert sync(to=disk / "d")["bytes_fetched"] == PART
        assert tree_of(disk / "d")["new"] == source.expected["new"]
        assert (free - os.statvfs(disk).f_bavail) * 4096 < 6 * PART
