"""Faults of the transport, from a file server and from a proxy in front of S3."""

import math
import threading
import time
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from stagein.errors import SourceChanged, SourceError, SourceUnavailable
from stagein.model import SourceObject
from stagein.sources import read_object, retry
from tests.sources.reading import (
    CONTENT,
    NAME,
    OTHER_CONTENT,
    PIECE,
    PIECES,
    assert_stops,
    fetch,
    read_at,
)
from tests.support import faults


@pytest.fixture(params=["http", "s3"])
def remote(request, folder):
    if request.param == "http":
        server = request.getfixturevalue("server")
        return SimpleNamespace(url=server.url, script=server.script)
    script = request.getfixturevalue("proxy").script
    return SimpleNamespace(url=request.getfixturevalue("s3").upload(folder), script=script)


TRANSIENT = {
    "reset": faults.reset(),
    "reset before the headers": faults.reset(-1),
    "short body": faults.short_body(),
    "500": faults.status(500),
    "502": faults.status(502),
    "503": faults.status(503),
    "stall": faults.stall(),
    "stall before the headers": faults.stall(-1),
    "trickle": faults.trickle(),
    "empty body": faults.empty_body(),
    "another offset": faults.wrong_offset(),
    "416": faults.refuse_range(),
    "200 with the slice": faults.slice_as_200(),
    "range ignored": faults.ignore_range(),
}


@pytest.mark.parametrize("fault", TRANSIENT)
def test_only_the_failed_piece_is_asked_for_again(remote, opened, fault):
    rule = remote.script.add(TRANSIENT[fault], NAME, nth=3, times=1)
    stall_timeout = 1 if fault.startswith(("stall", "trickle")) else 30
    assert fetch(opened(remote.url, stall_timeout=stall_timeout)) == CONTENT
    assert rule.hits == 1
    assert len(remote.script.requests(NAME)) == PIECES + 1


LASTING = {
    "range ignored": [faults.ignore_range()],
    "200 with the slice": [faults.slice_as_200()],
    "another offset": [faults.wrong_offset()],
    "416": [faults.refuse_range()],
    "gzip label": [faults.gzip_label()],
    "HEAD refused": [faults.refuse_head()],
    "HEAD denied": [faults.refuse_head(403)],
    "HEAD unknown": [faults.refuse_head(501)],
    "HEAD fails": [faults.refuse_head(500)],
    "HEAD reset": [faults.Fault(faults.reset(-1).after, methods=("HEAD",))],
    "interim responses": [faults.early_hints()],
    "HEAD refused, slices as 200": [faults.refuse_head(), faults.slice_as_200()],
    "If-Match refused": [faults.refuse_if_match()],
    "signed URLs refused": [faults.refuse_signed_urls()],
    "no tags": [faults.no_tags()],
    "no length": [faults.no_length()],
    "no length, no ranges": [faults.no_length(), faults.ignore_range()],
    "only bytes": [faults.no_length("close"), faults.ignore_range(), faults.no_tags()],
}


@pytest.mark.parametrize("traits", LASTING)
def test_an_odd_server_gives_the_right_bytes(remote, opened, traits):
    for fault in LASTING[traits]:
        remote.script.add(fault, times=math.inf)
    assert fetch(opened(remote.url)) == CONTENT


def test_an_ignored_range_costs_one_request(remote, opened):
    remote.script.add(faults.ignore_range())
    assert fetch(opened(remote.url), threads=8) == CONTENT
    assert len(remote.script.requests(NAME)) == 1


def test_one_stream_skips_goes_back_and_survives_a_break(server, opened):
    server.script.add(faults.ignore_range())
    server.script.add(faults.no_tags())
    rule = server.script.add(faults.short_body(4 * PIECE + 7))
    with closing(opened(server.url).open(SourceObject(NAME, len(CONTENT)))) as reader:
        for offset in (PIECE, 3 * PIECE, 4 * PIECE, 5, 7 * PIECE):
            assert read_at(reader, offset) == CONTENT[offset : offset + PIECE]
    assert rule.hits == 1


def test_versions_never_mix_where_nothing_names_them(server, folder, opened):
    server.script.add(faults.no_tags())
    server.script.add(faults.short_body(), nth=2)
    server.script.add(faults.call(lambda: (folder / NAME).write_bytes(OTHER_CONTENT)), nth=3)
    with pytest.raises(SourceChanged, match="was replaced"):
        fetch(opened(server.url), threads=1)


def test_a_stream_of_no_stated_length_must_end_where_expected(server, opened):
    server.script.add(faults.no_length())
    server.script.add(faults.ignore_range())
    with pytest.raises(SourceChanged, match="more than the 1,000 bytes"):
        read_object(opened(server.url), SourceObject(NAME, 1000))


def test_a_server_may_cap_the_length_of_a_range(server, opened):
    def cap(request):
        first = int(request.headers["range"].removeprefix("bytes=").partition("-")[0])
        request.headers["range"] = f"bytes={first}-{first + PIECE - 1}"

    server.script.add(faults.Fault(before=cap, lasting=True))
    assert read_object(opened(server.url), SourceObject(NAME, len(CONTENT))) == CONTENT
    assert len(server.script.requests(NAME)) == PIECES


@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_retry_after_holds_every_request_to_the_host(server, opened, form):
    header = {
        "seconds": {"retry_after": 1},
        "date": {"retry_after": formatdate(time.time() + 2.2, usegmt=True)},
        "hub": {"ratelimit": '"resolvers";r=0;t=1'},
    }[form]
    server.script.add(faults.status(429, **header))
    bystander = threading.Timer(0.5, opened(server.url).stat, [[NAME]])
    server.script.add(faults.call(bystander.start))
    assert fetch(opened(server.url), SourceObject(NAME, len(CONTENT))) == CONTENT
    bystander.join()
    refused, *later = server.script.log
    assert "HEAD" in {request.method for request in later}
    assert min(request.at for request in later) - refused.at >= 0.9


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_not_retried(remote, opened, status):
    remote.script.add(faults.status(status), times=math.inf)
    with pytest.raises(SourceError, match=rf"{NAME}(: access is denied| does not exist)") as caught:
        read_object(opened(remote.url), SourceObject(NAME, len(CONTENT)))
    assert not caught.value.is_transient
    assert len(remote.script.log) == 1


@pytest.mark.parametrize("fault", [faults.down(), faults.status(503)], ids=["down", "503"])
def test_attempts_run_out(remote, opened, fault, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.1)
    remote.script.add(fault, times=math.inf, methods=faults.EVERY_METHOD)
    source = opened(remote.url)
    with pytest.raises(SourceUnavailable, match=f"{NAME} is out of reach after"):
        fetch(source, SourceObject(NAME, len(CONTENT)))
    remote.script.log.clear()
    with pytest.raises(SourceUnavailable):
        source.stat([f"name-{number}" for number in range(2000)])
    assert len(remote.script.log) < 200


def test_a_login_page_is_called_that(server, opened):
    server.script.add(faults.login_page())
    with pytest.raises(SourceError, match="an HTML page"):
        fetch(opened(server.url), SourceObject(NAME, len(CONTENT)))


WAITS = {
    "headers": faults.stall(-1),
    "body": faults.stall(),
    "trickle": faults.trickle(),
    "back-off": faults.status(500),
    "Retry-After": faults.status(503, retry_after=8),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_stop_ends_every_wait(remote, opened, wait, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 10_000)
    rule = remote.script.add(WAITS[wait], times=math.inf)
    source = opened(remote.url)
    assert_stops(lambda: fetch(source), once=lambda: rule.hits)
