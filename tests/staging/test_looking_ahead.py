"""What proving files and the look before the first byte must not get in the way of."""

import gzip

import pytest

from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def test_an_edited_member_of_a_compressed_tarball_is_repaired(stagein, sync, source, dest):
    source.tar("z.tar", {"z/a": b"right"}, compress=gzip.compress)
    sync()
    (dest / "z/a").write_bytes(b"wrong")
    stagein("audit", dest, "--repair", "--no-prefect")
    assert tree_of(dest) == source.expected


def test_a_folder_that_a_tarball_dropped_may_move_to_another_disk(sync, source, dest, tmp_path):
    source.tar("t.tar", {"t/a": b"1", "t/old/b": b"b"})
    sync()
    source.tar("t.tar", {"t/a": b"2"})
    sync()
    (tmp_path / "attic").mkdir()
    (tmp_path / "attic/b").write_bytes(b"b")
    (dest / "t/old").symlink_to(tmp_path / "attic")
    source.tar("t.tar", {"t/a": b"3"})
    sync()
    assert ((dest / "t/a").read_bytes(), (dest / "t/old/b").read_bytes()) == (b"3", b"b")


@pytest.mark.parametrize("harm", ["purged", "edited"])
def test_earlier_work_that_is_harmed_in_mid_run_is_not_published(
    stagein, sync, source, dest, server, gate, harm
):
    source.file("early", b"right").file("slow", b"slow")
    first = stagein.start("sync", server.url, dest, "--no-prefect")
    eventually(lambda: list(dest.glob(".stagein/work/done*/data/early")))
    first.kill()
    first.wait()
    [early] = dest.glob(".stagein/work/done*/data/early")
    cut_off = set(dest.glob(".stagein/work/attempt*"))

    server.script.add(faults.call(lambda: gate.wait(120)), "slow")
    second = stagein.start("sync", server.url, dest, "--no-prefect")
    eventually(lambda: set(dest.glob(".stagein/work/attempt*")) - cut_off)
    early.unlink() if harm == "purged" else early.write_bytes(b"wrong")
    gate.set()
    assert second.wait() == 5
    assert not (dest / "early").exists()
    sync()
    assert tree_of(dest) == source.expected
