"""`sync --dask`, on a scheduler and two worker processes."""

import contextlib
import importlib.util
import subprocess
import sys
import threading

import pytest

from tests.flows.support import eventually
from tests.support import faults
from tests.support.command import missing
from tests.support.servers import free_port
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

TARBALLS = "hf_cache.tar", "ruler-500-llama2.tar"


@pytest.fixture
def cluster(tmp_path):
    """Its address, and its workers."""
    if not importlib.util.find_spec("prefect_dask"):
        missing("the dask extra")
    port, log = free_port(), tmp_path / "dask.log"
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack, log.open("wb") as output:

        def start(*words):
            on_loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *words, *on_loopback, "--no-dashboard"]
            process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", str(port))
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", str(tmp_path)]
        workers = [start("worker", address, *options) for _ in range(2)]
        eventually(lambda: log.read_text().count("Registered to") == 2)
        yield address, workers


def test_two_workers_then_one_then_none(stagein, api, cluster, web, transfer_source, tmp_path):
    address, workers = cluster

    def sync(name, *options, expect=0):
        arguments = web.url, tmp_path / name, "--dask", address, "--json", *options
        return stagein("sync", *arguments, expect=expect).json

    whole = sync("whole")
    assert tree_of(tmp_path / "whole") == transfer_source.expected
    assert whole["bytes_fetched"] == web.script.bytes_served() - web.script.bytes_served(
        "manifest.json"
    )
    assert set(api.states(whole["flow_run_id"], 13).values()) == {"Completed"}

    # Each worker has one thread, so when two tarballs are asked for at once, both are at work.
    web.script.clear()
    both_busy = threading.Barrier(2, action=workers[0].kill, timeout=60)
    for name in TARBALLS:
        web.script.add(faults.call(both_busy.wait), name)
    survived = sync("survived")
    assert workers[0].poll() is not None
    assert sorted(len(web.script.requests(name)) for name in TARBALLS) == [1, 2]
    assert tree_of(tmp_path / "survived") == transfer_source.expected
    assert set(api.states(survived["flow_run_id"], 13).values()) == {"Completed"}

    web.script.add(faults.call(workers[1].kill), TARBALLS[0])
    assert "no workers left" in sync("lost", "--stall-timeout", 2, expect=1)["error"]
    stagein("check", tmp_path / "lost", expect=1)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:1", ""])
def test_without_a_cluster(address, stagein, transfer_source, dest):
    if not importlib.util.find_spec("prefect_dask"):
        missing("the dask extra")
    result = stagein("sync", transfer_source.source, dest, "--dask", address, expect=2)
    (line,) = result.stderr.splitlines()
    assert f"Cannot use the Dask cluster at {address}" in line


def test_without_the_extra(stagein, transfer_source, dest, tmp_path):
    (tmp_path / "prefect_dask.py").write_text("raise ModuleNotFoundError('prefect_dask')")
    arguments = transfer_source.source, dest, "--dask", "tcp://127.0.0.1:1"
    result = stagein("sync", *arguments, env={"PYTHONPATH": tmp_path}, expect=2)
    assert "stagein[dask]" in result.stderr


def test_workers_copy_a_staged_folder(stagein, api, cluster, transfer_source, tmp_path):
    stagein("sync", transfer_source.source, tmp_path / "a", "--no-prefect")
    result = stagein("sync", tmp_path / "a", tmp_path / "b", "--dask", cluster[0], "--json").json
    assert tree_of(tmp_path / "b") == transfer_source.expected
    assert result["bytes_from_peers"] == result["bytes_fetched"] > 0
