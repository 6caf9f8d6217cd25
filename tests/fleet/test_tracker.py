"""The choice of parents, at a real server, with no data behind the offers."""

import uuid
from collections import Counter

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from benchmarks.fleet.simulation import simulate
from stagein.fleet import tracker
from stagein.fleet.client import FleetClient
from stagein.fleet.offers import Offers
from stagein.fleet.parents import parent_rank
from stagein.model import PIECE_BYTES
from stagein.peers.tracker import Wanted
from tests.support.environment import NOTHING_LISTENS

LARGE = 10**11


class Nodes:
    def __init__(self, api_url):
        with temporary_settings({PREFECT_API_URL: api_url}):
            self.client = FleetClient()
        self.version = uuid.uuid4().hex

    def join(self, node, size=LARGE, part="", is_repair=False):
        offers = Offers(self.client, str(node), f"http://127.0.0.1:1/{node}")
        wanted = Wanted(self.version, part)
        return tracker.PrefectTracker(offers, "data").join(wanted, size, is_repair)


def url(node):
    return f"http://127.0.0.1:1/{node}/data"


@pytest.fixture(autouse=True)
def _one_after_another(monkeypatch):
    monkeypatch.setenv("STAGEIN_SHARE_TOKEN", "the-token-of-this-fleet")
    monkeypatch.setattr(tracker, "_SILENT_AFTER_SECONDS", 3600)  # these nodes never register
    monkeypatch.setattr(tracker, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(tracker, "_ANSWER_LASTS_SECONDS", 0)


@pytest.fixture
def nodes(prefect_server):
    nodes = Nodes(prefect_server.api_url)
    yield nodes
    nodes.client.close()


@pytest.mark.parametrize("size", [0, PIECE_BYTES, 500_000_000, LARGE])
def test_one_node_is_at_the_origin_and_each_other_follows_an_earlier_one(size):
    first, *parents = (parent_rank(rank, size) for rank in range(1000))
    assert first is None
    assert all(0 <= parent < rank for rank, parent in enumerate(parents, 1))
    assert max(Counter(parents).values()) == (1 if size == LARGE else 2)


def test_the_simulation_shares_a_rate_among_children():
    size, rate = (
        2 * PIECE_BYTES,
        PIECE_BYTES,
    )  # a chain of two, of which the second has two children
    assert simulate([0], size, rate).seconds == pytest.approx(2)
    assert simulate([0, 0], size, rate).seconds == pytest.approx(2 + 0.1 + 2)
    assert simulate([0, 9], size, rate).seconds == pytest.approx(9 + 2)
    assert simulate([0] * 4, size, rate).seconds == pytest.approx(2 + 0.1 + 1 + 0.1 + 4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [LARGE, 10 * PIECE_BYTES])
def test_a_node_finds_its_parent_without_reading_the_whole_fleet(nodes, size, monkeypatch):
    swarms, rows, ask = [nodes.join(rank, size) for rank in range(80)], [], nodes.client.variables

    def counting(*arguments):
        answer = ask(*arguments)
        rows.extend(answer if isinstance(answer, list) else ())
        return answer

    monkeypatch.setattr(nodes.client, "variables", counting)
    for module in ("offers", "tracker"):
        monkeypatch.setattr(f"stagein.fleet.{module}.PAGE", 8)
    assert swarms[0].parents() == []
    for rank in (1, 2, 5, 6, 7, 8, 39, 40, 41, 71, 72, 79):
        rows.clear()
        assert swarms[rank].parents()[0] == url(parent_rank(rank, size))
        assert len(rows) < 50


@pytest.mark.parametrize("size", [LARGE, 1])
def test_only_the_earliest_survivor_goes_to_the_origin(nodes, size):
    swarms = [nodes.join(rank, size) for rank in range(3)]
    for swarm in swarms[1:]:
        swarm.report(url(0), "dead")
    assert [swarm.parents() for swarm in swarms[1:]] == [[], [url(1)]]


def test_a_node_that_begins_again_goes_last_and_one_that_gives_up_goes(nodes):
    _, second, third = (nodes.join(rank) for rank in range(3))
    again = nodes.join(0)
    third.leave(is_complete=False)
    assert (second.parents(), again.parents()) == ([], [url(1)])


def test_a_repair_follows_complete_nodes_and_a_part_follows_the_whole(nodes):
    nodes.join("part", part="some").leave(is_complete=True)
    complete, _ = nodes.join("complete"), nodes.join("fetching")
    assert complete.parents() == []
    complete.leave(is_complete=True)
    assert nodes.join("damaged", is_repair=True).parents() == [url("complete")]
    assert nodes.join("complete", is_repair=True).parents() == []
    assert nodes.join("other", part="other").parents() == [url("fetching"), url("complete")]


def test_an_edited_offer_and_one_with_another_token_are_not_followed(nodes, monkeypatch):
    nodes.join("honest"), nodes.join("edited")
    edited = nodes.client.variables("POST", "filter", {"sort": "CREATED_DESC", "limit": 1})[0]
    nodes.client.variables("PATCH", edited["id"], {"value": edited["value"] | {"url": url("else")}})
    assert nodes.join("child").parents() == [url("honest")]
    monkeypatch.setenv("STAGEIN_SHARE_TOKEN", "the-token-of-another-fleet")
    assert nodes.join("stranger").parents() == []


def test_with_no_server_a_node_goes_to_the_origin(caplog):
    swarm = Nodes(f"{NOTHING_LISTENS}/api").join("alone")
    assert swarm.parents() == []
    assert "comes from the origin" in caplog.text
    swarm.leave(is_complete=True)
