"""A node's events go through a real Prefect server to a webhook on loopback."""

import json

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from stagein.fleet.config import load_config
from stagein.fleet.status import DatasetStatus
from stagein.node.monitoring.events import Events
from stagein.node.monitoring.facts import Facts
from stagein.node.monitoring.totals import Totals
from tests.fleet.rig import until
from tests.flows.support import Api
from tests.monitoring.support import RunningNode, webhook, write_files
from tests.support import faults
from tests.support.environment import NOTHING_LISTENS
from tests.support.faulty import FileServer

pytestmark = pytest.mark.slow
ODD_NAME = '"},<!channel> & {{ 7*7 }} \\ é.bin'


@pytest.fixture
def hook():
    with webhook() as (url, received):
        yield url, received


def messages(received, dataset):
    return {one["event"].rpartition(".")[2]: one for one in received if one["dataset"] == dataset}


def test_failed_ready_and_damaged_reach_a_webhook_once(stagein, prefect_server, hook, tmp_path):
    (url, received), api = hook, Api(prefect_server.api_url)
    for target in (NOTHING_LISTENS, url):  # the second replaces the first
        stagein("notify", env=prefect_server.env | {"STAGEIN_WEBHOOK_URL": target})
    assert len(api.ask("/automations/filter", {})) == 1
    write_files(tmp_path / "source", "plain.bin", ODD_NAME)
    with FileServer(tmp_path / "source") as web:
        web.script.add(faults.status(403), "transfer.json", nth=2, times=1000)
        web.script.add(faults.status(503), "transfer.json")
        secret_url = f"{web.url}/transfer.json?token=hunter2hunter2"
        datasets = '[datasets.good]\nsource = "source"\nno_manifest = true\nno_prefect = true\n'
        node = RunningNode(tmp_path, datasets + f'[datasets.bad]\nsource = "{secret_url}"\n')
        with node.running(**prefect_server.env):
            until(lambda: messages(received, "bad") and messages(received, "good"))
            assert node.metric("stagein_retries_total", dataset="bad") == 1
            (node.root / "good" / ODD_NAME).unlink()
            damaged = until(lambda: messages(received, "good").get("damaged"))
    stagein("fleet", "forget", "--node", "monitored", env=prefect_server.env)
    failed = messages(received, "bad")["failed"]
    assert failed["text"].startswith("bad has failed on monitored: ")
    assert f"{web.url}/transfer.json" in failed["message"]
    assert "2 files" in messages(received, "good")["ready"]["text"]
    assert damaged["message"] == f"{ODD_NAME}: missing"
    assert '"},&lt;!channel&gt; &amp; {{ 7*7 }} \\ é.bin' in damaged["text"]

    # Twenty more nodes fail while the server is out of reach, restart, and then tell it.
    facts = {
        name: Facts(dataset, DatasetStatus(name), Totals())
        for name, dataset in load_config(node.config).datasets.items()
    }
    with temporary_settings({PREFECT_API_URL: NOTHING_LISTENS}):
        for number in range(20):
            events = Events(f"other-{number}")
            events.note_failure(facts["bad"], "It failed.")
        events.note_failure(facts["good"], "The last event.")
        events.send()
    with temporary_settings({PREFECT_API_URL: prefect_server.api_url}):
        for number in range(20):
            Events(f"other-{number}").send()
    until(lambda: messages(received, "good").get("failed"))
    wanted = {"filter": {"event": {"prefix": ["stagein."]}}}
    stored = until(lambda: (found := api.ask("/events/filter", wanted))["total"] >= 24 and found)
    assert len(received) == 4
    assert "hunter2" not in json.dumps([stored, received])

    stagein("notify", "--remove", env=prefect_server.env)
    assert not api.ask("/automations/filter", {})
    assert "stagein-notify" not in json.dumps(api.ask("/block_documents/filter", {}))


@pytest.mark.parametrize(
    ("url", "server", "code", "said"),
    [
        (None, None, 2, "STAGEIN_WEBHOOK_URL is not set"),
        ("127.0.0.1/hunter2", None, 2, "is not an http:// or https:// URL"),
        (f"{NOTHING_LISTENS}/hunter2", f"{NOTHING_LISTENS}/api", 3, "check PREFECT_API_URL"),
    ],
)
def test_notify_says_what_it_lacks(stagein, url, server, code, said):
    env = {"STAGEIN_WEBHOOK_URL": url, "PREFECT_API_URL": server}
    refused = stagein("notify", env=env, expect=code)
    assert said in refused.stderr
    assert "hunter2" not in refused.stderr
