"""Logins in ~/.netrc, and cookies. The second server is "localhost", and so another host."""

import base64
import os

import pytest

from tests.sources.reading import CONTENT, NAME, fetch
from tests.support import faults


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


def seen(server, header):
    return {request.headers.get(header) for request in server.script.log}


def rule(judge):
    return faults.Fault(judge, methods=faults.EVERY_METHOD, lasting=True)


def demand(pair):
    def judge(request, reply):
        if request.headers.get("authorization") != basic(pair):
            reply.become(401)

    return rule(judge)


@pytest.fixture
def netrc(tmp_path):
    os.environ["HOME"] = str(tmp_path)
    os.environ.pop("NETRC", None)
    return tmp_path / ".netrc"


@pytest.fixture
def other_url(second_server):
    return second_server.url.replace("127.0.0.1", "localhost")


def test_a_netrc_login_goes_only_to_its_host(server, second_server, other_url, netrc, opened):
    netrc.write_text("machine 127.0.0.1 login me password s%40:t\ndefault login any password one")
    server.script.add(faults.redirect(other_url))
    server.script.add(demand("me:s%40:t"))
    assert fetch(opened(server.url)) == CONTENT
    assert seen(second_server, "authorization") == {None}


def test_the_urls_login_comes_first_and_a_redirect_gets_its_own(
    server, second_server, other_url, netrc, opened
):
    netrc.write_text("machine 127.0.0.1 login a password b\nmachine localhost login c password d")
    server.script.add(faults.redirect(other_url))
    server.script.add(demand("u:p"))
    second_server.script.add(demand("c:d"))
    assert fetch(opened(server.url.replace("://", "://u:p@"))) == CONTENT


def test_a_netrc_login_is_not_sent_down_from_https(folder, server, tls, netrc, opened):
    netrc.write_text("machine 127.0.0.1 login a password b")
    os.environ["SSL_CERT_FILE"] = tls.certificate
    with type(server)(folder, tls.context) as secure:
        secure.script.add(faults.redirect(server.url))
        assert fetch(opened(secure.url)) == CONTENT
    assert seen(secure, "authorization") == {basic("a:b")}
    assert seen(server, "authorization") == {None}


def test_the_hub_takes_no_netrc_login(hub, netrc, opened):
    netrc.write_text("machine 127.0.0.1 login a password b")
    hub.commit("o/r", {NAME: CONTENT})
    assert fetch(opened("hf://o/r")) == CONTENT
    assert seen(hub, "authorization") == seen(hub.cdn, "authorization") == {None}


def test_a_damaged_netrc_is_named_and_not_quoted(server, netrc, opened, caplog):
    netrc.write_text("machine 127.0.0.1 login me password two hush")
    assert fetch(opened(server.url)) == CONTENT
    assert f"{netrc} cannot be read" in caplog.text
    assert "hush" not in caplog.text


def test_cookies_go_back_only_to_their_host(server, second_server, other_url, opened):
    def judge(request, reply):
        if set(request.headers.get("cookie", "").split("; ")) == {"a=1", "b=2"}:
            reply.become(302, location=f"{other_url}/{request.name}")
        else:
            reply.become(302, location=f"/{request.name}", set_cookie="a=1", Set_Cookie="b=2")

    server.script.add(rule(judge))
    assert fetch(opened(server.url)) == CONTENT
    assert seen(second_server, "cookie") == {None}


def test_a_cookie_that_comes_with_data_is_kept(server, opened):
    server.script.add(rule(lambda request, reply: reply.headers.update({"set-cookie": "a=1"})))
    assert fetch(opened(server.url)) == CONTENT
    assert {request.headers["cookie"] for request in server.script.requests(NAME)} == {"a=1"}
