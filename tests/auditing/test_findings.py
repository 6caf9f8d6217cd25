"""What an audit finds, and what it leaves behind for `check`."""

import errno
import os
import resource
import shutil
import subprocess

import pytest

from stagein.auditing import AuditJob, audit, last_audit, open_audit
from stagein.auditing.wording import outcome
from stagein.destination.layout import Destination
from stagein.destination.lock import locked
from stagein.destination.receipt import read_marks, write_marks
from stagein.errors import Cancelled, NotReady
from stagein.model import PIECE_BYTES
from stagein.runtime.cancellation import cancel_scope
from tests.auditing.helpers import flip, small_files, stage, tarball, unprivileged, write_source
from tests.support.command import STAGEIN, Stagein, require

both_methods = pytest.mark.parametrize("sha256", [False, True])


@both_methods
def test_intact_data_passes_without_its_source(staged, sha256):
    shutil.rmtree(staged.source)
    result = staged.audit(sha256=sha256)
    assert (result.ok, result.problems, result.foreign) == (True, [], [])
    assert result.method == ("sha256" if sha256 else "pieces")
    assert result.bytes_read > result.receipt.size  # the catalog is read too


@both_methods
def test_every_sort_of_damage_is_named(staged, sha256):
    dest = staged.dest
    flip(dest / "tree/a.bin")
    flip(dest / ".stagein/catalog/files.pq")
    os.truncate(dest / "plain/d.bin", 10)
    (dest / "empty").write_bytes(b"x")
    (dest / "zipped/c.bin").unlink()
    (dest / "tree/hollow").rmdir()
    (dest / "tree/latest").unlink()
    (dest / "tree/latest").symlink_to("run.sh")
    (dest / "tree/nothing").unlink()
    os.mkfifo(dest / "tree/nothing")
    os.utime(dest / "tree/run.sh")
    expected = {
        "tree/a.bin": "changed",
        "tree/twin.bin": "changed",
        ".stagein/catalog/files.pq": "changed",
        "plain/d.bin": "cut",
        "empty": "changed",
        "zipped/c.bin": "missing",
        "tree/hollow": "missing",
        "tree/latest": "link",
        "tree/nothing": "replaced",
        "tree/run.sh": "touched",
    }
    assert staged.problems(sha256=sha256) == expected
    assert staged.not_ready() == set(expected)


def test_foreign_and_mutable_files_are_listed_and_are_no_failure(staged):
    (staged.dest / "tree/deep/notes.txt").write_text("mine")
    (staged.dest / "elsewhere").symlink_to(staged.source)
    (staged.dest / "zipped/log").write_bytes(b"1")
    result = staged.audit(repair=True)
    assert result.ok
    assert result.foreign == ["elsewhere", "tree/deep/notes.txt"]
    assert [found.path for found in result.changed_mutable] == ["zipped/log"]
    assert (staged.dest / "zipped/log").read_bytes() == b"1"
    assert not read_marks(Destination.at(staged.dest))


def test_files_of_an_earlier_version_are_neither_audited_nor_foreign(staged):
    files = {name: data for name, data in small_files().items() if name != "plain/d.bin"}
    stage(write_source(staged.source, files, created="2026-02-01T00:00:00"), staged.dest)
    flip(next(staged.dest.glob(".stagein/aside/*/hidden/plain/d^bin")))
    result = staged.audit()
    assert (result.ok, result.foreign) == (True, [])


def test_a_clean_audit_clears_stale_marks_but_never_an_updates(staged):
    destination = Destination.at(staged.dest)
    write_marks(destination, {"plain/d.bin": "content changed", ".": "being replaced"})
    assert staged.problems(repair=True) == {".": "unfinished"}
    assert read_marks(destination) == {".": "being replaced"}


def test_a_stopped_audit_proves_nothing_and_clears_no_mark(staged):
    destination = Destination.at(staged.dest)
    write_marks(destination, {"plain/d.bin": "content changed"})
    with cancel_scope() as stop, open_audit(AuditJob(staged.dest)) as run:
        stop.set()
        result = run.complete()
    assert isinstance(result.error, Cancelled)
    assert outcome(result.summary) == "not finished"
    assert staged.not_ready() == {"plain/d.bin"}
    assert last_audit(destination) is None


