"""The server that stagein starts for those who have none."""

import contextlib
import re
import sqlite3

import psutil
import pytest

from tests.flows.support import Api, eventually, warnings_of
from tests.support.command import Stagein, has_ended
from tests.support.environment import NOTHING_LISTENS
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def server_of(process):
    return eventually(psutil.Process(process.pid).children)[0]


def test_a_life_of_the_embedded_server(stagein, transfer_source, tmp_path, monkeypatch):
    """One test, since each part needs the last one's home, and a first start is slow."""
    source, home = transfer_source.source, tmp_path / "home"
    database = home / "prefect" / "prefect.db"
    monkeypatch.setenv("STAGEIN_HOME", str(home))

    # Killed while the database is being made: no orphan, and no harm to the next start.
    killed = stagein.start("sync", source, tmp_path / "killed")
    server = server_of(killed)
    eventually(database.exists)
    killed.kill()
    eventually(lambda: has_ended(server), seconds=30)

    # Several at once share one server, whatever proxy is set, and it keeps every task run.
    dests = [tmp_path / name for name in "abc"]
    env = {"http_proxy": NOTHING_LISTENS, "no_proxy": None, "NO_PROXY": None}
    processes = [stagein.start("sync", source, dest, "--json", env=env) for dest in dests]
    results = [stagein.finish(process) for process in processes]
    assert [warnings_of(result) for result in results] == [[], [], []]
    assert [tree_of(dest) for dest in dests] == [transfer_source.expected] * 3
    with contextlib.closing(sqlite3.connect(database)) as kept:
        query = "select state_name, count(*) from task_run group by 1"
        assert kept.execute(query).fetchall() == [("Completed", 39)]

    # Its history can be seen, by those who have the password.
    with contextlib.closing(Stagein()) as other:
        viewer = other.start("ui")
        url, auth = re.search(r"Open (\S+) .* (\S+)", viewer.stdout.readline()).groups()
        server, api = server_of(viewer), Api(f"{url}/api", auth)
        assert url.startswith("http://127.0.0.1:")
        assert api.flow_run(results[0].json["flow_run_id"])["state_name"] == "Completed"
        assert api.ask("/admin/settings")["server"]["analytics_enabled"] is False

        env = {"PREFECT_API_URL": api.url, "PREFECT_API_AUTH_STRING": "stagein:wrong"}
        refused = stagein("sync", source, tmp_path / "refused", env=env)
        (warning,) = warnings_of(refused)
        assert "PREFECT_API_AUTH_STRING" in warning
        env["PREFECT_API_AUTH_STRING"] = auth
        admitted = stagein("sync", source, dests[0], "--json", env=env)
        assert set(api.states(admitted.json["flow_run_id"], 11).values()) == {"Completed", "Cached"}
    eventually(lambda: has_ended(server), seconds=30)


@pytest.mark.parametrize(("name", "code"), [("source", 0), ("nowhere", 3)])
def test_no_prefect_with_nothing_to_do(name, code, stagein, transfer_source, dest, tmp_path):
    stagein("sync", transfer_source.source, dest, "--no-prefect")
    env = {"STAGEIN_HOME": tmp_path / "home", "PYTHONPROFILEIMPORTTIME": 1}
    result = stagein("sync", transfer_source.root / name, dest, "--json", env=env, expect=code)
    assert result.json["flow_run_id"] is None
    assert "stagein.flows.launch" in result.stderr
    assert not re.search(r"\| +prefect\b", result.stderr)
    assert not (tmp_path / "home").exists()
