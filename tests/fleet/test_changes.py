"""Changing a fleet: canaries, rollback, removal, configs and audits. One server and two nodes."""

import contextlib
import os
import subprocess
import time
from unittest import mock

import pytest

import stagein as package
from tests.fleet.rig import Fleet, is_ready, until, version_of
from tests.fleet.sources import write_version

pytestmark = [pytest.mark.timeout(900), pytest.mark.slow, pytest.mark.server]
NODES = ("gpu-1", "gpu-2")
CONFIG = """no_prefect = true
[datasets.text]
source = "text"
keep_previous = true
[datasets.labels]
source = "labels"
cron = "0 0 1 1 *"
[datasets.spare]
source = "labels"
on_demand = true
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, STAGEIN_HOME=str(folder / "home")))
        fleet = Fleet(folder, None, stack)
        fleet.start_server()
        for name in ("text", "labels"):
            write_version(folder / name, {"a": b"first"})
        for node in NODES:
            fleet.start_node(node, CONFIG)
        for node in NODES:
            until(lambda node=node: fleet.told(node, "labels").get("state") == "ready")
        yield fleet


@pytest.fixture
def command(stagein, fleet):
    def run(line, expect=0):
        return stagein("fleet", *line.split(), "--json", env=fleet.env, expect=expect)

    return run


def states(result):
    return {node["node"]: node["state"] for node in result.json["nodes"]}


def hold(stagein, dest):
    job = stagein.start("hold", dest, "--", "sh", "-c", "echo held; cat", stdin=subprocess.PIPE)
    assert job.stdout.readline() == "held\n"
    return job


def test_a_canary_stops_a_bad_update_and_a_rollback_undoes_a_good_one(fleet, command):
    def contents():
        return [(fleet.folder / node / "text/a").read_bytes() for node in NODES]

    write_version(fleet.folder / "text", {"a": b"second"})
    (fleet.folder / "text/a").write_bytes(b"rotten")
    stopped = command("sync --dataset text --canary 1", expect=1)
    assert states(stopped) == {"gpu-1": "failed", "gpu-2": "skipped"}
    assert stopped.json["nodes"][1]["flow_run_id"] is None

    (fleet.folder / "text/a").write_bytes(b"second")
    first, second = command("sync --canary 1").json["nodes"]
    assert contents() == [b"second"] * 2
    began = fleet.api("GET", f"/flow_runs/{second['flow_run_id']}")["created"]
    assert fleet.state(first["flow_run_id"])["timestamp"] < began
    assert [one["state"] for one in first["datasets"]] == ["ready", "ready", "absent"]

    bad = version_of(fleet.folder / "gpu-1/text")
    command("rollback --dataset text --node gpu-1")
    assert contents() == [b"first", b"second"]
    assert "--from" in command("rollback --dataset text --all-nodes", expect=2).json["error"]
    assert states(command(f"rollback --dataset text --all-nodes --from {bad}")) == {
        "gpu-2": "ready"
    }
    command("sync --dataset text --node gpu-1")
    assert contents() == [b"first"] * 2


def test_a_removed_data_set_stays_away_until_a_sync_names_it(fleet, command, stagein):
    dest = fleet.folder / "gpu-2/labels"
    job = hold(stagein, dest)
    assert "A job holds" in command("remove --dataset labels --node gpu-2", expect=1).json["error"]
    stagein.finish(job)
    shown = command("remove --dataset labels --node gpu-2 --dry-run").json["nodes"][0]
    assert "would remove 1 file" in shown["datasets"][0]["last_run"]
    assert is_ready(dest)
    command("remove --dataset labels --node gpu-2")
    assert not dest.exists()
    assert is_ready(fleet.folder / "gpu-1/labels")

    fleet.stop("gpu-2")
    fleet.start_node("gpu-2", CONFIG)
    assert fleet.ending(fleet.ask("stage/gpu-2"))["type"] == "COMPLETED"
    assert fleet.told("gpu-2", "labels")["state"] == "absent"
    assert not dest.exists()
    command("sync --dataset labels,spare --node gpu-2")
    assert is_ready(dest)
    assert is_ready(fleet.folder / "gpu-2/spare")


def test_the_ui_removes_nothing_by_a_slip_or_a_schedule(fleet):
    whole = {"datasets": ["labels"], "confirm": "gpu-1"}
    slips = {
        "Choose the data sets": {"confirm": "gpu-1"},
        "type gpu-1 as confirm": whole | {"confirm": "gpu-2"},
        "has no data set": whole | {"datasets": ["../gpu-2/labels"]},
        "has no parameter": whole | {"dest": "/"},
    }
    runs = {
        cause: fleet.ask("remove/gpu-1", given, enforce_parameter_schema=False)
        for cause, given in slips.items()
    }
    schedules = f"/deployments/{fleet.deployment('remove/gpu-1')['id']}/schedules"
    [made] = fleet.api("POST", schedules, [{"schedule": {"interval": 5}, "parameters": whole}])
    for cause, run in runs.items():
        assert cause in fleet.ending(run)["message"]
    until(lambda: any(run["auto_scheduled"] for run in fleet.runs("gpu-1", "FAILED")))
    fleet.api("DELETE", f"{schedules}/{made['id']}")
    assert is_ready(fleet.folder / "gpu-1/labels")


def test_a_node_without_the_deployment_is_named(fleet, command):
    """As when someone has deleted a node's other deployments."""
    like = fleet.deployment("stage/gpu-1")
    kept = ("flow_id", "tags", "parameter_openapi_schema")
    old = fleet.api("POST", "/deployments/", {key: like[key] for key in kept} | {"name": "old"})
    try:
        said = command("remove --dataset text --node old --offline-after 900", expect=1)
    finally:
        fleet.api("DELETE", f"/deployments/{old['id']}")
    assert "has no remove/old" in said.json["error"]


