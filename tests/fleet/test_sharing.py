"""Four nodes that feed each other, judged by the origin's bytes. The tests run in order."""

import contextlib
import re

import pytest

from tests.fleet.rig import Fleet, until
from tests.fleet.sharing import TOKEN, SharingFleet, size_of
from tests.support.make_shards import make_shards
from tests.support.make_transfer import make_transfer
from tests.support.trees import tree_of

pytestmark = [pytest.mark.timeout(900), pytest.mark.server, pytest.mark.slow]
NODES = ["gpu-1", "gpu-2", "gpu-3", "gpu-4"]


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("sharing"), None, stack)
        fleet.start_server()
        sharing = SharingFleet(fleet, stack, ["tokens", "mds"], rate=40_000_000)
        for node in NODES:
            (sharing.start_rotten if node == "gpu-2" else sharing.start)(node)
        sharing.await_ready(NODES)
        yield sharing


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "tokens": make_transfer(folder / "tokens", megabytes=70),
        "mds": make_shards("mds", folder / "mds", 10),
    }


@pytest.fixture
def command(stagein, sharing):
    return lambda *words: stagein("fleet", *words, env=sharing.fleet.env)


def assert_holds(sharing, node, dataset, generated):
    found = tree_of(sharing.fleet.folder / node / dataset)
    assert {path: found.get(path) for path in generated.expected} == generated.expected


def test_nodes_that_start_together_take_the_data_from_the_origin_once(sharing, sources, command):
    for name, generated in sources.items():
        sharing.publish(name, generated)
    nodes = command("sync", "--json").json["nodes"]

    for number, (name, generated) in enumerate(sources.items()):
        served = [r.served for r in sharing.origin.data_requests() if r.name.startswith(name)]
        assert size_of(generated) <= sum(served) <= 1.1 * size_of(generated)
        rows = [node["datasets"][number] for node in nodes]
        assert sum(row["bytes_fetched"] - row["bytes_from_peers"] for row in rows) == sum(served)
        assert sum("from peers" in row["last_run"] for row in rows) == 3
        for node in NODES:
            assert_holds(sharing, node, name, generated)
    assert re.search(r"MB from the origin, [\d.]+ MB from peers", command("status").stdout)


def test_a_repair_takes_its_piece_from_a_peer(sharing, sources, command):
    file = next((sharing.fleet.folder / "gpu-3/tokens").rglob("*train.bin"))
    with file.open("r+b") as stream:
        stream.write(b"rot")
    sharing.origin.script.clear()
    command("audit", "--node", "gpu-3", "--dataset", "tokens", "--repair")
    assert_holds(sharing, "gpu-3", "tokens", sources["tokens"])
    assert sharing.origin.data_bytes == 0


def test_a_second_node_with_a_name_is_refused_and_the_first_goes_on(sharing, stagein, tmp_path):
    (tmp_path / "node.toml").write_text('root = "root"\n[datasets.other]\nsource = "other"')
    words = "node", tmp_path / "node.toml", "--node", "gpu-1"
    refusal = stagein(*words, env=sharing.fleet.env, expect=2).stderr
    assert "Another node named gpu-1 is running" in refusal
    assert sharing.fleet.deployment("stage/gpu-1")["parameters"]["datasets"] == ["tokens", "mds"]


def test_two_kills_and_a_rotted_byte_cost_little(sharing, tmp_path_factory):
    update = make_transfer(tmp_path_factory.mktemp("update"), megabytes=400, seed=1)
    havoc = sharing.wreak_havoc("tokens", update, NODES)
    assert havoc.rotted_replies
    for node in havoc.survivors:
        assert_holds(sharing, node, "tokens", update)
    assert sharing.origin.data_bytes <= 1.5 * size_of(update)


def test_a_day_later_a_node_finds_the_one_that_lives(sharing, sources, command):
    fleet = sharing.fleet
    dead = [node for node in fleet.running if node != "gpu-2"]
    sharing.let_a_day_pass(["gpu-2"], dead)
    assert set(sharing.offers("mds")) == set(NODES)
    sharing.start("late")
    sharing.await_ready(["late"])
    assert sharing.origin.data_bytes == 0
    assert tree_of(fleet.folder / "late/tokens") == tree_of(fleet.folder / "gpu-2/tokens")
    assert_holds(sharing, "late", "mds", sources["mds"])
    assert set(sharing.offers("mds")) == {"gpu-2", "late"}

    command("forget", "--node", "gpu-1,gpu-3,gpu-4")
    fleet.stop("gpu-2")
    until(lambda: set(sharing.offers("tokens")) == {"late"})


def test_the_token_reaches_no_log_and_no_server(sharing):
    fleet = sharing.fleet
    stored, logs = fleet.database("pg_dump"), "".join(map(fleet.log, [*NODES, "late", "server"]))
    assert "stagein-peer" in stored
    assert TOKEN not in stored + logs
    assert "Traceback" not in "".join(map(fleet.log, [*NODES, "late"]))
    assert not any("authorization" in request.headers for request in sharing.origin.script.log)
