"""No trouble with the server keeps the data from being staged."""

import threading

import pytest

from tests.flows.support import Line, eventually, warnings_of
from tests.support import faults
from tests.support.environment import NOTHING_LISTENS
from tests.support.faulty import S3Proxy
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow


def assert_staged_with_one_warning(result, words, dest, source):
    assert tree_of(dest) == source.expected
    (warning,) = warnings_of(result)
    assert words in warning
    assert all(line == warning or line.startswith("fetch:") for line in result.stderr.splitlines())


@pytest.mark.parametrize("url", [f"{NOTHING_LISTENS}/api", "not a url"])
def test_down_at_the_start(url, stagein, transfer_source, dest):
    result = stagein("sync", transfer_source.source, dest, "--json", env={"PREFECT_API_URL": url})
    assert_staged_with_one_warning(result, url, dest, transfer_source)
    assert result.json["flow_run_id"] is None


@pytest.mark.parametrize("fate", [Line.die, Line.freeze])
def test_lost_in_mid_run(fate, stagein, api, web, transfer_source, dest):
    line, once = Line(api.url), threading.Lock()

    def once_the_flow_runs():
        if once.acquire(blocking=False):
            run_id = eventually(lambda: api.latest_run_for(dest))["id"]
            api.ended_tasks(run_id, 1)
            fate(line)

    web.script.add(faults.call(once_the_flow_runs), "hf_cache.tar")
    try:
        result = stagein("sync", web.url, dest, "--json", env=line.env, timeout=60)
    finally:
        line.die()
    assert_staged_with_one_warning(result, "stopped answering", dest, transfer_source)
    assert result.json["flow_run_id"]


def test_a_server_that_never_answers(stagein, api, web, transfer_source, dest):
    line = Line(api.url)
    line.freeze()
    try:
        stopped = stagein.start("sync", web.url, dest, env=line.env)
        eventually(lambda: line.connections)
        stopped.terminate()
        assert not warnings_of(stagein.finish(stopped, expect=143))
        result = stagein("sync", web.url, dest, env=line.env)
    finally:
        line.die()
    assert_staged_with_one_warning(result, "does not answer", dest, transfer_source)


def test_a_busy_server_is_asked_again(stagein, prefect_server):
    with S3Proxy(prefect_server.url) as proxy:
        busy = proxy.script.add(faults.status(503), times=2, methods=("POST",))
        env = {"PREFECT_API_URL": f"{proxy.url}/api"}
        result = stagein("fleet", "forget", "--node", "unknown", env=env, expect=2)
    assert busy.hits == 2
    assert "answers 503" not in result.stderr


def test_a_home_that_cannot_be_used(stagein, transfer_source, dest, tmp_path):
    (tmp_path / "home").write_text("a file")
    result = stagein("sync", transfer_source.source, dest, env={"STAGEIN_HOME": tmp_path / "home"})
    assert_staged_with_one_warning(result, "STAGEIN_HOME", dest, transfer_source)


def test_a_bad_setting_gets_one_error(stagein, transfer_source, dest):
    env = {"PREFECT_API_URL": NOTHING_LISTENS, "PREFECT_API_REQUEST_TIMEOUT": "soon"}
    result = stagein("sync", transfer_source.source, dest, env=env, expect=2)
    assert "request_timeout" in result.stderr
    assert "--no-prefect" in result.stderr
