"""Credentials, redirects, connections, proxies and certificates."""

import base64
import contextlib
import os
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import certifi
import pytest

from stagein.errors import SourceError, SourceUnavailable, UsageError
from stagein.model import SourceObject
from stagein.sources import ReadPolicy
from stagein.sources.connections import Connections
from tests.sources.reading import CONTENT, NAME, PIECES, assert_stops, fetch
from tests.support import faults
from tests.support.faulty import FileServer

BASIC = "Basic " + base64.b64encode(b"me:s@cret").decode()


def with_login(url):
    return url.replace("://", "://me:s%40cret@")


def test_the_login_and_query_go_with_each_request_and_into_no_message(server, opened):
    url = with_login(server.url) + "/?sig=hush%2F"
    source = opened(url)
    assert fetch(source) == CONTENT
    assert {(r.query, r.headers["authorization"]) for r in server.script.log} == {
        ("sig=hush%2F", BASIC)
    }
    assert (source.url, source.pinned_url, source.revision) == (f"{server.url}/", url, None)
    server.script.add(faults.status(403), times=99, methods=faults.EVERY_METHOD)
    with pytest.raises(SourceError, match=f"^{server.url}/{NAME}: access is denied"):
        source.stat([NAME])


def test_a_redirect_is_reused_and_carries_no_credentials(server, second_server, opened):
    server.script.add(faults.redirect(second_server.url))
    assert fetch(opened(with_login(server.url) + "?sig=hush")) == CONTENT
    assert len(server.script.requests(NAME)) == 1
    assert len(second_server.script.requests(NAME)) == PIECES
    assert not any(r.query or "authorization" in r.headers for r in second_server.script.log)


def test_a_redirect_within_the_host_keeps_the_login(server, opened):
    moved = faults.status(301, location=f"../{NAME}")
    server.script.add(moved, f"old/{NAME}", times=99, methods=("GET", "HEAD"))
    assert fetch(opened(with_login(server.url) + "/old")) == CONTENT
    assert {request.headers["authorization"] for request in server.script.log} == {BASIC}


@pytest.mark.parametrize(("target", "words"), [("", "without end"), ("file://", "not an HTTP URL")])
def test_a_bad_redirect_fails(server, opened, target, words):
    server.script.add(faults.redirect(target))
    with pytest.raises(SourceError, match=words):
        fetch(opened(server.url))


@pytest.mark.parametrize(
    "url", ["http://", "http://127.0.0.1:port/d", "http://me:s/cret@127.0.0.1"]
)
def test_a_bad_url_is_a_usage_error(opened, url):
    with pytest.raises(UsageError, match="not a valid HTTP URL") as caught:
        opened(url).stat([NAME])
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize(("path", "value"), [("/a b", "c"), ("/a", "b\r\nX-Other: c")])
def test_a_request_cannot_be_split(server, path, value):
    with pytest.raises(SourceError, match="a line break or a space"):
        Connections(ReadPolicy()).send("GET", urlsplit(server.url + path), {"X-Name": value})
    assert not server.script.log


def test_a_connection_is_kept_and_replaced_when_the_server_drops_it(server, opened):
    source = opened(server.url)
    assert source.stat(["absent"]) == {}
    assert fetch(source, threads=1) == CONTENT
    assert len({request.port for request in server.script.log}) == 1
    server.drop_connections()
    assert fetch(source, threads=1) == CONTENT
    assert len({request.port for request in server.script.log}) == 2


def test_a_stop_ends_a_handshake(opened):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        source = opened(f"https://127.0.0.1:{mute.getsockname()[1]}")
        assert_stops(lambda: fetch(source), once=lambda: select.select([mute], [], [], 0)[0])


def test_http_proxy(server, second_server, opened):
    os.environ.update(http_proxy=with_login(second_server.url), no_proxy="")
    assert fetch(opened(server.url)) == CONTENT
    assert not server.script.log
    seen = {(r.headers["host"], r.headers["proxy-authorization"]) for r in second_server.script.log}
    assert seen == {(server.url.removeprefix("http://"), BASIC)}


@pytest.mark.parametrize("exception", ["*", "127.0.0.1", "other, 127.0.0.0/8", "127.0.0.1:{port}"])
def test_no_proxy(server, second_server, opened, exception):
    os.environ.update(
        http_proxy=second_server.url, no_proxy=exception.format(port=server.server_port)
    )
    assert fetch(opened(server.url)) == CONTENT
    assert not second_server.script.log


def test_a_dead_or_unusable_proxy_is_named(server, opened):
    os.environ.update(http_proxy=with_login("http://127.0.0.1:1"), no_proxy="")
    with pytest.raises(SourceUnavailable, match=r"no connection to the proxy 127\.0\.0\.1:1 "):
        fetch(opened(server.url))
    os.environ["http_proxy"] = "socks5://127.0.0.1:1"
    with pytest.raises(UsageError, match="http://HOST:PORT"):
        fetch(opened(server.url))


@pytest.fixture
def tls_server(folder, tls):
    with FileServer(folder, tls.context) as running:
        running.certificate = tls.certificate
        yield running


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_a_private_authority_is_trusted_only_when_named(tls_server, opened, variable):
    with pytest.raises(SourceError, match="is not trusted") as caught:
        fetch(opened(tls_server.url))
    assert not caught.value.is_transient
    os.environ[variable] = tls_server.certificate
    rule = tls_server.script.add(faults.stall(), nth=2)
    assert fetch(opened(tls_server.url, stall_timeout=0.5)) == CONTENT
    assert rule.hits == 1


def test_the_advice_names_a_bundle_that_overrides_the_usual_variable(tls_server, opened):
    os.environ["REQUESTS_CA_BUNDLE"] = certifi.where()
    with pytest.raises(SourceError, match=f"add that authority to {certifi.where()}"):
        fetch(opened(tls_server.url))


def test_https_goes_through_a_tunnel(tls_server, opened):
    heads = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with (
                socket.create_connection(tls_server.server_address) as far,
                contextlib.suppress(OSError),
            ):
                other = {far: self.connection, self.connection: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as tunnel:
        threading.Thread(target=tunnel.handle_request, daemon=True).start()
        proxy = with_login(f"http://127.0.0.1:{tunnel.server_address[1]}")
        os.environ.update(https_proxy=proxy, no_proxy="", SSL_CERT_FILE=tls_server.certificate)
        assert fetch(opened(tls_server.url), SourceObject(NAME, len(CONTENT)), threads=1) == CONTENT
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{tls_server.server_port} ")
    assert BASIC in heads[0]
    assert not any("proxy-authorization" in request.headers for request in tls_server.script.log)
