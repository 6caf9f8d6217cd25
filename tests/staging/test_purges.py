"""Scratch disks that are purged by age, and the `touch` that people run against that."""

import gzip
import os
import shutil
import subprocess
import sys

import pytest

from tests.staging.conftest import eventually
from tests.staging.test_hold import start_job
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import entries_of, tree_of
from tests.support.users import as_nobody

pytestmark = pytest.mark.slow
LATER = "2026-02-01 00:00:00"
# What `hold` of the first release does.
RELEASED_HOLD = """
import fcntl, sys
fcntl.flock(hold := open(sys.argv[1]), fcntl.LOCK_SH)
print("running", flush=True)
sys.stdin.read()
"""


def touch_all(dest):
    subprocess.run(["find", dest, "-exec", "touch", "{}", "+"], check=True)


def mtimes(dest):
    return {path: entry.stat().st_mtime_ns for path, entry in entries_of(dest)}


def purge(dest, *names):
    for name in names:
        (dest / ".stagein" / name).unlink()


def fill(source):
    source.file("d/plain", b"plain").file("joined", noise(9 * MIB), parts=2).file("empty", b"")
    source.tar("t.tar", {"t/a": b"a", "t/link": "a", "t/hollow": None})
    return source.tar("z.tar", {"z/b": noise(3000)}, compress=gzip.compress)


@pytest.mark.parametrize("whole_state", [False, True])
def test_a_hold_outlives_its_file(stagein, sync, source, dest, whole_state):
    source.file("a", b"old")
    sync()
    job = start_job(stagein, dest)
    assert job.stdout.readline() == "running\n"
    shutil.rmtree(dest / ".stagein") if whole_state else purge(dest, "hold")
    source.file("a", b"new")
    assert "A job holds" in sync("--overwrite", expect=1)["error"]
    assert (dest / "a").read_bytes() == b"old"
    stagein.finish(job)
    assert sync("--overwrite")["bytes_fetched"] == 0


