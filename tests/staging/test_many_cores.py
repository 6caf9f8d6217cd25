"""Work that goes to child processes: the same result, and no child outlives its run."""

import os
import signal
from unittest import mock

import psutil
import pytest

from stagein import machine
from stagein.staging.remote import ITEMS_FOR_A_PROCESS
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.handmade import Handmade
from tests.support.trees import tree_of

pytestmark = pytest.mark.skipif(machine.cores() < 2, reason="one core starts no child")
COUNT = 2 * ITEMS_FOR_A_PROCESS
LAST = f"d9/{COUNT - 1}"


def with_many_files(source):
    with mock.patch.object(Handmade, "save"):
        for number in range(COUNT):
            source.file(f"d{number % 10}/{number}", b"%d" % number)
    return source.save()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_one_core_and_many_give_the_same_version(sync, source, dest, tmp_path):
    members = {f"t/{number % 7}/{number}": b"%d" % number for number in range(4500)}
    with_many_files(source).tar("t.tar", members)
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


@pytest.mark.parametrize("victim", ["child", "run", "stopped run"])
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
        number = signal.SIGKILL if victim == "run" else signal.SIGTERM
        process.send_signal(number)
        eventually(lambda: all(map(has_ended, children)))
        assert stagein.finish(process, expect=None).code in (-signal.SIGKILL, 128 + signal.SIGTERM)
        assert sync()["staged"] > 0
    assert tree_of(dest) == source.expected
