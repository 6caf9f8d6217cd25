"""How long a failure is worth retrying, by what its host has answered."""

import errno
import math
import pickle
import socket
from collections import defaultdict

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from stagein.errors import SourceError, SourceUnavailable
from stagein.manifests.locate import load
from stagein.model import SourceObject
from stagein.sources import ReadPolicy, failures, read_object, retry
from tests.sources.reading import CONTENT, NAME
from tests.support import faults
from tests.support.make_shards import make_shards

OUTAGES = {"silent": (faults.down(), 0), "503": (faults.status(503), 60)}
OUTAGES["429"] = (faults.status(429, retry_after=0), 60)


@pytest.fixture(autouse=True)
def _fresh_process(_short_retries, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(failures, "_outcomes", defaultdict(set))


def begin(outage, server):
    server.script.add(OUTAGES[outage][0], times=math.inf, methods=faults.EVERY_METHOD)


def max_wait(action, *arguments):
    with pytest.raises(SourceUnavailable) as caught:
        action(*arguments)
    return pickle.loads(pickle.dumps(caught.value)).max_wait


@pytest.fixture(params=["http", "s3", "hub"])
def remote(request, folder):
    if request.param == "http":
        server = request.getfixturevalue("server")
        return server, server.url
    if request.param == "s3":
        return request.getfixturevalue("proxy"), request.getfixturevalue("s3").upload(folder)
    hub = request.getfixturevalue("hub")
    hub.commit("o/r", {NAME: b"small"})
    return hub, "hf://o/r"


def test_the_wait_grows_with_the_best_answer_so_far(remote, opened):
    server, url = remote
    for outage, wait in [("silent", 0), ("429", 60), ("503", 60), ("silent", 60)]:
        begin(outage, server)
        assert max_wait(opened(url).stat, [NAME]) == wait
        server.script.clear()
    stored = opened(url).stat([NAME])[NAME]
    for outage in OUTAGES:
        begin(outage, server)
        assert max_wait(read_object, opened(url), stored) == math.inf
        server.script.clear()


def test_a_refused_connection_and_a_time_out_are_not_waited_for(opened):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert max_wait(opened(url, stall_timeout=0.1).stat, [NAME]) == 0
    assert max_wait(opened(url).stat, [NAME]) == 0


def test_another_file_system_is_judged_the_same_way(opened, monkeypatch):
    fsspec.filesystem("memory").pipe_file("/waiting/a", b"a")
    with monkeypatch.context() as outage:
        outage.setattr(MemoryFileSystem, "info", refuse)
        assert max_wait(opened("memory://waiting").stat, ["a"]) == 0
    assert opened("memory://waiting").stat(["a"])
    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    assert max_wait(opened("memory://waiting").stat, ["a"]) == math.inf


def test_a_disk_is_judged_the_same_way(opened, folder, monkeypatch):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as outage:
        outage.setattr("os.stat", stale)
        assert max_wait(opened(folder).stat, [NAME]) == 60
    stored = opened(folder).stat([NAME])[NAME]
    with monkeypatch.context() as outage:
        outage.setattr("os.fstat", stale)
        assert max_wait(read_object, opened(folder), stored) == math.inf


def refuse(*_):
    raise ConnectionRefusedError


@pytest.mark.parametrize("outage", ["silent", "503"])
def test_an_object_is_missing_only_when_every_mirror_says_so(server, tmp_path, opened, outage):
    (tmp_path / "here").write_bytes(b"here")
    begin(outage, server)
    source, wait = opened(tmp_path, server.url), OUTAGES[outage][1]
    assert list(source.stat(["here"])) == ["here"]
    assert max_wait(source.stat, ["here", NAME]) == wait
    assert max_wait(read_object, source, SourceObject(NAME, len(CONTENT))) == wait
    server.script.clear()
    assert list(source.stat(["here", NAME, "absent"])) == ["here", NAME]


def test_mirrors_are_waited_for_as_long_as_the_best_of_them(server, second_server, opened):
    begin("silent", server)
    begin("503", second_server)
    assert max_wait(opened(server.url, second_server.url).stat, [NAME]) == 60


def test_folders_are_sought_one_level_up_while_a_mirror_is_down(s3, proxy, tmp_path):
    made = make_shards("datacomp", tmp_path / "made", 1)
    manifest = str(next(made.source.rglob("merged_info.json")))
    (made.source / "below").mkdir()
    (tmp_path / "empty/below").mkdir(parents=True)
    expected = load(manifest, ReadPolicy()).items
    begin("503", proxy)
    assert load(manifest, ReadPolicy(), [f"{made.source}/below", s3.new_url()]).items == expected
    mirrors = [f"{tmp_path}/empty/below", s3.new_url()]
    assert max_wait(load, manifest, ReadPolicy(), mirrors) == 60
    proxy.script.clear()
    with pytest.raises(SourceError, match="has no Parquet files"):
        load(manifest, ReadPolicy(), mirrors)
