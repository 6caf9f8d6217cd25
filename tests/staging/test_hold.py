"""`hold`: a job's files do not change under it."""

import os
import signal
import subprocess
import sys

import pytest

from stagein.destination.hold import is_held
from stagein.destination.layout import Destination
from tests.staging.conftest import eventually
from tests.support.trees import tree_of
from tests.support.users import as_nobody

pytestmark = pytest.mark.slow

# It closes every descriptor that it was given, as ssh and sudo do.
JOB = "import os, sys; os.closerange(3, 1024); print('running', flush=True); sys.stdin.read()"


def start_job(stagein, dest):
    return stagein.start("hold", dest, "--", sys.executable, "-c", JOB, stdin=subprocess.PIPE)


def test_an_update_is_fetched_but_not_published_until_the_last_job_ends(
    stagein, sync, source, dest
):
    source.file("a.bin", b"old").file("dropped", b"d")
    sync()
    old, jobs = source.expected, [start_job(stagein, dest) for _ in range(2)]
    assert [job.stdout.readline() for job in jobs] == ["running\n"] * 2
    assert sync("--node", "another")["cached"] == 2

    source.file("a.bin", b"new").drop("dropped")
    held = sync("--prune", expect=1)
    assert "A job holds" in held["error"]
    assert held["bytes_fetched"] == 3
    stagein.finish(jobs[0])
    sync("--prune", expect=1)
    assert tree_of(dest) == old
    stagein("check", dest)

    jobs[1].kill()
    eventually(lambda: not is_held(Destination(dest)))
    assert sync("--prune")["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected


def test_it_waits_for_readiness_and_passes_signals_and_the_exit_code(stagein, sync, source, dest):
    source.file("a", b"a")
    stagein("hold", dest, "--wait", 0, "--", "true", expect=1)
    script = "trap 'exit 42' USR1; echo \"$0\"; while :; do sleep 0.05; done"
    job = stagein.start("hold", dest, "--", "sh", "-c", script, "--json $HOME")
    assert "Waiting" in job.stderr.readline()
    sync()
    assert job.stdout.readline() == "--json $HOME\n"
    job.send_signal(signal.SIGUSR1)
    stagein.finish(job, expect=42)


def test_a_job_that_is_missing_or_cannot_start(stagein, sync, source, dest):
    source.file("a", b"a")
    sync()
    (dest / ".stagein/hold").unlink()  # as a scratch purge would
    assert "after `--`" in stagein("hold", dest, expect=2).stderr
    assert "no-such-job" in stagein("hold", dest, "--", "no-such-job", expect=2).stderr


def test_a_user_who_can_only_read_can_hold(sync, source, open_folder):
    source.file("a", b"old")
    sync(to=open_folder, umask=0o022)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with as_nobody("hold", open_folder, "--", "/bin/sh", "-c", "id -u; cat", **pipes) as job:
        assert job.stdout.readline() == "65534\n"
        source.file("a", b"new")
        sync(to=open_folder, expect=1)
    assert job.returncode == 0


def test_read_only_folders_are_staged_twice_by_a_plain_user(source, open_folder):
    source.folder = open_folder
    dest = open_folder / "dest"
    dest.mkdir()
    os.chown(dest, 65534, 65534)
    for content in (b"first", b"second"):
        source.tar("t.tar", {"t": None, "t/sub": None, "t/sub/file": content})
        assert as_nobody("sync", open_folder, dest, "--no-prefect").wait() == 0
        assert tree_of(dest) == source.expected
