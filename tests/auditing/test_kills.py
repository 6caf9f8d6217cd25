"""A repair of links is killed before each of its changes to the disk, and `check` must name what
is still wrong. tests/crash has the repair of plain files and of whole items."""

import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess

from stagein.auditing import AuditJob, audit
from tests.auditing.helpers import Staged, flip
from tests.support.trees import tree_of

CHANGES = ("pwrite", "ftruncate", "utime", "rename", "symlink", "link")


def repair_until(dest, last):
    calls = itertools.count(1)

    def counted(real):
        def call(*args, **options):
            if next(calls) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **options)

        return call

    for name in CHANGES:
        setattr(os, name, counted(getattr(os, name)))
    assert audit(AuditJob(dest, repair=True)).ok


def test_no_kill_leaves_a_wrong_byte_or_a_false_ready_and_the_next_repair_finishes(staged):
    flip(staged.dest / "tree/a.bin")
    (staged.dest / "tree/latest").unlink()
    damaged = tree_of(staged.dest)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["stagein.auditing.repair", "stagein.parquet", __name__])
    copy = Staged(staged.source, staged.dest.with_name("copy"), staged.whole)
    for last in itertools.count(1):
        subprocess.run(["cp", "-a", staged.dest, copy.dest], check=True)
        process = processes.Process(target=repair_until, args=(copy.dest, last))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        left = tree_of(copy.dest)
        assert all(left[path] in (damaged.get(path), staged.whole[path]) for path in left)
        assert copy.not_ready() or left == staged.whole
        if last > 1:  # the marks are the first change
            wrong = {path for path in staged.whole if left.get(path) != staged.whole[path]}
            assert "." in copy.not_ready() or wrong <= copy.not_ready()
        assert copy.audit(repair=True).ok
        assert tree_of(copy.dest) == staged.whole
        assert not copy.not_ready()
        assert not list(copy.dest.rglob("*.stagein-tmp"))
        shutil.rmtree(copy.dest)
    assert last > 5
