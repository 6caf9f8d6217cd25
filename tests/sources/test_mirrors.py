import hashlib
import math
from contextlib import closing
from dataclasses import replace

import pytest

from stagein.errors import SourceError, SourceUnavailable
from stagein.sources import read_object, retry
from tests.sources.reading import CONTENT, NAME, PIECE, fetch, read_at
from tests.support import faults

DIGESTS = (("sha256", hashlib.sha256(CONTENT).hexdigest()),)


@pytest.fixture(autouse=True)
def _shorter_retries(_short_retries, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.1)


@pytest.mark.parametrize("status", [403, 404])
def test_each_object_comes_from_the_first_mirror_that_has_it(
    server, second_server, folder, opened, status
):
    (folder / "other").write_bytes(b"other")
    server.script.add(faults.status(status), "other", times=math.inf, methods=faults.EVERY_METHOD)
    source = opened(server.url, second_server.url)
    found = source.stat([NAME, "other", "absent"])
    assert {name: read_object(source, found[name]) for name in found} == {
        NAME: CONTENT,
        "other": b"other",
    }
    assert not second_server.script.requests(NAME, method=None)


def test_a_dead_mirror_is_waited_for_once(server, folder, opened, caplog):
    server.script.add(faults.down())
    source = opened(server.url, folder)
    assert fetch(source) == CONTENT
    server.script.log.clear()
    assert fetch(source) == CONTENT
    assert len(source.list()) == 1
    assert not server.script.log
    assert source.leading_mirror == 1
    assert caplog.text.count("A mirror failed") == 1


@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_mirror_that_gives_no_byte_is_passed_over(server, folder, opened, status):
    server.script.add(faults.status(status), times=math.inf)
    assert fetch(opened(server.url, folder)) == CONTENT


def test_only_an_object_with_digests_changes_mirror_midway(server, folder, opened):
    stored = opened(server.url).stat([NAME])[NAME]
    server.script.add(faults.status(503), nth=3, times=math.inf)
    assert fetch(opened(server.url, folder), replace(stored, digests=DIGESTS)) == CONTENT
    server.script.clear()
    server.script.add(faults.status(503), nth=3, times=math.inf)
    with pytest.raises(SourceUnavailable):
        fetch(opened(server.url, folder), threads=1)


def test_a_resume_without_digests_stays_with_its_version(server, folder, opened):
    source = opened(server.url, folder)
    server.script.add(faults.status(403), times=math.inf)
    with closing(source.open(source.stat([NAME])[NAME])) as reader, pytest.raises(SourceError):
        read_at(reader, PIECE)


def test_when_all_fail_each_cause_is_given(server, second_server, opened):
    server.script.add(faults.down())
    second_server.script.add(faults.status(403), times=math.inf, methods=faults.EVERY_METHOD)
    with pytest.raises(SourceUnavailable, match=r"(?s)Every mirror failed.*out of reach.*denied"):
        opened(server.url, second_server.url).stat([NAME])
