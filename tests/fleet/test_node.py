"""A node with no server to talk to."""

import io
import logging
import subprocess
import threading
import time
from dataclasses import replace
from unittest import mock

import pyarrow.parquet as pq
import pytest

from stagein.fleet.config import load_config
from stagein.fleet.export import export
from stagein.fleet.request import RunRequest
from stagein.fleet.status import DatasetResult, DatasetStatus, read_status
from stagein.node.scheduler import Scheduler
from stagein.node.schedules import with_config
from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.threads import spawn
from stagein.staging.job import Job, SyncOptions
from stagein.staging.sync import sync
from tests.fleet.rig import is_ready, until
from tests.fleet.sources import write_version
from tests.support.environment import NOTHING_LISTENS

pytestmark = pytest.mark.slow

DAY = 86400


def write_config(folder, **datasets):
    tables = (f'[datasets.{name}]\nsource = "{name}"\n{more}\n' for name, more in datasets.items())
    (folder / "node.toml").write_text('root = "root"\n' + "".join(tables))
    return folder / "node.toml"


def read_up_to(process, text):
    assert any(text in line for line in process.stderr)


def test_a_missing_source_stops_no_other_and_is_asked_for_again(stagein, tmp_path):
    write_version(tmp_path / "second", {"b": b"b"})
    config = write_config(tmp_path, first="", second="")
    node = stagein.start("node", config, env={"PREFECT_API_URL": f"{NOTHING_LISTENS}/api"})
    until(lambda: is_ready(tmp_path / "root/second"))
    write_version(tmp_path / "first", {"a": b"a"})
    until(lambda: is_ready(tmp_path / "root/first"))
    node.terminate()
    assert stagein.finish(node).stderr.count("The Prefect server") == 1


def test_a_held_update_is_published_after_a_restart(stagein, tmp_path):
    dest = tmp_path / "root/data"
    write_version(tmp_path / "data", {"a": b"old"})
    sync(Job(tmp_path / "data", dest))
    job = stagein.start("hold", dest, "--", "sh", "-c", "echo held; cat", stdin=subprocess.PIPE)
    assert job.stdout.readline() == "held\n"
    write_version(tmp_path / "data", {"a": b"new"})
    node = stagein.start("node", write_config(tmp_path, data='cron = "@monthly"'))
    read_up_to(node, "3 B fetched, held by a job")
    node.kill()

    node = stagein.start("node", write_config(tmp_path, data=""))
    read_up_to(node, " 0 B fetched, held by a job")
    assert (dest / "a").read_bytes() == b"old"
    stagein.finish(job)
    read_up_to(node, " 0 B fetched\n")
    assert (dest / "a").read_bytes() == b"new"


def test_a_killed_node_leaves_no_worker_behind(stagein, tmp_path):
    write_version(tmp_path / "data", {"a": bytes(5_000_000)})
    node = stagein.start("node", write_config(tmp_path, data="limit_rate = 1000"))
    until((tmp_path / "root/data/.stagein/work").exists)
    node.kill()
    stagein.finish(node, expect=-9, timeout=60)  # the worker has the node's pipes until it ends


def test_the_scheduler_has_no_backlog_and_leaves_alone_what_is_ready(tmp_path):
    config = load_config(write_config(tmp_path, pinned="", daily='cron = "@daily"', new=""))
    for name in ("pinned", "daily"):
        write_version(tmp_path / name, {"a": b"a"})
        sync(config.datasets[name].job)
    scheduler = Scheduler(config, map(read_status, config.datasets.values()), 0)
    first, daily = scheduler.due(0), RunRequest("stage", ("daily",))
    assert first.datasets == ("daily", "new")
    scheduler.record(first, DatasetResult("daily"), 0, 0)
    scheduler.record(first, DatasetResult("new", error="the hash differs"), 0, 0)
    assert scheduler.due(DAY - 1) is None
    assert scheduler.due(9.5 * DAY) == daily
    scheduler.record(daily, DatasetResult("daily"), 9.5 * DAY, 9.5 * DAY)
    assert scheduler.due(9.9 * DAY) is None
    # The server's own runs: one from before the last sync is dropped, and a later one is jittered.
    assert scheduler.start_time(daily, 9 * DAY) is None
    assert 10 * DAY < scheduler.start_time(daily, 10 * DAY) < 10 * DAY + 600
    assert scheduler.due(10 * DAY + 600, is_connected=True) is None


def test_a_pin_that_changed_while_the_node_was_down_is_followed_at_its_start(tmp_path):
    write_version(tmp_path / "data", {"a": b"first"})
    staged = sync(Job(tmp_path / "data", tmp_path / "root/data")).version

    def due_with(version):
        config = load_config(write_config(tmp_path, data=f'expect = "{version}"'))
        return Scheduler(config, map(read_status, config.datasets.values()), 0).due(0)

    assert due_with(staged[:6]) is None
    assert due_with("0" * 12) == RunRequest("stage", ("data",))


def test_a_run_covers_only_what_was_due_when_it_began_and_cancel_drops_no_update(tmp_path):
    config = load_config(write_config(tmp_path, daily='cron = "@daily"\njitter = 0'))
    scheduler = Scheduler(config, map(read_status, config.datasets.values()), 0)
    daily = RunRequest("stage", ("daily",))
    scheduler.record(daily, DatasetResult("daily", held=True), 0.9 * DAY, 1.1 * DAY)
    assert scheduler.start_time(daily, DAY) == DAY
    scheduler.record(daily, DatasetResult("daily", stopped=True), 1.2 * DAY, 1.2 * DAY)
    assert scheduler.due(1.3 * DAY) == replace(daily, is_resumed=True)


