"""A command whose standard streams are closed or full."""

import subprocess

import pytest

from tests.support.command import STAGEIN
from tests.support.trees import tree_of


def run(redirection, *words):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", STAGEIN, *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
@pytest.mark.slow
def test_the_result_and_the_exit_code_are_the_usual_ones(redirection, transfer_source, tmp_path):
    dest = tmp_path / "dest"
    assert run(redirection, "check", dest) == 1
    assert run(redirection, "sync", tmp_path / "nowhere", dest, "--no-prefect") == 3
    assert run(redirection, "sync", transfer_source.source, dest, "--no-prefect", "--json") == 0
    assert run(redirection, "check", dest) == 0
    assert run(redirection, "hold", dest, "--", "sh", "-c", "exit 7") == 7


def test_with_prefect_and_no_standard_error(transfer_source, prefect_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api_url)
    assert run("2>&-", "sync", transfer_source.source, tmp_path / "dest") == 0
    assert tree_of(tmp_path / "dest") == transfer_source.expected