def test_steps_that_no_task_has_run_are_still_run(staged):
    flip(staged.dest / "plain/d.bin")
    with open_audit(AuditJob(staged.dest)) as run:
        assert [found.path for found in run.complete().problems] == ["plain/d.bin"]


def test_many_files_make_few_steps_and_none_is_skipped(tmp_path):
    members = {f"many/{n}": b"%d" % n for n in range(1500)}
    source = write_source(tmp_path / "source", {"many.tar": tarball(members)})
    staged = stage(source, tmp_path / "dest")
    for name in members:
        flip(staged.dest / name)
    with open_audit(AuditJob(staged.dest)) as run:
        assert 1 < len(run.steps) < 10
        assert {found.path for found in run.complete().problems} == set(members)


@both_methods
def test_a_bad_sector_is_a_problem_by_name_and_costs_one_piece(joined, monkeypatch, sha256):
    real, inode = os.preadv, (joined.dest / "big.bin").stat().st_ino

    def preadv(descriptor, buffers, offset):
        if offset == PIECE_BYTES and os.fstat(descriptor).st_ino == inode:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    [found] = joined.audit(sha256=sha256).problems
    assert (found.path, found.problem) == ("big.bin", "unreadable: Input/output error")
    assert joined.repair(sha256=sha256) == PIECE_BYTES


@pytest.mark.parametrize("direct", [True, False])
def test_reads_come_from_the_disk_though_the_file_is_cached(joined, monkeypatch, direct):
    def blocks_read():
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    def read_through_cache():
        before = blocks_read()
        (joined.dest / "big.bin").read_bytes()
        return blocks_read() - before

    with (joined.dest / "big.bin").open() as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if not read_through_cache():
        pytest.skip("this file system has no disk under it")
    real = os.open

    def refuse_direct(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *rest, **options)

    if not direct:
        monkeypatch.setattr(os, "open", refuse_direct)
    before = blocks_read()
    assert joined.audit().ok
    assert (blocks_read() - before) * 512 >= 2 * PIECE_BYTES


def test_an_audit_waits_for_the_lock(staged):
    with locked(Destination.at(staged.dest)), cancel_scope() as stop:
        stop.set()
        with pytest.raises(Cancelled):
            audit(AuditJob(staged.dest))


def test_a_user_who_can_only_read_is_told_that_no_mark_was_saved(staged):
    flip(staged.dest / "plain/d.bin")
    subprocess.run(["chmod", "-R", "a-w", staged.dest], check=True)
    result = unprivileged("audit", staged.dest, "--no-prefect", expect=1)
    refused = unprivileged("audit", staged.dest, "--repair", "--no-prefect", expect=5)
    subprocess.run(["chmod", "-R", "u+w", staged.dest], check=True)
    assert "plain/d.bin: content changed" in result.stderr
    assert "No mark was saved" in result.stdout
    assert "Permission denied" in refused.stderr
    assert not staged.not_ready()


def test_a_read_only_mount_is_audited(staged):
    private = [require("unshare"), "--map-root-user", "--mount"]
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    mounted = [*private, "sh", "-c", script, staged.dest]
    if subprocess.run([*mounted, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not mount")
    result = Stagein(mounted[0])(*mounted[1:], STAGEIN, "audit", staged.dest, "--no-prefect")
    assert "No mark was saved" in result.stdout
    assert "Read-only file system" in result.stdout


def test_without_a_receipt_there_is_nothing_to_audit(staged, tmp_path):
    with pytest.raises(NotReady, match="Nothing is staged"):
        audit(AuditJob(tmp_path / "nowhere"))
    assert not (tmp_path / "nowhere").exists()
    os.truncate(staged.dest / ".stagein/records", 100)
    with pytest.raises(NotReady, match=r"records is damaged"):
        staged.audit()
