"""A child process is killed, or the destination is removed, while a run is under way."""

import shutil

import pytest

from stagein import machine
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.handmade import MIB, noise, tarball
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow
# Children are killed as they reach the work, for as long as the file of lives is not empty.
KILLER = """
import os, signal, sys
def kill(event, args):
    if event == "open" and str(args[0]).endswith({victim!r}) and os.path.getsize({lives!r}):
        os.truncate({lives!r}, os.path.getsize({lives!r}) - 1)
        os.kill(os.getpid(), signal.SIGKILL)
if sys.argv == ["-c"]:
    sys.addaudithook(kill)
"""
with_children = pytest.mark.skipif(machine.cores() < 2, reason="one core starts no child")


@pytest.fixture
def killing(tmp_path):
    """Gives the environment in which `times` children die on opening `victim`, and their count."""

    def arrange(victim, times):
        (folder := tmp_path / "killer").mkdir()
        (lives := folder / "lives").write_bytes(bytes(times))
        (folder / "sitecustomize.py").write_text(KILLER.format(victim=victim, lives=str(lives)))
        return {"PYTHONPATH": folder}, lambda: times - lives.stat().st_size

    return arrange


@with_children
@pytest.mark.parametrize(("times", "deaths"), [(1, 1), (100, 3)])
def test_a_child_killed_in_a_tarball_is_tried_again(sync, source, dest, killing, times, deaths):
    source.tar("t.tar", {f"t/{number}": b"" for number in range(3100)})
    env, killed = killing("/t/2500", times)
    assert "tried again" in sync(env=env)["log"]
    assert killed() == deaths
    assert tree_of(dest) == source.expected


@with_children
@pytest.mark.parametrize("command", ["sync", "index"])
def test_a_child_killed_in_a_scan_is_tried_again(stagein, source, dest, killing, command):
    source.file("w/a.tar", tarball({f"{n}.{field}": noise(MIB) for n in "12" for field in "ab"}))
    env, killed = killing("w/a.tar", 1)
    arguments = (source.folder, dest) if command == "sync" else (source.folder,)
    result = stagein(command, *arguments, "--no-prefect", env=env)
    assert "2 samples" in result.stdout
    assert killed() == 1


@pytest.mark.parametrize("how", ["removed", "moved"])
def test_a_run_stops_with_one_message_once_its_destination_is_gone(
    stagein, source, dest, server, tmp_path, how
):
    for number in range(20):
        source.file(f"f{number}", noise(100, number))
        server.script.add(faults.stall(), f"f{number}", times=100)
    running = stagein.start("sync", server.url, dest, "--no-prefect", "--stall-timeout", 600)
    eventually(lambda: sum(asked.name.startswith("f") for asked in server.script.requests()) > 7)
    shutil.rmtree(dest) if how == "removed" else dest.rename(tmp_path / "moved")
    stopped = stagein.finish(running, expect=5, timeout=30)  # though the source never answers
    assert stopped.stderr.count("removed or moved") == 1
    assert "Check the disk" not in stopped.stderr
    assert not dest.exists()


def test_a_second_run_is_not_disturbed_by_the_first(stagein, source, dest, server, gate):
    source.file("slow", noise(9 * MIB))
    server.script.add(faults.call(lambda: gate.wait(120)), "slow", times=4)
    command = ("sync", server.url, dest, "--no-prefect")
    first = stagein.start(*command)
    eventually(lambda: server.script.requests("slow"))
    shutil.rmtree(dest)
    second = stagein.start(*command)
    eventually(lambda: list(dest.glob(".stagein/work/*/pieces")))
    gate.set()
    assert "removed or moved" in stagein.finish(first, expect=5).stderr
    stagein.finish(second)
    assert tree_of(dest) == source.expected


def test_a_removed_work_area_is_one_message(stagein, sync, source, dest, server, gate):
    source.file("done", b"done").file("slow", b"slow")
    running = stagein.start("sync", server.url, dest, "--no-prefect")
    eventually(lambda: server.script.requests("slow") and list(dest.glob(".stagein/work/done*")))
    shutil.rmtree(dest / ".stagein/work")
    gate.set()
    assert "stagein: Finished work is missing" in stagein.finish(running, expect=5).stderr
    sync()
    assert tree_of(dest) == source.expected
