"""An update on a busy cluster: who holds it up, `--wait` and `--drain`."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import stagein as package
from tests.holds.conftest import ask
from tests.support.trees import tree_of
from tests.support.users import as_nobody

pytestmark = pytest.mark.slow

# All that the first release does to hold.
OLD_HOLD = """
import fcntl, sys
fcntl.flock(hold := open(sys.argv[1]), fcntl.LOCK_SH)
print("running", flush=True)
sys.stdin.read()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
ME = pwd.getpwuid(os.getuid()).pw_name


@pytest.fixture
def outdated(source, dest):
    """The version that is staged, while the source has a newer one."""
    source.file("a", b"old")
    version = package.sync(source.folder, dest, no_prefect=True).version
    source.file("a", b"new")
    return version


def test_a_held_update_names_the_holders_and_shows_in_check_and_plan(
    stagein, sync, source, dest, outdated, start_job
):
    job, host = start_job(dest, env={"SLURM_JOB_ID": 4711}), socket.gethostname()
    assert package.check(dest).waiting is None
    command = [sys.executable, "-c", OLD_HOLD, dest / ".stagein/hold"]
    with subprocess.Popen(command, **PIPES) as old:
        old.stdout.readline()
        error = sync(expect=1)["error"]
    assert f"{ME}, process {job.pid} (sh) on {host}, Slurm job 4711" in error
    assert f"{ME}, process {old.pid} (python" in error
    assert error.count(", process ") == 2
    assert "add --wait" in error

    waiting = stagein("check", dest, "--json").json["waiting"]
    assert (waiting["pid"], waiting["drain"]) == (None, False)
    said = f"An update to version {waiting['version']} is waiting"
    assert said in stagein("check", dest).stdout
    assert said in stagein("plan", source.folder, dest).stdout
    stagein.finish(job)
    assert sync()["version"] == waiting["version"] != outdated
    assert package.check(dest).waiting is None


def test_another_user_who_can_only_read_is_named(sync, source, open_folder):
    source.file("a", b"old")
    sync(to=open_folder, umask=0o022)
    with as_nobody("hold", open_folder, "--", "/bin/sh", **PIPES) as job:
        assert ask(job, "id -u") == "65534"
        source.file("a", b"new")
        assert f"nobody, process {job.pid} (sh)" in sync(to=open_folder, expect=1)["error"]


def test_a_holder_that_this_kernel_does_not_list_is_named_by_its_note(
    source, dest, outdated, start_job, monkeypatch
):
    job = start_job(dest, env={"SLURM_JOB_ID": 7})
    monkeypatch.setattr("stagein.destination.holders._locking_pids", lambda destination: set())
    with pytest.raises(package.Held, match=f"{ME}, process {job.pid} on .*, Slurm job 7"):
        package.sync(source.folder, dest, no_prefect=True)
    [note] = dest.glob(".stagein/holder-*")
    note.write_text("[")
    with pytest.raises(package.Held, match="on another machine or in another container"):
        package.sync(source.folder, dest, no_prefect=True)


def test_the_notes_of_ended_jobs_do_not_pile_up(dest, outdated):
    for _ in range(40):
        with package.hold(dest):
            pass
    assert len(list(dest.glob(".stagein/holder-*"))) == 1


def test_wait_publishes_when_the_jobs_end_and_lets_new_ones_in_meanwhile(
    stagein, source, dest, outdated, start_job, start_sync
):
    first, update = start_job(dest), start_sync()
    assert package.check(dest).waiting.pid == update.pid
    second = start_job(dest, "--wait", 0)
    stagein.finish(first)
    # From inside the job, neither may wait for the lock of the run that waits for the job.
    inside = f"{stagein.program} sync {source.folder} {dest} --no-prefect 2>&1"
    assert "waits for this very job" in ask(second, inside)
    assert ask(second, f"{stagein.program} audit {dest} --no-prefect >&2; echo $?") == "0"
    assert ask(second, f"cat {dest}/a; echo") == "old"
    stagein.finish(second)
    assert stagein.finish(update).json["bytes_fetched"] == 3
    assert tree_of(dest) == source.expected


def test_work_that_is_purged_during_the_wait_is_not_published(
    stagein, sync, source, dest, outdated, start_job, start_sync
):
    job, update = start_job(dest), start_sync()
    next(dest.glob(".stagein/work/done*/hidden/a")).unlink()
    stagein.finish(job)
    assert "Finished work is missing" in stagein.finish(update, expect=5).json["error"]
    assert package.check(dest).version == outdated


