"""What the monitor makes of statuses and results, with no node around it."""

import time
from dataclasses import replace

import pytest

import stagein
from stagein.destination.layout import Destination
from stagein.fleet.config import load_config
from stagein.fleet.request import RunRequest
from stagein.fleet.status import ABSENT, NOT_READY, READY, DatasetResult, DatasetStatus
from stagein.node.monitoring import folders, monitor
from stagein.node.state import StateFile
from tests.monitoring.support import RunningNode, get, write_files

GOOD = DatasetStatus("d", READY, "v1")
MISSING = [{"path": "a", "problem": "missing"}]
DAMAGED = replace(GOOD, state=NOT_READY, problem_count=1, problems=MISSING)
SYNC, AUDIT = RunRequest("stage", ("d",)), RunRequest("audit", ("d",))


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEIN_HOME", str(tmp_path / "home"))
    return RunningNode(tmp_path, '[datasets.d]\nsource = "source"\n')


@pytest.fixture
def staged(tmp_path):
    write_files(tmp_path / "source", "top", "a/b/one", "a/b/two")
    stagein.sync(str(tmp_path / "source"), tmp_path / "dest", no_manifest=True, no_prefect=True)
    return Destination.at(tmp_path / "dest")


def test_files_are_checked_only_when_a_folder_has_changed(staged):
    checks = []
    watch = folders.FolderWatch(staged, lambda: checks.append(1))
    changes = [
        (staged.root / "a/b/one").unlink,
        lambda: (staged.root / "a").rename(staged.root / "c"),
        staged.receipt.unlink,
    ]
    for count, change in enumerate([lambda: None, *changes], 1):
        change()
        watch.look()
        watch.look()
        assert len(checks) == count


def test_a_job_that_keeps_writing_there_costs_a_bounded_share_of_the_time(staged, monkeypatch):
    clock, checks = [0.0], []

    def check():
        clock[0] += 10
        checks.append(1)

    monkeypatch.setattr(folders, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(folders, "_stamp", lambda paths: clock[0])
    watch = folders.FolderWatch(staged, check)
    while clock[0] < 10_000:
        watch.look()
        clock[0] += 5
    assert 50 <= len(checks) <= 57


def test_each_change_is_one_event_also_across_restarts(node):
    config, seen = load_config(node.config), set()

    def events_after(status, request=None, **result):
        watcher = monitor.Monitor(config, True, print)
        watcher.observe(config, {"d": status}, [])
        if request:
            watcher.record(request, DatasetResult("d", **result), status)
        unsent = StateFile(f"events-{config.node}").content["unsent"]
        new = [event["event"].rpartition(".")[2] for event in unsent if event["id"] not in seen]
        seen.update(event["id"] for event in unsent)
        return new

    assert events_after(GOOD) == ["ready"]
    assert events_after(GOOD, SYNC) == []
    assert events_after(GOOD, SYNC, error="Stopped.", stopped=True) == []
    assert events_after(replace(GOOD, failing_since=1), SYNC, error="Denied.") == ["failed"]
    assert events_after(GOOD, SYNC) == ["ready"]
    assert events_after(DAMAGED, AUDIT, error="a: missing") == ["damaged"]
    assert events_after(DAMAGED) == []
    assert events_after(replace(GOOD, version="v2")) == ["ready"]
    replacing = [{"path": ".", "problem": "being replaced by an update"}, *MISSING]
    assert events_after(replace(DAMAGED, problem_count=2, problems=replacing)) == []
    assert len(StateFile(f"events-{config.node}").content["unsent"]) == 3  # one of each kind


def test_health_follows_the_loop_and_bytes_their_origin(node, monkeypatch):
    config = load_config(node.config)
    watcher = monitor.Monitor(config, False, lambda name: None)
    evicted = DatasetStatus("d", ABSENT, failing_since=1, failed_on="v1", config_error="Bad.")
    watcher.observe(config, {"d": GOOD}, [])
    watcher.record(SYNC, DatasetResult("d", bytes_fetched=10, bytes_from_peers=7), GOOD)
    for no_sync in (DatasetResult("d", removed=True), DatasetResult("d", skipped=True)):
        watcher.observe(config, {"d": evicted}, [])
        watcher.record(SYNC, no_sync, evicted)
    watcher.observe(config, {"d": evicted}, [])
    with watcher.running(node.address):
        assert node.metric("stagein_fetched_bytes_total", **{"from": "peers"}) == 7
        assert node.metric("stagein_fetched_bytes_total", **{"from": "origin"}) == 3
        assert node.metric("stagein_dataset_failing") == 0
        assert node.metric("stagein_runs_total", outcome="succeeded") == 1
        assert node.metric("stagein_node_config_refused") == 1
        monkeypatch.setattr(watcher, "_beat_at", time.monotonic() - monitor.LOOP_STUCK_SECONDS)
        assert get(f"http://{node.address}/healthz").status_code == 503
        assert node.metric("stagein_node_healthy") == 0
        watcher.beat()
        assert get(f"http://{node.address}/healthz").status_code == 200
