"""OUT holds one whole version at every moment, whatever reads, writes or dies meanwhile."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from stagein.errors import DestinationError
from stagein.packing import lease, spooled_bytes
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.store import Store, open_store
from stagein.runtime.threads import spawn
from tests.packing.folders import Meddler, fill, manifest_of, packed, synced
from tests.support.faults import Reply, s3_error
from tests.support.faulty import S3Proxy
from tests.support.handmade import MIB, noise
from tests.support.trees import CHECKOUT, tree_of


def version(seed):
    changing = {"big": noise(5000, seed), "set/a": noise(50, seed), f"only-{seed}": noise(9, seed)}
    return changing | {"same": b"same"}


@pytest.fixture
def old(tmp_path):
    return fill(tmp_path / "old", version(1))


@pytest.fixture
def new(tmp_path):
    return fill(tmp_path / "new", version(2))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.05)


def garbage(out):
    present = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    return present - {"manifest.json", ".stagein/pack-tags", *manifest_of(out)["files"]}


@pytest.mark.slow
def test_a_node_that_syncs_during_updates_ends_with_a_whole_version(s3, old, new, dest):
    url, trees = s3.new_url(), [tree_of(old), tree_of(new)]
    packed(old, url, tarred=["set"], part_bytes=2000)
    seen, synced_once = [], threading.Event()

    def update():
        for folder in (new, old, new):
            synced_once.clear()
            packed(folder, url, Meddler(1, lambda: synced_once.wait(60)))

    updates = spawn(update)
    while not updates.done():
        synced(url, dest, prune=True, force=True)
        seen.append(tree_of(dest))
        synced_once.set()
    updates.result()
    assert seen[0] == trees[0]
    assert all(tree in trees for tree in seen)
    synced(url, dest, prune=True)
    assert tree_of(dest) == trees[1]


def test_an_old_manifest_can_be_staged_until_its_time_is_up(old, new, out, dest, tmp_path):
    packed(old, out, tarred=["set"], part_bytes=2000)
    read_early = shutil.copy(out / "manifest.json", tmp_path / "early.json")
    assert packed(new, out).old_bytes > 5000
    packed(fill(new, version(3)), out)
    synced(read_early, dest, mirrors=out)
    assert tree_of(dest) == tree_of(old)

    assert packed(old, out).bytes_written == 0  # so going back costs nothing
    assert packed(old, out, keep_old=0).old_bytes == 0
    assert not garbage(out)


def test_each_version_is_later_than_the_last_whatever_the_clock(old, new, out, dest):
    packed(old, out)
    text = (out / "manifest.json").read_text()
    (out / "manifest.json").write_text(text.replace(manifest_of(out)["created"][:4] + "-", "2999-"))
    times = [manifest_of(out)["created"]]
    for folder in (old, new, old):
        times.append(packed(folder, out).created)
        synced(out, dest)
    assert times[0] == times[1] < times[2] < times[3]


@pytest.mark.slow
@pytest.mark.parametrize("resumed_on", ["a", "b"])
def test_a_pack_may_die_before_any_change_to_out(
    impatient, monkeypatch, machine, resumed_on, old, new, tmp_path
):
    class Killed(BaseException):
        pass

    kind, changes_left = type(open_store(str(tmp_path))), [float("inf")]
    for method in ("write", "swap", "remove"):
        real = getattr(kind, method)

        def dying(store, name, *args, real=real):
            changes_left[0] -= name != lease.LEASE
            if changes_left[0] < 0:
                raise Killed
            return real(store, name, *args)

        monkeypatch.setattr(kind, method, dying)
    monkeypatch.setattr(lease, "repeating", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(kind, "flush", Store.flush)  # it waits for all that other tests write

    for point in itertools.count():
        out, dest = tmp_path / f"out{point}", tmp_path / f"dest{point}"
        machine("a")
        packed(old, out, part_bytes=3000)
        changes_left[0] = point
        with contextlib.suppress(Killed):
            packed(new, out, keep_old=0)
            break
        changes_left[0] = float("inf")
        synced(out, dest)
        assert tree_of(dest) in (tree_of(old), tree_of(new))
        machine(resumed_on)
        packed(new, out, keep_old=0)
        synced(out, dest, prune=True)
        assert tree_of(dest) == tree_of(new)
        assert not garbage(out)
    assert point > 10


@pytest.mark.slow
def test_the_upload_of_a_killed_pack_is_aborted(s3, tmp_path):
    data, url = fill(tmp_path / "data", {"big": noise(MIB) * 40}), s3.new_url()
    script = (
        "import os, sys; from tests.packing.folders import Meddler, packed; "
        "packed(*sys.argv[1:], Meddler(20 << 20, lambda: os.kill(os.getpid(), 9)))"
    )
    killed = subprocess.run([sys.executable, "-c", script, data, url], cwd=CHECKOUT, check=False)
    assert killed.returncode == -signal.SIGKILL

    def uploads():
        key = f"{url.rpartition('/')[2]}/big"
        return s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=key).get("Uploads")

    assert uploads()
    (data / "big").write_bytes(b"small now")
    packed(data, url)
    assert not uploads()


@pytest.mark.slow
def test_a_second_pack_is_refused_while_the_first_lives(monkeypatch, s3, machine, old, new, dest):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 6)
    url = s3.new_url()

    def rival():
        machine("b")
        with pytest.raises(DestinationError, match="Another `stagein pack`, from"):
            packed(new, url)

    packed(old, url, Meddler(1, rival))
    synced(url, dest)
    assert tree_of(dest) == tree_of(old)


@pytest.mark.parametrize("is_update", [False, True])
def test_a_pack_that_stood_still_and_was_overtaken_harms_nothing(
    impatient, monkeypatch, machine, is_update, old, new, out, dest, tmp_path
):
    monkeypatch.setattr(lease, "repeating", lambda *_: contextlib.nullcontext())
    if is_update:
        packed(fill(tmp_path / "first", version(0)), out)

    def rival():
        machine("b")
        time.sleep(lease.SILENCE_SECONDS)
        packed(new, out)

    for name in ("set/a", "only-1"):  # which other threads would be writing
        (old / name).unlink()
    (old / "set").rmdir()
    with pytest.raises(DestinationError, match="Another `stagein pack`"):
        packed(old, out, Meddler(2500, rival), part_bytes=2000)
    synced(out, dest)
    assert tree_of(dest) == tree_of(new)


@pytest.mark.parametrize("in_memory", [2, 1000])
def test_s3_itself_refuses_a_swap_that_has_lost_a_race(s3, monkeypatch, in_memory):
    monkeypatch.setattr(spooled_bytes, "IN_MEMORY_BYTES", in_memory)
    url = s3.new_url()
    store, read = open_store(url), Store.read
    for before in (None, b"old"):
        rivals = [b"rival"]

        def read_then_lose(store, name, rivals=rivals):
            content = read(store, name)
            if rivals:
                s3.put(f"{url}/{name}", rivals.pop())
            return content

        if before:
            s3.put(f"{url}/name", before)
        monkeypatch.setattr(Store, "read", read_then_lose)
        assert not store.swap("name", before and SpooledBytes([before]), SpooledBytes([b"mine"]))
        assert s3.get(f"{url}/name") == b"rival"


@pytest.mark.slow
def test_a_store_without_conditional_writes_is_packed_to(s3, old, new, dest):
    class Unconditional(S3Proxy):
        refused = 0

        def reply_to(self, request, handler):
            if {"if-match", "if-none-match"}.isdisjoint(request.headers) or request.method != "PUT":
                return super().reply_to(request, handler)
            handler.rfile.read(int(request.headers["content-length"]))
            self.refused += 1
            return Reply(501, {}, s3_error("NotImplemented"))

    url = s3.new_url()
    with Unconditional(s3.endpoint) as proxy:
        os.environ.update(proxy.env)
        packed(old, url)
        packed(new, url)
        synced(url, dest)
    assert proxy.refused
    assert tree_of(dest) == tree_of(new)
