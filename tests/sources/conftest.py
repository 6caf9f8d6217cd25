import contextlib
import os
import ssl
from types import SimpleNamespace

import pytest

from stagein.sources import ReadPolicy, open_source, retry
from tests.sources.reading import CONTENT, NAME
from tests.support.command import require
from tests.support.faulty import FileServer, S3Proxy
from tests.support.mock_hub import MockHub
from tests.support.servers import self_signed


@pytest.fixture(autouse=True)
def _short_retries(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 1.0)


@pytest.fixture
def opened():
    """Opens a source that is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *urls, **policy: stack.enter_context(
            contextlib.closing(open_source([str(url) for url in urls], ReadPolicy(**policy)))
        )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / NAME).write_bytes(CONTENT)
    return tmp_path / "data"


@pytest.fixture
def server(folder):
    with FileServer(folder) as running:
        yield running


@pytest.fixture
def second_server(folder):
    with FileServer(folder) as running:
        yield running


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3.endpoint) as running:
        os.environ.update(running.env)
        yield running


@pytest.fixture
def tls(tmp_path):
    """A server's context, with a certificate that nothing trusts yet."""
    require("openssl")
    certificate, key = self_signed(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        os.environ.pop(variable, None)
    return SimpleNamespace(context=context, certificate=str(certificate))


@pytest.fixture
def hub():
    with MockHub() as running:
        os.environ.update(running.env)
        yield running
