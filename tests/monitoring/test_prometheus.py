"""A real Prometheus, with the shipped rules and the dashboard's queries, on a real node."""

import contextlib
import json
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.fleet.rig import until
from tests.monitoring.support import SHIPPED, RunningNode, get, write_files
from tests.support import faults, servers
from tests.support.command import require
from tests.support.faulty import FileServer

pytestmark = [pytest.mark.slow, pytest.mark.server]


def promtool(*arguments, text=None):
    command = [require("promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that calls its API."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(SHIPPED / "alerts.yaml")],
        "scrape_configs": [{"job_name": "stagein", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{servers.free_port()}"
    command = [require("prometheus"), f"--config.file={folder}/prometheus.yaml"]
    command += [f"--storage.tsdb.path={folder}/tsdb", f"--web.listen-address={address}"]

    def ask(path, **params):
        answer = get(f"http://{address}/api/v1/{path}", **params).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    with servers.running(command, f"http://{address}/-/ready", folder / "prometheus.log"):
        yield ask


def assert_the_dashboard_has_data(ask):
    dashboard = json.loads((SHIPPED / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            query = re.sub(r"\$(instance|dataset)", ".*", target["expr"])
            assert ask("query", query=query)["result"], panel["title"]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": series})


def test_each_rule_fires_for_its_cause_and_for_no_evicted_data_set():
    promtool("check", "rules", SHIPPED / "alerts.yaml")
    promtool("test", "rules", Path(__file__).with_name("alerts-cases.yaml"))


def test_a_rule_fires_when_a_file_is_deleted_and_a_restart_forgets_nothing(stagein, tmp_path):
    write_files(tmp_path / "source", "top.bin", "deep/er/one.bin")
    size = sum(file.stat().st_size for file in (tmp_path / "source").rglob("*.bin"))
    with FileServer(tmp_path / "source") as web:
        web.script.add(faults.status(503), "one.bin", times=2)
        (tmp_path / "urls.txt").write_text(f"{web.url}/top.bin\n{web.url}/deep/er/one.bin\n")
        datasets = '[datasets.d]\nsource = "urls.txt"\ncron = "0 3 1 1 *"\n'
        datasets += '[datasets.spare]\nsource = "urls.txt"\non_demand = true\n'
        node = RunningNode(tmp_path, datasets)
        with prometheus(tmp_path, node.address) as ask, node.running():

            def alerts():
                found = ask("alerts")["alerts"]
                ours = (one for one in found if "dataset" in one["labels"])
                return {
                    (a["labels"]["alertname"], a["labels"]["dataset"], a["state"]) for a in ours
                }

            until(lambda: node.metric("stagein_runs_total", dataset="d", outcome="succeeded"))
            stagein("audit", node.root / "d", "--no-prefect")
            until(
                lambda: ask("query", query="stagein_dataset_last_audit_timestamp_seconds")["result"]
            )
            until(lambda: not alerts())
            assert node.metric("stagein_dataset_ready", dataset="d") == 1
            assert node.metric("stagein_dataset_expected", dataset="spare") == 0
            assert node.metric("stagein_fetched_bytes_total", **{"from": "origin"}) == size
            assert node.metric("stagein_retries_total", dataset="d") == 2
            promtool("check", "metrics", text=get(f"http://{node.address}/metrics").text)

            next((node.root / "d").rglob("one.bin")).unlink()
            until(lambda: ("StageinDatasetDamaged", "d", "firing") in alerts())
            until(lambda: ("StageinDatasetNotReady", "d", "pending") in alerts())
            assert len(alerts()) == 2
            assert_the_dashboard_has_data(ask)
            lasting = ["last_success_timestamp_seconds", "sync_due_timestamp_seconds"]
            lasting += ["last_audit_timestamp_seconds", "damaged_files"]
            before = [node.metric(f"stagein_dataset_{name}") for name in lasting]
    assert all(before)

    (tmp_path / "urls.txt").unlink()
    with node.running():
        until(lambda: node.metric("stagein_dataset_failing", dataset="d"))
        assert [node.metric(f"stagein_dataset_{name}") for name in lasting] == before
        assert node.metric("stagein_retries_total", dataset="d") == 2
        assert get(f"http://{node.address}/other").status_code == 404


def test_a_port_that_is_taken_is_a_clear_error(stagein, tmp_path):
    node = RunningNode(tmp_path, '[datasets.d]\nsource = "source"\n')
    with socket.create_server(("127.0.0.1", int(node.address.partition(":")[2]))):
        refused = stagein("node", node.config, expect=2)
    assert f"cannot listen on {node.address}: Address already in use" in refused.stderr
