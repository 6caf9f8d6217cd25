"""How a node spares a real server in a large fleet, which here is one of two nodes."""

import time
import uuid

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from stagein.fleet import client
from stagein.fleet.config import Config, Dataset
from stagein.fleet.request import HEARTBEAT_SECONDS, POLL_SECONDS, FleetRequest
from stagein.fleet.rollout import roll_out
from stagein.fleet.status import READY, DatasetStatus
from stagein.node import connection
from stagein.staging.job import Job

CLOCK_ERROR_SECONDS = 2.5  # more than a client can be wrong about the server's time


class Node:
    """A connection whose clock and exchanges the test drives."""

    def __init__(self):
        self.name, self.now, self.heartbeats = uuid.uuid4().hex, time.monotonic(), 0
        dataset = Dataset("data", Job("/nowhere/source", "/nowhere/dest"))
        self.link = connection.ServerConnection(Config(self.name, {"data": dataset}))
        self.link.report([DatasetStatus("data", READY, "0" * 12, checked_at=1)], float("inf"))
        self._due_runs, self.link._client.due_runs = self.link._client.due_runs, self._heartbeat

    def monotonic(self):
        return self.now

    def live(self, seconds):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connection, "time", self)
            for _ in range(int(2 * seconds)):
                self.link._exchange()
                self.now += 0.5

    def _heartbeat(self, ids):
        self.heartbeats += 1
        return self._due_runs(ids)


@pytest.fixture
def server(prefect_server, monkeypatch):
    with temporary_settings({PREFECT_API_URL: prefect_server.api_url}):
        server = client.FleetClient()
        others = set(server.nodes())
        monkeypatch.setattr(client, "LARGE_FLEET", len(others) + 1)
        yield server
        for name, node in server.nodes().items():
            if name not in others:
                server.forget(node)
        server.close()


@pytest.fixture
def start(server, monkeypatch):
    monkeypatch.setattr("stagein.fleet.rollout.FleetClient", lambda: server)
    nodes = []

    def start():
        nodes.append(node := Node())
        node.live(1)
        return node

    yield start
    for node in nodes:
        node.link._client.close()
        node.link._name._lock.close()


def test_a_node_of_a_large_fleet_sends_fewer_heartbeats_and_finds_a_run_as_soon(server, start):
    node = start()

    def heartbeats_in(seconds):
        node.live(70)  # until it has seen the fleet's size
        before = node.heartbeats
        node.live(seconds)
        return node.heartbeats - before

    assert heartbeats_in(3 * HEARTBEAT_SECONDS) == 9
    start()
    assert heartbeats_in(3 * HEARTBEAT_SECONDS) == 3
    deployment = server.nodes([node.name])[node.name].deployment_ids["stage"]
    for _ in range(3):  # each of the polls from one heartbeat to the next
        run = server.create_run(deployment, {}, "test")
        time.sleep(CLOCK_ERROR_SECONDS)
        node.live(POLL_SECONDS)
        assert node.link.take(None)[1] == run
        node.live(POLL_SECONDS)


def test_a_short_offline_after_counts_only_in_a_small_fleet(start):
    node = start()
    time.sleep(CLOCK_ERROR_SECONDS)
    request = FleetRequest(None, [node.name], offline_after=0.01)
    assert roll_out(request).nodes[0].state == "offline"
    start()
    assert roll_out(request).nodes[0].state == READY