def test_a_changed_config_is_followed_and_a_bad_one_is_not(fleet, command, stagein):
    file, dest = fleet.folder / "gpu-1.toml", fleet.folder / "gpu-1/more"
    good, more = file.read_text(), '[datasets.more]\nsource = "labels"\n'
    file.write_text(f"{good}{more}prun = true\n")
    until(lambda: fleet.told("gpu-1", "text")["config_error"])
    status = command("status", expect=1)
    assert states(status) == {"gpu-1": "bad config", "gpu-2": "ready"}
    assert "Did you mean prune?" in status.json["error"]
    assert not dest.exists()

    file.write_text(good + more)
    until(lambda: fleet.told("gpu-1", "more").get("state") == "ready")
    job = hold(stagein, dest)
    assert states(command("audit --dataset more", expect=1)) == {"gpu-1": "held"}
    assert not fleet.told("gpu-1", "more")["last_audit"]
    stagein.finish(job)
    first = until(lambda: fleet.told("gpu-1", "more")["audited_at"])

    file.write_text(f'{good}{more}audit_cron = "*/5 * * * * *"\naudit_rate = "1M"')
    until(lambda: fleet.told("gpu-1", "more")["audited_at"] > first)
    assert [one["slug"] for one in fleet.deployment("audit/gpu-1")["schedules"]] == ["config-more"]
    file.write_text(good)
    until(lambda: not fleet.told("gpu-1", "more"))
    assert is_ready(dest)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("remove --node gpu-1", "--dataset"),
        ("rollback --dataset text", "--all-nodes"),
        ("remove --dataset text --all-nodes", "--yes"),
        ("rollback --dataset text --all-nodes --from=", "--from takes"),
        ("audit --canary 1", "fleet sync"),
        ("sync --canary 0", "1 or more"),
    ],
)
def test_a_slip_is_refused_before_any_server_is_asked(stagein, line, said):
    assert said in stagein("fleet", *line.split(), expect=2).stderr


def test_an_audit_keeps_to_its_rate(tmp_path):
    write_version(tmp_path / "source", {"a": bytes(1_000_000)})
    package.sync(tmp_path / "source", tmp_path / "dest", no_prefect=True)
    began = time.monotonic()
    assert package.audit(tmp_path / "dest", read_rate=500_000, no_prefect=True)
    assert time.monotonic() - began > 1.9
