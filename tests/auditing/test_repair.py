"""A repair fetches only what is damaged, and writes only what it has verified."""

import os
import shutil
import stat
import subprocess

import pytest

from stagein.auditing import AuditJob, fixes
from stagein.destination.hold import take_hold
from stagein.destination.layout import Destination
from stagein.errors import DataError, Held, ItemsFailed
from stagein.model import PIECE_BYTES
from stagein.staging.job import SyncOptions
from tests.auditing.helpers import (
    JOINED_BYTES,
    flip,
    small_files,
    stage,
    unprivileged,
    write_source,
)
from tests.support.make_shards import make_shards
from tests.support.trees import tree_of


@pytest.mark.parametrize("sha256", [False, True])
def test_one_piece_that_spans_two_parts_is_mended_in_place(joined, sha256):
    file = joined.dest / "big.bin"
    before = file.stat()
    flip(file, PIECE_BYTES + 1)
    assert joined.repair(sha256=sha256) == PIECE_BYTES
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    ("size", "fetched"), [(2 * PIECE_BYTES + 1, 5000), (JOINED_BYTES + 9, 0), (0, JOINED_BYTES)]
)
def test_a_file_of_the_wrong_size_keeps_its_good_pieces(joined, size, fetched):
    os.truncate(joined.dest / "big.bin", size)
    assert joined.repair() == fetched


def test_a_member_of_a_split_tarball_costs_its_own_bytes_once_for_all_its_links(staged):
    flip(staged.dest / "tree/a.bin")
    assert staged.repair() == 30_000
    assert (staged.dest / "tree/a.bin").samefile(staged.dest / "tree/twin.bin")


def test_a_deleted_tree_comes_back_with_its_modes(staged):
    def modes():
        return {path: path.lstat().st_mode for path in (staged.dest / "tree").rglob("*")}

    before = modes()
    shutil.rmtree(staged.dest / "tree")
    shutil.rmtree(staged.dest / "plain")
    (staged.dest / "empty").unlink()
    staged.repair()
    assert modes() == before


def test_what_the_receipt_holds_is_mended_without_a_source(staged):
    shutil.rmtree(staged.source)
    os.utime(staged.dest / "tree/a.bin")
    (staged.dest / "tree/hollow").rmdir()
    (staged.dest / "tree/latest").unlink()
    (staged.dest / "tree/latest").symlink_to("run.sh")
    assert staged.repair() == 0


def test_a_compressed_tarball_is_staged_again_and_a_jobs_changes_stay(staged):
    flip(staged.dest / "zipped/c.bin")
    flip(staged.dest / "plain/d.bin")
    (staged.dest / "zipped/log").write_text("a job's")
    staged.whole["zipped/log"] = tree_of(staged.dest)["zipped/log"]
    assert staged.repair() == (staged.source / "zipped.tar.gz").stat().st_size + 10_000


def test_very_many_members_come_in_one_stream_as_the_report_said(staged, monkeypatch):
    monkeypatch.setattr(fixes, "_MOST_MEMBERS_BY_RANGE", 1)
    flip(staged.dest / "tree/deep/b.bin")
    flip(staged.dest / "tree/run.sh")
    assert {found.fix for found in staged.audit().problems} == {"Unpack tree.tar again."}
    assert staged.repair() == len(small_files()["tree.tar"])


def test_a_part_that_only_chose_stays_a_part(tmp_path):
    source = write_source(tmp_path / "source", small_files())
    staged = stage(source, tmp_path / "dest", only=("zipped.tar.gz",))
    flip(staged.dest / "zipped/c.bin")
    assert staged.repair() == (source / "zipped.tar.gz").stat().st_size


def test_a_sparse_member_is_audited_and_comes_back_sparse(tmp_path):
    with (tmp_path / "holes.bin").open("wb") as file:
        file.seek(PIECE_BYTES + 10)
        file.write(b"end")
    tar = subprocess.check_output(["tar", "-cS", "-C", tmp_path, "holes.bin"])
    staged = stage(write_source(tmp_path / "source", {"holes.tar": tar}), tmp_path / "dest")
    assert staged.audit().ok
    flip(staged.dest / "holes.bin", 5)
    staged.repair()
    assert (staged.dest / "holes.bin").stat().st_blocks * 512 < PIECE_BYTES


