"""Faults of the node: signals, other runs, dead locks and full disks."""

import gzip
import json
import os
import signal
import sys

import pytest

from stagein import machine
from stagein.destination import lock
from stagein.destination.disk_space import DiskSpace
from stagein.destination.layout import Destination
from stagein.errors import DestinationError
from stagein.transfer.writer import FLUSH_EVERY_BYTES, write_file
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.command import Stagein
from tests.support.disks import make_image, mounted
from tests.support.handmade import MIB, Handmade, noise
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

WITHOUT_FLOCK = """#!{python}
import fcntl
fcntl.flock = lambda descriptor, mode: None
from stagein.cli.main import main
main()
"""


@pytest.fixture
def disk(tmp_path):
    with mounted(make_image(tmp_path / "disk.img", 64, inodes=200)) as folder:
        yield folder


def logged_pieces(dest):
    return sum(log.read_bytes().count(b" ") for log in dest.glob(".stagein/work/*/pieces"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_inside_a_file(stagein, sync, source, dest, server, number):
    source.file("join", noise(40 * MIB), parts=2)
    server.script.add(faults.stall(), "join.part01", times=100)
    running = stagein.start("sync", server.url, dest, "--no-prefect", "--stall-timeout", 600)
    eventually(lambda: logged_pieces(dest) == 2)
    running.send_signal(number)
    stopped = stagein.finish(running, expect=None, timeout=60)
    if number != signal.SIGKILL:
        assert stopped.code == 128 + number
        assert "resume" in stopped.stderr
    assert tree_of(dest) == {}

    assert sync()["bytes_fetched"] == 24 * MIB
    assert tree_of(dest) == source.expected


def test_a_resume_does_not_trust_a_piece_that_changed_on_disk(sync, source, dest):
    source.file("join", noise(32 * MIB), parts=2)
    (source.folder / "join.part01").write_bytes(bytes(16 * MIB))
    sync(expect=4)
    [partial] = dest.glob(".stagein/work/*/data/join")
    with partial.open("r+b") as file:
        file.write(b"rot")
    source.file("join", noise(32 * MIB), parts=2)
    assert sync()["bytes_fetched"] == (8 + 16) * MIB
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize("flock_works", [True, False])
def test_the_second_run_waits_and_finds_the_work_done(
    stagein, source, dest, server, gate, tmp_path, stack, flock_works
):
    if not flock_works:
        (tmp_path / "stagein").write_text(WITHOUT_FLOCK.format(python=sys.executable))
        (tmp_path / "stagein").chmod(0o755)
        stagein = Stagein(str(tmp_path / "stagein"))
        stack.callback(stagein.close)
    source.file("slow", noise(100))
    command = ("sync", server.url, dest, "--no-prefect", "--json")
    first = stagein.start(*command)
    eventually(lambda: server.script.requests("slow"))
    second = stagein.start(*command)
    assert f"Waiting for process {first.pid} " in second.stderr.readline()
    gate.set()
    assert stagein.finish(first).json["staged"] == 1
    assert stagein.finish(second).json["cached"] == 1
    assert server.script.bytes_served("slow") == 100


def test_a_silent_holder_on_another_machine_is_replaced_and_then_stops(dest, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.2)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(lock.fcntl, "flock", lambda descriptor, mode: None)
    destination, owner = Destination(dest), dest / ".stagein/owner"
    with lock.locked(destination) as frozen:
        owner.write_text(json.dumps(json.loads(owner.read_text()) | {"boot": "b", "host": "h"}))
        with lock.locked(destination) as second:
            assert second.waited
            with pytest.raises(DestinationError, match="no longer holds"):
                frozen.confirm()
            second.renew()


def test_too_little_disk_fails_before_the_first_byte(sync, source, server, disk):
    source.file("big", bytes(70 * MIB))
    error = sync(url=server.url, to=disk / "d", expect=5)["error"]
    assert "73.4 MB needed" in error
    assert "MB free" in error
    assert server.script.bytes_served("big") == 0


def test_too_few_inodes_fail_before_the_first_byte(sync, source, disk):
    for number in range(250):
        source.file(f"f{number}", b"x")
    result = sync(to=disk / "d", expect=5)
    assert "inodes" in result["error"]
    assert result["bytes_fetched"] == 0


def test_min_free_is_left_free(sync, source):
    source.file("a", b"a")
    assert "for --min-free" in sync("--min-free", "900P", expect=5)["error"]


def test_expansion_stops_before_the_disk_is_full_and_resumes_with_room(sync, source, disk):
    source.file("a", noise(MIB)).tar("z.tar", {"z": bytes(30 * MIB)}, compress=gzip.compress)
    (disk / "checkpoint").write_bytes(bytes(30 * MIB))
    assert "Too little room" in sync(to=disk / "d", expect=5)["error"]
    (disk / "checkpoint").unlink()
    assert sync(to=disk / "d")["cached"] == 1
    assert tree_of(disk / "d") == source.expected


def test_a_disk_that_fills_in_mid_run(stagein, sync, source, server, gate, disk):
    source.file("slow", noise(1000))
    running = stagein.start("sync", server.url, disk / "d", "--no-prefect")
    eventually(lambda: server.script.requests("slow"))
    with (disk / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError, match="space"):  # noqa: PT012
        while True:
            filler.write(bytes(4096))
    gate.set()
    assert "Make room" in stagein.finish(running, expect=5).stderr
    (disk / "filler").unlink()
    sync(to=disk / "d")
    assert tree_of(disk / "d") == source.expected


def test_of_two_sets_that_fit_only_alone_one_is_staged(
    stagein, sync, source, server, gate, disk, tmp_path
):
    source.tar("slow.tar", {"member": bytes(30 * MIB)})  # by its name, the plan need not read it
    server.script.add(faults.call(lambda: gate.wait(120)), "slow.tar")
    first = stagein.start("sync", server.url, disk / "one", "--no-prefect")
    eventually(lambda: server.script.requests("slow.tar"))
    (tmp_path / "other").mkdir()
    other = Handmade(tmp_path / "other").file("b", bytes(30 * MIB))
    assert sync(url=other.folder, to=disk / "two", expect=5)["bytes_fetched"] == 0
    gate.set()
    stagein.finish(first)


def test_replace_makes_room_for_an_update(stagein, sync, source, disk):
    dest = disk / "d"
    source.file("big", noise(30 * MIB)).file("small", b"s")
    sync(to=dest)
    source.file("big", bytes(70 * MIB))
    sync("--replace", to=dest, expect=5)
    stagein("check", dest)  # even deleting would not have been enough

    source.file("big", noise(30 * MIB, 1))
    assert "--replace" in sync(to=dest, expect=5)["error"]
    stagein("check", dest)
    assert sync("--replace", to=dest)["bytes_fetched"] == 30 * MIB
    assert tree_of(dest) == source.expected
    stagein("check", dest)


def test_a_destination_that_cannot_be_a_folder(sync, source, dest):
    source.file("a", b"a")
    dest.write_bytes(b"a file")
    assert "in the way" in sync(expect=5)["error"]
    assert dest.read_bytes() == b"a file"


def test_a_destination_that_cannot_be_looked_at(stagein, sync, source, tmp_path):
    source.file("a", b"a")
    dest = tmp_path / ("x" * 300)
    assert "too long" in sync(to=dest, expect=5)["error"]
    for command in (("plan", source.folder, dest), ("check", dest), ("hold", dest, "--", "true")):
        stagein(*command, expect=5)


def test_dirty_pages_are_flushed_as_a_file_is_written(tmp_path, monkeypatch):
    flushed_at, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (flushed_at.append(os.fstat(fd).st_size), fsync(fd))
    )
    chunks = (bytes(MIB) for _ in range(2 * FLUSH_EVERY_BYTES // MIB + 1))
    write_file(tmp_path / "f", "f", chunks, DiskSpace(tmp_path), None)
    assert flushed_at == [FLUSH_EVERY_BYTES, 2 * FLUSH_EVERY_BYTES]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        (["250000 100000"], 3),
        (["max 100000"], 64),
        (["50000", "100000"], 1),
        (["-1", "100000"], 64),
    ],
)
def test_a_containers_quota_bounds_the_cores(files, cores, tmp_path, monkeypatch):
    for number, text in enumerate(files):
        (tmp_path / str(number)).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CPU_QUOTAS", [sorted(tmp_path.iterdir())])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert machine.cores() == cores
