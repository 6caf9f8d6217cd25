"""The fixtures that every area shares. Under xdist each worker has servers of its own."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import hypothesis
import pytest

from tests.support import servers
from tests.support.command import Stagein, find, missing, require
from tests.support.environment import isolate
from tests.support.make_transfer import make_transfer
from tests.support.trees import CHECKOUT


def pytest_configure(config):
    # Before collection, since Prefect and huggingface_hub read their settings on import.
    home = tempfile.TemporaryDirectory(prefix="stagein-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    isolate(Path(home.name))
    hypothesis.settings.load_profile("ci")  # everywhere: the same examples, and no deadlines


def pytest_sessionstart():
    """Undoes what the commands under test would inherit from the user's shell."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    os.umask(0o022)  # some tests have another user read their files


def pytest_collection_modifyitems(items):
    fixtures = {"s3_server", "nginx", "prefect_server", "page", "cluster", "loaders"}
    fixtures |= {"slurm", "kubernetes", "prometheus"}
    for item in items:
        if fixtures.intersection(item.fixturenames):
            item.add_marker("server")


@pytest.fixture(autouse=True)
def _environment():
    """What one test does to the environment does not reach the next."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server behind `s3`, for fixtures of a wider scope. It sets no variable: see `.env`."""
    if os.environ.get("CI") == "true" and not find("minio"):
        missing("minio")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    require("nginx")
    with servers.nginx_server(tmp_path_factory.mktemp("nginx")) as server:
        yield server


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """It sets no variable: pass `env=prefect_server.env` to the command."""
    with servers.prefect_server(tmp_path_factory.mktemp("prefect")) as server:
        yield server


@pytest.fixture(scope="session")
def shared():
    """Public shards and tarballs written by other tools, where they lie beside the checkout."""
    folder = CHECKOUT.parent / "shared"
    if not (folder / "real").is_dir():
        pytest.skip("there is no sample data beside the checkout")
    return folder


@pytest.fixture
def transfer_source(tmp_path):
    """A small source that the test may change."""
    return make_transfer(tmp_path / "generated", megabytes=2)


@pytest.fixture
def stagein():
    with contextlib.closing(Stagein()) as command:
        yield command