def test_a_read_only_file_is_mended_and_stays_read_only(staged):
    file = staged.dest / "tree/frozen.bin"
    flip(file)
    unprivileged("audit", staged.dest, "--repair", "--no-prefect")
    assert tree_of(staged.dest) == staged.whole
    assert stat.S_IMODE(file.stat().st_mode) == 0o444


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_someones_file_is_never_written_through_a_link(staged, tmp_path, link):
    theirs = tmp_path / "theirs"
    theirs.write_bytes(b"x" * 10_000)
    (staged.dest / "plain/d.bin").unlink()
    link(theirs, staged.dest / "plain/d.bin")
    staged.repair()
    assert theirs.read_bytes() == b"x" * 10_000


def test_a_link_in_a_folders_place_is_not_followed(staged, tmp_path):
    moved = (staged.dest / "plain").rename(tmp_path / "moved")
    (staged.dest / "plain").symlink_to(moved)
    flip(moved / "d.bin")
    before = tree_of(moved)
    assert "in the way" in str(staged.audit(repair=True).error)
    staged.repair(options=SyncOptions(overwrite=True))
    assert tree_of(moved) == before


@pytest.mark.parametrize("path", ["plain/d.bin", "zipped/c.bin"])
@pytest.mark.parametrize("created", ["2026-01-01T00:00:00", "2026-02-01T00:00:00"])
def test_another_version_at_the_source_is_refused(staged, path, created):
    flip(staged.dest / path)
    before = tree_of(staged.dest)
    write_source(staged.source, small_files() | {"empty": b"new"}, created=created)
    result = staged.audit(repair=True)
    assert isinstance(result.error, DataError)
    assert "another version" in str(result.error)
    assert (result.bytes_fetched, tree_of(staged.dest)) == (0, before)
    assert staged.not_ready() == {path}


def test_other_data_under_a_manifest_without_hashes_is_refused(tmp_path):
    source = make_shards("datacomp", tmp_path / "generated", megabytes=0.2).source
    staged = stage(source, tmp_path / "dest")
    shard = next(path for path in staged.whole if path.endswith(".parquet"))
    data = (source / shard).read_bytes()
    (source / shard).write_bytes(data.replace(b"parquet-cpp", b"parquet-CPP"))
    flip(staged.dest / ".stagein/catalog/samples.pq")
    assert "another version" in str(staged.audit(repair=True).error)
    assert tree_of(staged.dest) == staged.whole


def test_a_piece_that_is_wrong_at_the_source_is_not_written_and_stops_no_other(staged):
    flip(staged.dest / "tree/deep/b.bin")
    (staged.dest / "plain/d.bin").unlink()
    flip(staged.source / "plain/d.bin")
    result = staged.audit(repair=True)
    assert isinstance(result.error, ItemsFailed)
    assert [found.path for found in result.repaired] == ["tree/deep/b.bin"]
    assert not (staged.dest / "plain/d.bin").exists()
    assert staged.not_ready() == {"plain/d.bin"}


def test_a_source_that_has_moved_can_be_named(staged, tmp_path):
    moved = staged.source.rename(tmp_path / "moved")
    flip(staged.dest / "plain/d.bin")
    assert "--source" in str(staged.audit(repair=True).error)
    assert staged.repair(source=str(moved)) == 10_000


def test_s3_gives_a_member_by_its_range_and_a_compressed_tarball_whole(s3, tmp_path):
    source = write_source(tmp_path / "source", small_files(), split={"tree.tar": 20_000})
    staged = stage(s3.upload(source), tmp_path / "dest")
    (staged.dest / "tree/deep/b.bin").unlink()
    flip(staged.dest / "zipped/c.bin")
    header_and_member = 512 + 20_000
    assert staged.repair() == header_and_member + (source / "zipped.tar.gz").stat().st_size


def test_a_job_that_holds_the_data_defers_a_whole_item_but_not_a_piece(staged):
    flip(staged.dest / "plain/d.bin")
    flip(staged.dest / "zipped/c.bin")
    hold = take_hold(Destination.at(staged.dest))
    assert isinstance(staged.audit(repair=True).error, Held)
    assert staged.not_ready() == {"zipped/c.bin"}
    os.close(hold)
    assert staged.repair() == 0


def test_a_job_shows_no_secret():
    url = "https://me:hunter2@127.0.0.1/data?token=hunter2"
    job = AuditJob("dest", repair=True, source=url, options=SyncOptions(mirrors=(url,)))
    assert "hunter2" not in repr(job)
