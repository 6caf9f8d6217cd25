"""No trouble with the server keeps the data from being staged."""

import threading

import pytest

from tests.flows.support import Line, warnings_of
from tests.support import faults
from tests.support.environment import NOTHING_LISTENS
from tests.support.trees import tree_of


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
    web.script.add(faults.call(lambda: once.acquire(blocking=False) and fate(line)), "hf_cache.tar")
    try:
        result = stagein("sync", web.url, dest, "--json", env=line.env, timeout=60)
    finally:
        line.die()
    assert_staged_with_one_warning(result, "stopped answering", dest, transfer_source)
    assert result.json["flow_run_id"]


def test_a_home_that_cannot_be_used(stagein, transfer_source, dest, tmp_path):
    (tmp_path / "home").write_text("a file")
    result = stagein("sync", transfer_source.source, dest, env={"STAGEIN_HOME": tmp_path / "home"})
    assert_staged_with_one_warning(result, "STAGEIN_HOME", dest, transfer_source)


def test_a_bad_setting_gets_one_error(stagein, transfer_source, dest):
    env = {"PREFECT_API_URL": NOTHING_LISTENS, "PREFECT_API_REQUEST_TIMEOUT": "soon"}
    result = stagein("sync", transfer_source.source, dest, env=env, expect=2)
    assert "request_timeout" in result.stderr
    assert "--no-prefect" in result.stderr