@pytest.mark.slow
def test_schedules_from_the_ui_are_followed_without_the_server(tmp_path):
    config = load_config(write_config(tmp_path, data=""))
    scheduler = Scheduler(config, map(read_status, config.datasets.values()), 0)

    def follow(*schedules, active=True):
        entry = {"slug": None, "active": active, "parameters": {}}
        seen = {"paused": False, "schedules": [entry | {"schedule": one} for one in schedules]}
        scheduler.follow({"stage": with_config(config, "stage", seen)}, 0)

    follow({"cron": "0 0 * * *"}, active=False)
    assert scheduler.due(2 * DAY) is None  # not even the sync at the start
    follow({"cron": "0 0 31 4 *"}, {"interval": DAY, "anchor_date": "1970-01-01T00:00:00Z"})
    scheduler.record(scheduler.due(0), DatasetResult("data"), 0, 0)
    assert scheduler.due(DAY - 1) is None
    assert scheduler.due(DAY).datasets == ("data",)


def test_a_failure_ends_only_with_a_sync_or_another_version():
    ready = DatasetStatus("data", "ready", "v1")
    failed = ready.after(DatasetResult("data", error="the hash differs"), True, None)
    unmounted = DatasetStatus("data", "not ready").with_last_run_of(failed)
    audited = ready.with_last_run_of(unmounted).after(DatasetResult("data"), False, None)
    assert (audited.error, audited.failing_since) == ("the hash differs", failed.failing_since)
    assert not audited.after(DatasetResult("data"), True, None).failing_since
    assert not replace(ready, version="v2").with_last_run_of(audited).failing_since


@pytest.mark.slow
def test_a_typed_name_is_told_from_a_generated_one():
    from prefect.utilities.names import generate_slug

    from stagein.orchestration.flows import _is_generated

    assert all(_is_generated(generate_slug(2)) for _ in range(2000))
    assert _is_generated("Unbranded-Onager")
    assert not any(map(_is_generated, ("resync-llama", "fix-python", "restore 417", "Small-fix")))


def test_export_sends_to_s3_what_has_changed(s3, tmp_path):
    job, url = Job(tmp_path / "data", tmp_path / "dest", SyncOptions(node="n1")), s3.new_url()
    sent = f"{url}/files/node=n1/dataset=data/files.parquet"

    def exported():
        export(url, "n1", "data", job.destination)
        return s3.get(sent)

    for name in ("first", "second"):
        write_version(tmp_path / "data", {name: b"x"})
        sync(job)
        assert pq.read_table(io.BytesIO(exported()))["path"].to_pylist() == [name]
        s3.put(sent, b"not sent again")
        assert exported() == b"not sent again"


def test_a_schedule_leaves_an_absent_data_set_alone(tmp_path):
    config = load_config(write_config(tmp_path, data='cron = "@daily"\non_demand = true'))
    absent = {"data"}
    statuses = map(read_status, config.datasets.values())
    scheduler = Scheduler(config, statuses, 0, absent.__contains__)
    assert scheduler.due(0) is None
    assert scheduler.due(1.5 * DAY) is None
    assert scheduler.start_time(RunRequest("stage", ("data",)), 2 * DAY) is None
    absent.clear()
    assert not scheduler.due(2.5 * DAY).stages_absent


def test_a_slow_audit_gives_way_to_a_job_that_asks(stagein, tmp_path):
    for name in ("slow", "wanted"):
        write_version(tmp_path / name, {"a": bytes(1_000_000)})
    sync(Job(tmp_path / "slow", tmp_path / "root/slow"))
    audited = 'audit_cron = "* * * * * *"\naudit_rate = 1000'
    node = stagein.start("node", write_config(tmp_path, slow=audited, wanted="on_demand = true"))
    until((tmp_path / "root/slow/.stagein/owner").exists)
    stagein("hold", tmp_path / "root/wanted", "--", "true")
    read_up_to(node, "slow: its audit begins again")
    until((tmp_path / "root/slow/.stagein/owner").exists)


def test_offers_follow_a_changed_config_whose_files_take_long_to_check(tmp_path, monkeypatch):
    from stagein.node import loop

    def config_of(name):
        write_version(tmp_path / name, {"a": b"a"})
        file = write_config(tmp_path, **{name: ""})
        file.write_text(f'share = "127.0.0.1:0"\n{file.read_text()}')
        config = load_config(file)
        sync(config.datasets[name].job)
        return config

    def offered():
        return [call.args[1] for call in offers.post.call_args_list]

    def read_slowly(dataset):
        time.sleep(2)
        return read_status(dataset)

    monkeypatch.setenv("STAGEIN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("STAGEIN_SHARE_TOKEN", "t" * 32)
    server = mock.Mock(
        refusal=None, paused_at_start=set(), states={}, **{"take.return_value": None}
    )
    offers, changes = mock.Mock(**{"own.return_value": []}), []
    watcher = mock.Mock(changed=lambda: changes.pop() if changes else None)
    monkeypatch.setattr(loop, "ServerConnection", lambda config: server)
    monkeypatch.setattr(loop, "Offers", lambda *_: offers)
    monkeypatch.setattr(loop, "FleetClient", mock.Mock())
    monkeypatch.setattr(loop, "Monitor", mock.MagicMock())
    background = logging.getLogger("stagein.runtime.threads")
    monkeypatch.setattr(background, "warning", warning := mock.Mock())
    with cancel_scope(stop := threading.Event()):
        serving = spawn(loop.Node(config_of("old"), True, watcher).serve)
    try:
        until(offered)
        monkeypatch.setattr(loop, "read_status", read_slowly)
        changes.append(config_of("new"))
        until(lambda: offered()[-1] == "new")
    finally:
        stop.set()
        serving.result(60)
    warning.assert_not_called()
