"""A node's schedules, as an operator sees and changes them in the Prefect UI."""

import contextlib
import json
import os
import re
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.fleet.rig import Fleet, until
from tests.fleet.sources import write_version
from tests.flows.support import Line

pytestmark = pytest.mark.timeout(900)
PERIOD = 10
CONFIG = f'[datasets.labels]\nsource = "labels"\ncron = "*/{PERIOD} * * * * *"\njitter = 0'


@pytest.fixture
def fleet(tmp_path, s3_server, monkeypatch):
    monkeypatch.setenv("STAGEIN_HOME", str(tmp_path / "home"))
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, s3_server, stack)
        fleet.start_server(on_sqlite=True)
        yield fleet


def toggle(switch):
    def is_accepted():
        with switch.page.expect_response("**/schedules/*") as answer:
            switch.click()
        return answer.value.status != 503  # SQLite was busy

    until(is_accepted)


def test_a_schedule_is_seen_paused_and_resumed(fleet, page):
    staged = fleet.folder / "gpu-1/labels/labels.txt"

    def publish(content):
        write_version(fleet.folder / "labels", {"labels.txt": content})

    def restart(**env):
        fleet.stop("gpu-1")
        starts = len(re.findall("Registered|out of reach", fleet.log("gpu-1")))
        fleet.start_node("gpu-1", CONFIG, **env)
        until(lambda: len(re.findall("Registered|out of reach", fleet.log("gpu-1"))) > starts)

    def assert_nothing_runs(content):
        time.sleep(PERIOD + 5)
        assert staged.read_bytes() == content
        assert not fleet.runs("gpu-1", "SCHEDULED", "PENDING", "RUNNING")

    def saved_schedules():
        (file,) = Path(os.environ["STAGEIN_HOME"]).glob("schedules-gpu-1-*.json")
        return json.loads(file.read_text())["content"]["stage"]["schedules"]

    line = Line(f"{fleet.url}/api")
    publish(b"first")
    fleet.start_node("gpu-1", CONFIG, **line.env)
    until(lambda: any(run["auto_scheduled"] for run in fleet.runs("gpu-1", "COMPLETED")))
    deployment = fleet.deployment("stage/gpu-1")["id"]
    fleet.log_in(page)
    page.goto(f"{fleet.url}/v2/deployments/deployment/{deployment}")
    page.get_by_text("Next Run").wait_for()

    # Paused, with a second schedule that is added now. Both outlive a restart.
    switch = page.get_by_role("switch", name=f"toggle * * * * * */{PERIOD}")
    toggle(switch)
    expect(switch).not_to_be_checked()
    yearly = {"schedule": {"cron": "0 0 1 1 *"}, "parameters": {"dry_run": True}, "active": False}
    fleet.api("POST", f"/deployments/{deployment}/schedules", [yearly])
    until(lambda: [one["active"] for one in saved_schedules()] == [False, False])
    fleet.await_idle("gpu-1")
    publish(b"second")
    restart(**line.env)
    assert_nothing_runs(b"first")
    kept = fleet.deployment("stage/gpu-1")["schedules"]
    assert {one["slug"]: one["active"] for one in kept} == {"config-labels": False, None: False}

    page.reload()
    toggle(switch)
    until(lambda: staged.read_bytes() == b"second")

    # With the server down, the node follows the schedule that it last saw.
    until(lambda: any(one["active"] for one in saved_schedules()))
    line.die()
    until(lambda: "out of reach" in fleet.log("gpu-1"))
    publish(b"third")
    until(lambda: staged.read_bytes() == b"third")

    # A pause of the whole deployment holds too, even through a restart with the server down.
    line = Line(f"{fleet.url}/api")
    fleet.api("POST", f"/deployments/{deployment}/pause_deployment")
    restart(**line.env)
    line.die()
    fleet.await_idle("gpu-1")
    publish(b"fourth")
    restart(**line.env)
    assert_nothing_runs(b"third")
