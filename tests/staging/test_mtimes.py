"""Sites purge scratch by age, so nothing may be old when it has just been staged."""

import os
import time

import pytest

from tests.archive.tars import folder, hard_link, link, member, tar_of
from tests.packing.folders import fill
from tests.support.handmade import MIB, noise

pytestmark = pytest.mark.slow
IN_2011 = 1_300_000_000
SPARSE = {"GNU.sparse.size": "9000", "GNU.sparse.map": "0,1"}
NAMES = ["t", "t/small", "t/large", "t/sparse", "t/link", "t/hard"]


@pytest.fixture(autouse=True)
def _old_tarball(source):
    members = [
        folder("t"),
        member("t/small", b"small"),
        member("t/large", noise(MIB + 1)),
        member("t/sparse", b"x", pax_headers=SPARSE),
        link("t/link", "small"),
        hard_link("t/hard", "t/small"),
    ]
    for info, _ in members:
        info.mtime = IN_2011
    source.tar("t.tar", {}, compress=lambda _: tar_of(*members))


def times(dest, kind="st_mtime"):
    return {getattr((dest / name).lstat(), kind) for name in NAMES}


@pytest.fixture
def start():
    return time.time() - 2  # a disk's clock is coarse


def test_members_have_the_time_of_staging(stagein, sync, dest, start):
    sync()
    assert min(times(dest) | times(dest, "st_atime")) > start
    stagein("check", dest)
    for name in ("t/large", "t/link"):
        (dest / name).unlink()
    stagein("audit", dest, "--repair", "--no-prefect")
    assert min(times(dest)) > start


def test_keep_mtimes_keeps_the_archives_and_they_have_still_just_been_read(sync, dest, start):
    sync("--keep-mtimes")
    assert times(dest) == {IN_2011}
    assert min(times(dest, "st_atime")) > start


def test_staged_files_are_left_alone_until_they_are_staged_again(sync, dest, start):
    version = sync("--keep-mtimes")["version"]
    assert (sync()["bytes_fetched"], times(dest)) == (0, {IN_2011})
    assert sync("--force")["version"] == version
    assert min(os.lstat(dest / name).st_mtime for name in NAMES[1:]) > start


def test_a_packs_fixed_time_does_not_reach_the_node(stagein, sync, tmp_path, dest, start):
    data = fill(tmp_path / "data", {"t/a": b"a", "link": "t/a", "empty": None})
    stagein("pack", data, tmp_path / "out", "--tar", "t", env={"XDG_CACHE_HOME": tmp_path})
    sync(url=tmp_path / "out")
    assert min((dest / name).lstat().st_mtime for name in ("t", "t/a", "link", "empty")) > start
