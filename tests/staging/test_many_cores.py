"""Work that goes to child processes: the same result, and no child outlives its run."""

import os
from unittest import mock

import psutil
import pytest

from stagein import machine
from stagein.errors import Cancelled
from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.processes import Processes
from stagein.runtime.threads import ThreadPool
from stagein.staging import sync as staging
from stagein.staging.children import ITEMS_FOR_A_PROCESS
from stagein.staging.job import Job, SyncOptions
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.command import has_ended
from tests.support.handmade import Handmade
from tests.support.trees import tree_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(machine.cores() < 2, reason="one core starts no child"),
]
COUNT = 2 * ITEMS_FOR_A_PROCESS
LAST = f"d9/{COUNT - 1}"


def with_many_files(source):
    with mock.patch.object(Handmade, "save"):
        for number in range(COUNT):
            source.file(f"d{number % 10}/{number}", b"%d" % number)
    return source.save()


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_one_core_and_many_give_the_same_result(sync, source, dest, tmp_path):
    with_many_files(source)
    many, one = sync(), sync(to=tmp_path / "one", preexec_fn=on_one_core)
    assert tree_of(dest) == source.expected
    for key in ("version", "staged", "bytes_fetched"):
        assert many[key] == one[key]


def test_what_a_child_cannot_bring_comes_from_a_mirror_or_is_named(sync, source, dest, tmp_path):
    with_many_files(source)
    (tmp_path / "mirror/d9").mkdir(parents=True)
    (source.folder / LAST).rename(tmp_path / "mirror" / LAST)
    (source.folder / "d0/0").write_bytes(b"!")
    mirrors = ("--from", source.folder, "--from", tmp_path / "mirror")

    result = sync(*mirrors, expect=4)
    assert (result["staged"], result["failed"]) == (COUNT - 1, 1)
    assert "d0/0 has sha256" in result["error"]
    (source.folder / "d0/0").write_bytes(b"0")
    assert sync(*mirrors)["staged"] == 1
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize("victim", ["child", "run"])
def test_a_death_in_mid_batch(victim, stagein, sync, source, server, dest):
    with_many_files(source)
    stalled = server.script.add(faults.stall(), LAST)
    process = stagein.start("sync", server.url, dest, "--no-prefect", "--stall-timeout", 600)
    eventually(lambda: stalled.hits)
    children = psutil.Process(process.pid).children()
    assert children

    if victim == "child":
        for child in children:
            child.kill()
        stagein.finish(process)
    else:
        process.kill()
        eventually(lambda: all(map(has_ended, children)))
        assert sync()["staged"] > 0
    assert tree_of(dest) == source.expected


def test_a_stop_ends_children_that_wait_for_the_source(source, server, dest):
    with_many_files(source)
    stalled = server.script.add(faults.stall(), LAST)
    job = Job(server.url, dest, SyncOptions(stall_timeout=600))
    before = set(psutil.Process().children())
    with cancel_scope() as stop, ThreadPool() as pool:
        running = pool.submit(staging.sync, job)
        try:
            eventually(lambda: stalled.hits)
            assert set(psutil.Process().children()) - before
        finally:
            stop.set()
        assert isinstance(running.result().error, Cancelled)
    assert set(psutil.Process().children()) <= before


def test_a_tarball_of_many_files_is_written_by_children(source, dest):
    source.tar("t.tar", {f"t/{number}": b"" for number in range(3500)})
    with mock.patch.object(
        Processes, "submit", autospec=True, side_effect=Processes.submit
    ) as submit:
        assert staging.sync(Job(source.folder, dest)).error is None
    assert submit.called
    assert tree_of(dest) == source.expected
