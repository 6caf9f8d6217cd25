"""`stagein share`, as any HTTP client and as `sync` see it."""

import os
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from stagein.errors import SourceError
from tests.peers.conftest import TOKEN, Given, stage
from tests.support import faults
from tests.support.faulty import FileServer
from tests.support.handmade import MIB, noise
from tests.support.servers import self_signed
from tests.support.trees import tree_of


@pytest.fixture
def ready(source, tmp_path):
    source.tar("tree.tar", {"tree/a": b"0123456789", "tree/link": "a", "tree/b": b"bee"})
    stage(source.file("notes.txt", b"notes").folder, tmp_path / "ready")
    return tmp_path / "ready"


@pytest.fixture
def begin(stack):
    """Sends a request, and returns the response with its body unread."""

    def request(url, path, method="GET", token=TOKEN, **headers):
        connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
        stack.callback(connection.close)
        sent = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers=sent | {"Authorization": f"Bearer {token}"})
        return stack.enter_context(connection.getresponse())

    return request


@pytest.fixture
def get(begin):
    return lambda *args, **kwargs: ((found := begin(*args, **kwargs)).status, found.read())


@pytest.mark.slow
def test_the_command_serves_tls_and_keeps_the_token_to_itself(
    source, ready, share_command, stagein, sync, dest, tmp_path
):
    certificate, key = self_signed(tmp_path)
    process, url = share_command(ready, "--certificate", certificate, "--key", key)
    result = sync(url=url, env={"REQUESTS_CA_BUNDLE": certificate})
    assert tree_of(dest) == source.expected
    assert result["bytes_from_peers"] == result["bytes_fetched"] > 0
    process.terminate()
    said = stagein.finish(process)
    stored = b"".join(file.read_bytes() for file in dest.rglob("*") if file.is_file())
    assert TOKEN not in said.stdout + said.stderr + result["log"] + stored.decode("latin-1")


@pytest.mark.parametrize(
    ("flags", "token", "code", "words"),
    [
        ([], None, 2, "STAGEIN_SHARE_TOKEN is not set"),
        (["--listen", "7070"], TOKEN, 2, "Write HOST:PORT"),
        (["--certificate", "none.pem"], TOKEN, 2, "Cannot use none.pem for TLS"),
        ([], TOKEN, 1, "nothing is staged here"),
    ],
)
def test_the_command_refuses_to_start(stagein, tmp_path, flags, token, code, words):
    env = {"STAGEIN_SHARE_TOKEN": token}
    result = stagein("share", tmp_path, "--listen", "127.0.0.1:0", *flags, env=env, expect=code)
    assert words in result.stderr


def test_files_are_served_by_path_with_ranges(ready, share, get):
    url = share(ready)
    assert get(url, "/tree/a") == (200, b"0123456789")
    assert get(url, "/tree/a", "HEAD") == (200, b"")
    assert get(url, "/tree/a", Range="bytes=2-4") == (206, b"234")
    assert get(url, "/tree/a", Range="bytes=-2") == (206, b"89")
    assert get(url, "/tree/a", Range="bytes=10-")[0] == 416
    assert get(url, "/tree/a", Range="bytes=2-4", If_Range='"old"') == (200, b"0123456789")
    assert get(url, "/tree/a", token="another-token")[0] == 401
    assert [get(url, "/tree/a", method)[0] for method in ("PUT", "DELETE", "POST")] == [405] * 3


def test_only_what_was_staged_is_served(ready, share, get, tmp_path):
    url = share(ready)
    (ready / "checkpoint").write_text("a job's")
    (ready / "tree/b").write_text("job")
    os.utime(ready / "tree/a", (1, 1))
    os.rename(ready / "notes.txt", tmp_path / "moved")
    (ready / "notes.txt").symlink_to(tmp_path / "moved")
    hidden = ["checkpoint", "tree/b", "tree/link", "notes.txt", "tree", "", "../moved"]
    assert {get(url, f"/{path}")[0] for path in [*hidden, ".stagein/receipt"]} == {404}
    assert get(url, "/tree/a") == (200, b"0123456789")  # it was only touched
    os.rename(ready / "tree", tmp_path / "tree")
    (ready / "tree").symlink_to(tmp_path / "tree")
    assert get(url, "/tree/a")[0] == 404


def test_an_update_in_mid_read_gives_the_old_bytes(source, share, begin, get, dest):
    stage(source.file("big", old := noise(24 * MIB)).folder, dest)
    reading = begin(url := share(dest), "/big")
    stage(source.file("big", noise(24 * MIB, 1)).save(created="2026-02-01 00:00:00").folder, dest)
    assert reading.read() == old
    assert get(url, "/big", Range="bytes=9-", If_Match=reading.headers["etag"])[0] == 412


def test_a_child_too_many_is_told_to_wait(ready, share, get):
    url = share(ready, max_children=2)
    assert [get(url, "/notes.txt", stagein_child=child)[0] for child in "abca"] == [
        200,
        200,
        503,
        200,
    ]


def test_a_run_passes_over_a_full_peer(source, ready, share, get, dest):
    full, free = share(ready, max_children=1, limit_rate=1), share(ready)
    get(full, "/notes.txt", stagein_child="another")
    tracker = Given(full, free)
    assert free in tracker.stage(source.folder, dest).peers
    assert not tracker.reports


def test_the_rate_is_limited(source, share, get, dest):
    stage(source.file("big", noise(MIB)).folder, dest)
    url, began = share(dest, limit_rate=MIB), time.monotonic()
    assert len(get(url, "/big")[1]) == MIB
    assert time.monotonic() - began > 0.8


def test_the_token_goes_to_no_origin_mirror_or_redirect(source, server, ready, share, dest):
    with FileServer(source.folder) as mirror:
        mirror.script.add(faults.redirect(f"{server.url}/x"), "inventory")
        stage(server.url, dest, mirrors=[mirror.url, share(ready)])
        requests = server.script.log + mirror.script.log
    assert len(requests) > 2
    assert not [one for one in requests if "authorization" in one.headers or one.name == "x"]


def test_a_peer_is_reached_without_the_proxy(source, ready, share, dest):
    with FileServer(source.folder) as proxy:
        os.environ.update(http_proxy=proxy.url, no_proxy="", NO_PROXY="")
        assert Given(share(ready)).stage(source.folder, dest).bytes_from_peers
        assert not proxy.script.log


@pytest.mark.parametrize(
    ("token", "words"),
    [("", "token in STAGEIN_SHARE_TOKEN"), ("another-token", "refuses the token")],
)
def test_a_missing_or_wrong_token_is_said_so(ready, share, dest, token, words):
    url = share(ready)
    os.environ["STAGEIN_SHARE_TOKEN"] = token
    with pytest.raises(SourceError, match=words):
        stage(url, dest)


def test_a_url_that_names_no_data_set_is_said_so(ready, share, dest):
    with pytest.raises(SourceError, match="is a share, but has no data set 'typo'"):
        stage(f"{share(ready)}/typo", dest)