def test_a_drain_keeps_new_jobs_waiting_but_not_those_that_it_waits_for(
    stagein, dest, outdated, start_job, start_sync
):
    job, update = start_job(dest, env={"SLURM_JOB_ID": 1}), start_sync("--drain")
    assert "New jobs wait for it" in stagein("check", dest).stdout
    late = start_job(dest, running=False)
    assert "an update goes first" in late.stderr.readline()

    nested = f"{stagein.program} hold {dest} --wait 0 -- true; echo $?"
    assert ask(job, nested) == "0"
    assert ask(job, f"env -i {nested}") == "0"
    stagein("hold", dest, "--wait", 0, "--", "true", env={"SLURM_JOB_ID": 1})  # another rank
    inherited = {
        name: ask(job, f"printenv {name}") for name in ("STAGEIN_HELD", "STAGEIN_HELD_IN_JOB")
    }
    submitted = inherited | {"SLURM_JOB_ID": 2}  # as by `sbatch` inside the job
    stagein("hold", dest, "--wait", 0, "--", "true", env=submitted, expect=1)

    stagein.finish(job)
    assert ask(late, "echo $STAGEIN_DATA_VERSION") == stagein.finish(update).json["version"]


def test_a_drain_that_is_killed_or_stands_still_blocks_nobody(
    stagein, dest, outdated, start_job, start_sync
):
    start_job(dest)
    killed = start_sync("--drain")
    with pytest.raises(package.NotReady, match="an update goes first"), package.hold(dest, wait=0):
        pass
    killed.kill()
    killed.wait()
    with package.hold(dest, wait=0) as data:
        assert data.version == outdated

    stopped = start_sync("--drain", wait=3)
    stopped.send_signal(signal.SIGSTOP)
    try:
        with package.hold(dest, wait=60) as data:
            assert data.version == outdated
    finally:
        stopped.send_signal(signal.SIGCONT)
    assert "A job holds" in stagein.finish(stopped, expect=1).json["error"]


def test_jobs_on_two_data_sets_and_two_drains_do_not_deadlock(
    stagein, source, dest, tmp_path, outdated, start_job, start_sync
):
    other = shutil.copytree(dest, tmp_path / "other")
    jobs = {dest: start_job(dest), other: start_job(other)}
    updates = {folder: start_sync("--drain", to=folder) for folder in jobs}
    both = start_job(dest, other, running=False)
    assert "an update goes first" in both.stderr.readline()
    for job, crosswise in zip(jobs.values(), (other, dest), strict=True):
        assert ask(job, f"{stagein.program} hold {crosswise} --wait 0 -- true; echo $?") == "0"

    stagein.finish(jobs[dest])
    new = stagein.finish(updates[dest]).json["version"]
    # A job that no drain waits for has no reason to pass one.
    nested = ["--", stagein.program, "hold", other, "--wait", 0, "--", "true"]
    assert "an update goes first" in stagein("hold", dest, *nested, expect=1).stderr
    source.file("a", b"newer")
    newer = package.sync(source.folder, dest, no_prefect=True).version  # `both` holds neither
    stagein.finish(jobs[other])
    assert ask(both, "echo $STAGEIN_DATA_VERSION") == f"{newer} {new}"
    assert json.loads(ask(both, "printenv STAGEIN_HELD")) == {str(dest): newer, str(other): new}


def test_with_jobs_that_overlap_without_end_a_drain_publishes(stagein, s3, source, dest, start_job):
    source.file("a", b"old")
    url = s3.upload(source.folder)
    old = package.sync(url, dest, no_prefect=True).version
    source.file("a", b"new")
    s3.upload(source.folder, url)
    running = start_job(dest)

    def overlapping(*flags):
        """Each job ends only once the next one runs, or waits for the update."""
        nonlocal running
        update = stagein.start("sync", url, dest, "--no-prefect", "--json", *flags)
        while update.poll() is None:
            following = start_job(dest, running=False, stderr=subprocess.STDOUT)
            waits = ask(following, "echo running") != "running"
            stagein.finish(running)
            running = following
            assert not waits or any(line == "running\n" for line in running.stdout)
        return stagein.finish(update, expect=None).json

    assert "add --drain" in overlapping("--wait", 3)["error"]
    assert ask(running, f"echo $STAGEIN_DATA_VERSION $(cat {dest}/a)") == f"{old} old"
    drained = overlapping("--wait", "3m", "--drain")
    assert (drained["ok"], drained["bytes_fetched"]) == (True, 0)
    assert (
        ask(running, f"echo $STAGEIN_DATA_VERSION $(cat {dest}/a)") == f"{drained['version']} new"
    )
