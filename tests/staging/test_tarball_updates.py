"""An update of a tarball keeps the small files that have not changed."""

import os

import pytest

from tests.archive.tars import hard_link, member, tar_of
from tests.support.handmade import sha256
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def offer(source, *members):
    source.archive("t.tar", tar_of(*members))


def kept_by(update, dest):
    """The paths that have the same file afterwards. The old ones are held, so none is reused."""
    before = {path: os.open(dest / path, os.O_PATH) for path in tree_of(dest)}
    try:
        update()
        return {p for p, old in before.items() if os.fstat(old).st_ino == (dest / p).stat().st_ino}
    finally:
        for old in before.values():
            os.close(old)


def test_only_a_file_that_writing_would_give_again_is_kept(stagein, sync, source, dest):
    alike = [member(name, b"same") for name in ("same", "rotted", "mutable", "a")]
    offer(source, *alike, member("bytes", b"old"), member("mode", b"x"), hard_link("b", "a"))
    sync("--mutable", "mutable")
    before = (dest / "rotted").stat()
    (dest / "rotted").write_bytes(b"sane")
    os.utime(dest / "rotted", ns=(before.st_atime_ns, before.st_mtime_ns))

    changed = member("bytes", b"new"), member("mode", b"x", mode=0o755), member("b", b"same")
    offer(source, *alike, *changed)
    assert kept_by(lambda: sync("--mutable", "mutable"), dest) == {"same"}
    assert tree_of(dest) == {info.name: sha256(data) for info, data in (*alike, *changed)}
    assert {(dest / path).stat().st_nlink for path in tree_of(dest)} == {1}
    assert os.access(dest / "mode", os.X_OK)
    stagein("audit", dest, "--sha256", "--no-prefect")
    assert not kept_by(lambda: sync("--force"), dest)


def test_with_keep_mtimes_the_time_must_be_the_same_too(sync, source, dest):
    offer(source, member("same", b"x"), member("newer", b"x"))
    sync("--keep-mtimes")
    offer(source, member("same", b"x"), member("newer", b"x", mtime=1_700_000_000))
    assert kept_by(lambda: sync("--keep-mtimes"), dest) == {"same"}
    assert (dest / "newer").stat().st_mtime == 1_700_000_000


def test_a_copy_behind_a_link_is_left_alone(sync, source, dest, tmp_path):
    source.tar("t.tar", {"t/u/same": b"x", "other": b"1"})
    sync()
    (dest / "t/u").rename(tmp_path / "theirs")
    (dest / "t/u").symlink_to(tmp_path / "theirs")
    source.tar("t.tar", {"t/u/same": b"x", "other": b"2"})
    sync("--overwrite")
    assert tree_of(dest) == source.expected
    assert (tmp_path / "theirs/same").stat().st_nlink == 1


def test_a_rollback_finds_the_shared_files_in_their_place(stagein, sync, source, dest):
    source.tar("t.tar", {"same": b"x", "changed": b"old"})
    version, old = sync()["version"], source.expected
    source.tar("t.tar", {"same": b"x", "changed": b"new"})
    assert kept_by(lambda: sync("--keep-previous"), dest) == {"same"}
    assert not (dest / ".stagein/previous/same").exists()
    stagein("rollback", dest)
    assert tree_of(dest) == old
    stagein("check", dest, "--expect", version)
