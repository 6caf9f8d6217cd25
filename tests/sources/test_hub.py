import hashlib
import os

import pytest

from stagein.errors import SourceError, SourceUnavailable, UsageError
from stagein.hashing import GIT_BLOB, new_hasher
from stagein.sources import read_object
from tests.sources.reading import CONTENT, NAME, OTHER_CONTENT, assert_stops, fetch
from tests.support import faults

TOKEN = "hf_a_secret_token"


def assert_verifies(source, stored, algorithm):
    hasher = new_hasher(algorithm, stored.size)
    hasher.update(read_object(source, stored))
    assert stored.digests == ((algorithm, hasher.hexdigest()),)


def test_one_commit_is_resolved_and_listed_once(hub, opened):
    small = {f"d/{number}": b"%d" % number for number in range(60)}
    commit = hub.commit("o/r", {NAME: CONTENT, **small})
    source = opened("hf://o/r")
    assert (source.revision, source.pinned_url) == (commit, f"hf://o/r@{commit}")
    hub.commit("o/r", {NAME: OTHER_CONTENT})
    assert fetch(source) == CONTENT
    assert source.stat([NAME])[NAME].sha256 == hashlib.sha256(CONTENT).hexdigest()
    assert len(source.list("d")) == 60
    assert_verifies(source, source.list("d")[0], GIT_BLOB)
    assert len(hub.script.requests(method="API")) == 3  # the commit, and two pages
    assert len(hub.script.requests(NAME)) == 1
    assert fetch(opened(source.pinned_url)) == CONTENT


@pytest.mark.parametrize(
    ("branch", "written"), [("v1", "v1"), ("refs/pr/2", "refs/pr/2"), ("a/b", "a%2Fb")]
)
def test_a_revision_and_a_folder(hub, opened, branch, written):
    hub.commit("datasets/o/r", {})
    commit = hub.commit("datasets/o/r", {f"d/{NAME}": CONTENT}, branch)
    source = opened(f"hf://datasets/o/r@{written}/d/")
    assert fetch(source) == CONTENT
    assert source.pinned_url == f"hf://datasets/o/r@{commit}/d"
    assert opened("hf://datasets/o/r/d").list() == []


def test_an_expired_link_is_resolved_again(hub, opened):
    hub.commit("o/r", {NAME: CONTENT})
    hub.cdn.script.add(faults.call(hub.expire_links), nth=4)
    assert fetch(opened("hf://o/r"), threads=1) == CONTENT
    assert len(hub.script.requests(NAME)) == 2


@pytest.mark.parametrize(("gated", "words"), [(True, "is gated"), (False, "it is private")])
@pytest.mark.parametrize("content", [CONTENT, b"small"], ids=["lfs", "git"])
def test_a_token_opens_a_repository_and_stays_at_the_hub(hub, opened, gated, words, content):
    hub.commit("o/r", {NAME: content})
    hub.restrict("o/r", TOKEN, gated)
    for token in ("", "hf_a_wrong_token"):
        os.environ["HF_TOKEN"] = token
        with pytest.raises(SourceError, match=words) as caught:
            fetch(opened("hf://o/r"))
        assert not caught.value.is_transient
    os.environ["HF_TOKEN"] = TOKEN
    assert fetch(opened("hf://o/r")) == content
    assert not any("authorization" in request.headers for request in hub.cdn.script.log)


@pytest.mark.parametrize(
    ("url", "kind", "words"),
    [
        ("hf://o/absent", SourceError, "the model o/absent does not exist"),
        ("hf://o/r@absent", SourceError, "has no revision absent"),
        ("hf://o/r@" + "a" * 40, SourceError, "has no revision aaa"),
        ("hf://o/not valid", UsageError, "names no Hub repository"),
        ("hf://", UsageError, "names no Hub repository"),
    ],
)
def test_a_wrong_url_fails_without_retries(hub, opened, url, kind, words):
    hub.commit("o/r", {NAME: CONTENT})
    with pytest.raises(kind, match=words):
        opened(url).list()
    assert len(hub.script.log) <= 1


def test_the_api_is_retried(hub, opened):
    hub.commit("o/r", {NAME: CONTENT})
    hub.script.add(faults.status(429, retry_after=0), methods=("API",))
    hub.script.add(faults.reset(), nth=3, methods=("API",))
    assert fetch(opened("hf://o/r")) == CONTENT
    hub.script.add(faults.down())
    with pytest.raises(SourceUnavailable):
        opened("hf://o/r").list()


def test_a_stop_ends_a_wait_for_the_api(hub, opened):
    rule = hub.script.add(faults.stall(-1), methods=("API",))
    assert_stops(opened("hf://o/r").list, once=lambda: rule.hits)


@pytest.mark.hub
def test_the_real_hub(opened):
    source = opened("hf://sentence-transformers/all-MiniLM-L6-v2")
    files = {stored.name: stored for stored in source.list(recursive=True)}
    assert_verifies(source, files["1_Pooling/config.json"], GIT_BLOB)
    assert_verifies(source, files["tokenizer.json"], GIT_BLOB)
    assert_verifies(source, files["model.safetensors"], "sha256")
