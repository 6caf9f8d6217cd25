import pytest

from tests.flows.support import Api
from tests.support.faulty import FileServer


@pytest.fixture
def api(prefect_server, monkeypatch, tmp_path):
    """The shared server, as the one that commands are configured with."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.api_url)
    monkeypatch.setenv("PREFECT_LOCAL_STORAGE_PATH", str(tmp_path / "results"))
    return Api(prefect_server.api_url)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.fixture
def web(transfer_source):
    with FileServer(transfer_source.source) as server:
        yield server
