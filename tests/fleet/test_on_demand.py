"""On-demand data sets, on a file system with room for two of three."""

import os
import subprocess

import pytest

from stagein.destination.demand import socket_of
from stagein.destination.disk_space import free_bytes
from stagein.destination.last_use import record_use
from stagein.destination.rollback import roll_back
from stagein.destination.room import room_scope
from stagein.errors import DestinationError
from stagein.fleet.config import load_config
from stagein.fleet.eviction import Evictor
from stagein.staging.sync import sync
from tests.fleet.rig import is_ready, until
from tests.fleet.sources import write_version
from tests.support.disks import make_image, mounted
from tests.support.environment import NOTHING_LISTENS
from tests.support.users import as_nobody, public_folder

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.fixture
def site():
    """A folder that every user can enter, with a disk that has 20 MiB free as `disk.mount`."""
    with public_folder() as folder, mounted(make_image(folder / "disk.img", 40)) as disk:
        with (disk / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, free_bytes(disk) - 20 * MIB)
        yield folder


def configure(site, **megabytes):
    """Data sets of these sizes. All but `fixed` are on demand, and one of size 0 has no source."""
    tables = ['root = "disk.mount"\non_demand = true']
    for name, size in megabytes.items():
        if size:
            write_version(site / name, {"data": os.urandom(size * MIB)})
        tables.append(f'[datasets.{name}]\nsource = "{name}"')
        tables.append("on_demand = false" * (name == "fixed"))
    (site / "node.toml").write_text("\n".join(tables))
    return load_config(site / "node.toml").datasets


def here(site):
    return {path.name for path in (site / "disk.mount").iterdir() if is_ready(path)}


def test_jobs_hold_three_data_sets_in_turn(site, stagein):
    datasets, disk = configure(site, a=7, b=7, c=7, gone=0, fixed=1), site / "disk.mount"

    def start(*names):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        dests = [disk / name for name in names]
        script = 'echo $(id -u) $(cat "$@" | wc -c); cat'
        files = [dest / "data" for dest in dests]
        job = as_nobody("hold", *dests, "--", "/bin/sh", "-c", script, "sh", *files, **pipes)
        stagein.started.append(job)
        return job

    def running(*names):
        job = start(*names)
        assert job.stdout.readline() == f"65534 {7 * MIB * len(names)}\n", job.stderr.read()
        return job

    def run(*names):
        stagein.finish(running(*names))

    env = {"PREFECT_API_URL": f"{NOTHING_LISTENS}/api"}
    node = stagein.start("node", site / "node.toml", env=env, umask=0o022)
    until(lambda: is_ready(disk / "fixed"))
    assert here(site) == {"fixed"}
    run("a")
    run("b")
    (disk / "b/notes.txt").write_text("mine")
    run("a")
    run("c")
    assert here(site) == {"fixed", "a", "c"}
    assert {path.name: path.read_text() for path in (disk / "b").iterdir()} == {"notes.txt": "mine"}

    # The job on `a` began before the last on `c`, but it still holds.
    on_a = running("a")
    run("c")
    on_b = running("b")
    assert here(site) == {"fixed", "a", "b"}
    refused = stagein.finish(start("c"), expect=1).stderr
    assert "Too little room" in refused
    assert "In use or waited for: " in refused
    assert here(site) == {"fixed", "a", "b"}
    stagein.finish(on_a)
    stagein.finish(on_b)
    run("b")

    # A job that waits for `c` keeps `a`, though that was held least recently.
    run("a", "c")
    assert here(site) == {"fixed", "a", "c"}

    # After a purge of the socket, too, the node's own error reaches the job.
    socket_of(datasets["gone"].job.destination).unlink()
    assert str(site / "gone") in stagein.finish(start("gone"), expect=1).stderr
    node.terminate()
    assert stagein.finish(node).stderr.count("evicted for") == 3
    assert not list(disk.glob("*.sock"))


def sync_evicting(datasets, name):
    with room_scope(Evictor(datasets[name], datasets.values()).make_room):
        return sync(datasets[name].job)


def test_nothing_goes_unless_that_is_enough_and_kept_versions_go_first(site):
    datasets = configure(site, fixed=4, old=3, new=3, big=17, small=7, other=3)
    fixed = datasets["fixed"].job.with_options(keep_previous=True)
    for job in (fixed, datasets["old"].job, datasets["new"].job):
        sync(job)
    write_version(site / "fixed", {"data": os.urandom(4 * MIB)})
    sync(fixed)
    record_use(datasets["old"].job.destination)

    with pytest.raises(DestinationError, match="Too little room"):
        sync_evicting(datasets, "big")
    assert here(site) == {"fixed", "old", "new"}
    assert fixed.destination.previous.exists()

    assert sync_evicting(datasets, "small").ok
    assert here(site) == {"fixed", "old", "new", "small"}
    assert not fixed.destination.previous.exists()

    record_use(datasets["small"].job.destination)
    assert sync_evicting(datasets, "other").ok  # one that no job has held goes before `old`
    assert "new" not in here(site)
    assert {"fixed", "small", "other"} <= here(site)


def test_files_that_an_update_dropped_go_before_a_data_set(site):
    datasets = configure(site, fixed=7, idle=5, needy=10)
    write_version(site / "fixed", {"data": os.urandom(7 * MIB), "stays": b"a"})
    sync(datasets["fixed"].job)
    write_version(site / "fixed", {"stays": b"a"})
    sync(datasets["fixed"].job)
    sync(datasets["idle"].job)

    assert sync_evicting(datasets, "needy").ok
    assert here(site) == {"fixed", "idle", "needy"}


def test_a_data_set_that_was_rolled_back_stays_until_its_next_update(site):
    datasets = configure(site, back=1, needy=1)
    job = datasets["back"].job.with_options(keep_previous=True)
    sync(datasets["needy"].job)
    sync(job)
    write_version(site / "back", {"data": b"bad"})
    sync(job)
    roll_back(job.destination)
    evictor = Evictor(datasets["needy"], datasets.values())
    evictor.make_room(1000)
    assert here(site) == {"back", "needy"}
    assert "Rolled back" in evictor.refusal

    write_version(site / "back", {"data": b"mended"})
    sync(datasets["back"].job)
    evictor.make_room(1000)
    assert here(site) == {"needy"}


def test_data_on_another_disk_is_not_evicted(site, tmp_path):
    configure(site, big=21, elsewhere=8)
    with (site / "node.toml").open("a") as config:
        config.write(f'dest = "{tmp_path}/elsewhere"')
    datasets = load_config(site / "node.toml").datasets
    sync(datasets["elsewhere"].job)
    with pytest.raises(DestinationError, match="Too little room"):
        sync_evicting(datasets, "big")
    assert is_ready(tmp_path / "elsewhere")