def test_a_job_of_the_first_release_still_holds(sync, source, dest):
    source.file("a", b"old")
    sync()
    command = [sys.executable, "-c", RELEASED_HOLD, dest / ".stagein/hold"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        source.file("a", b"new")
        assert "A job holds" in sync(expect=1)["error"]


def test_someones_own_flock_on_the_folder_is_no_hold(stagein, source, dest):
    source.file("a", b"a")
    dest.mkdir()
    command = ["flock", dest, stagein.program, "sync", source.folder, dest, "--no-prefect"]
    subprocess.run(command, check=True, capture_output=True)


def test_a_reader_holds_though_the_file_is_gone(sync, source, open_folder):
    source.file("a", b"old")
    sync(to=open_folder, umask=0o022)
    purge(open_folder, "hold")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with as_nobody("hold", open_folder, "--", "/bin/sh", "-c", "echo on; cat", **pipes) as job:
        assert job.stdout.readline() == "on\n"
        source.file("a", b"new")
        sync(to=open_folder, expect=1)


@pytest.mark.parametrize("lost", [["receipt"], ["records"], ["receipt", "records"]], ids="+".join)
def test_what_survives_says_which_files_are_ours(stagein, sync, source, dest, lost):
    source.file("changed", b"old").file("same", b"same").file("dropped", b"d")
    source.tar("t.tar", {"t/a": b"old", "t/link": "a", "t/gone": b"g"})
    sync()
    (dest / "t/mine").write_bytes(b"mine")
    purge(dest, *lost)
    assert "Remove the" not in stagein("check", dest, expect=1).stderr
    source.file("changed", b"new").drop("dropped").tar("t.tar", {"t/a": b"new", "t/link": "mine"})
    source.save(created=LATER)

    stagein("plan", source.folder, dest)
    assert not any((dest / ".stagein" / name).exists() for name in lost)
    assert sync("--prune")["bytes_fetched"] == 3 + (source.folder / "t.tar").stat().st_size
    assert tree_of(dest) == source.expected | {"t/mine": sha256(b"mine")}
    assert not (dest / ".stagein/displaced").exists()
    stagein("check", dest)


@pytest.mark.parametrize("lost", ["receipt", "records"])
def test_one_lost_file_of_state_costs_no_fetch(stagein, sync, source, dest, lost):
    fill(source)
    version = sync()["version"]
    purge(dest, lost)
    again = sync()
    assert (again["version"], again["bytes_fetched"]) == (version, 0)
    stagein("audit", dest, "--no-prefect")


def test_if_nothing_survives_one_short_message_gives_the_remedy(sync, source, dest, server):
    def write(content):
        for number in range(40):
            source.file(f"d/{number}", content)

    write(b"old")
    sync()
    purge(dest, "receipt", "records", "catalog/files.pq")
    write(b"new")
    source.file("added", b"added")
    error = sync(url=server.url, expect=5)["error"]
    assert error.count("--overwrite") == 1
    assert len(error.splitlines()) < 10
    assert server.script.bytes_served("added") == 0
    sync("--overwrite")
    assert tree_of(dest) == source.expected


def test_files_that_index_catalogued_are_not_ours(stagein, sync, source, dest):
    dest.mkdir()
    (dest / "a").write_bytes(b"mine")
    stagein("index", dest)
    source.file("a", b"ours")
    assert "in the way" in sync(expect=5)["error"]


def test_touched_files_are_proven_and_keep_their_new_times(stagein, sync, source, dest):
    fill(source)
    version = sync()["version"]
    job = start_job(stagein, dest)
    job.stdout.readline()
    touch_all(dest)
    touched = mtimes(dest)
    assert stagein("plan", source.folder, dest, "--json").json["bytes_to_fetch"] == 0
    stagein("check", dest, expect=1)

    again = sync()
    assert (again["version"], again["cached"], again["bytes_fetched"]) == (version, 5, 0)
    assert mtimes(dest) == touched
    stagein("check", dest)
    stagein("audit", dest, "--no-prefect")


def test_a_touch_hides_no_change_and_spoils_no_prune(sync, source, dest):
    source.tar("t.tar", {"t/a": b"a"}).tar("dropped.tar", {"old/b": b"b", "old/edited": b"e"})
    sync()
    (dest / "t/a").write_bytes(b"A")
    (dest / "old/edited").write_bytes(b"E")
    touch_all(dest)
    source.drop("dropped.tar")
    assert sync("--prune")["staged"] == 1
    assert tree_of(dest) == source.expected
    edits = {"t/a.displaced": sha256(b"A"), "old/edited.displaced": sha256(b"E")}
    assert tree_of(dest / ".stagein/displaced") == edits


def test_a_touch_costs_an_unpublished_update_nothing(stagein, sync, source, dest):
    source.tar("t.tar", {"t/a": b"old"})
    sync()
    job = start_job(stagein, dest)
    job.stdout.readline()
    source.tar("t.tar", {"t/a": b"new"})
    sync(expect=1)
    touch_all(dest)
    stagein.finish(job)
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == source.expected
    stagein("check", dest)


def test_a_touch_in_mid_run_does_not_fail_it(stagein, source, dest, server, gate):
    source.tar("t.tar", {"t/a": b"a"}).file("slow", b"slow")
    running = stagein.start("sync", server.url, dest, "--no-prefect")
    eventually(lambda: list(dest.glob(".stagein/work/done*")))
    touch_all(dest)
    gate.set()
    stagein.finish(running)
    stagein("check", dest)


def test_a_repair_makes_no_file_old_again(stagein, sync, source, dest):
    source.tar("t.tar", {"t/touched": b"a", "t/purged": b"b"})
    sync()
    staged = mtimes(dest)
    os.utime(dest / "t/touched", ns=(0, staged["t/touched"] + 10**9))
    (dest / "t/purged").unlink()
    repair = stagein("audit", dest, "--repair", "--no-prefect", "--json").json
    assert {found["path"] for found in repair["repaired"]} == {"t/touched", "t/purged"}
    assert all(now > staged[path] for path, now in mtimes(dest).items())
    stagein("check", dest)
