"""The Hub's refusals and listings, and the settings of huggingface_hub."""

import json
import math

import pytest
from huggingface_hub import constants

from stagein.errors import SourceError
from tests.sources.reading import CONTENT, NAME, fetch
from tests.support import faults
from tests.support.handmade import Handmade
from tests.support.trees import tree_of

REASON = "The quota of this organization is used up"
REFUSALS = {
    "402": faults.status(402, x_error_code="EgressLimitReached", x_error_message=REASON),
    "402 in the body": faults.status(402, json.dumps({"error": REASON}).encode()),
    "403": faults.status(403, x_error_message=f"{REASON}."),
    "gated": faults.status(403, x_error_code="GatedRepo", x_error_message=REASON),
}


@pytest.mark.parametrize("method", ["API", "GET"])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_the_hubs_reason_is_shown(hub, opened, refusal, method):
    hub.commit("o/r", {NAME: CONTENT})
    hub.script.add(REFUSALS[refusal], times=math.inf, methods=(method,))
    with pytest.raises(SourceError, match=REASON) as caught:
        fetch(opened("hf://o/r"))
    assert not caught.value.is_transient
    assert "does not exist" not in str(caught.value)


def test_a_listing_that_does_not_end_is_an_error(stagein, hub, tmp_path):
    hub.commit("o/r", {f"{number}": b"%d" % number for number in range(60)})

    def fail_second_page(request, reply):
        if "cursor" in request.query:
            reply.become(404, x_error_code="EntryNotFound")

    hub.script.add(faults.Fault(fail_second_page, methods=("API",), lasting=True))
    result = stagein("sync", "hf://o/r", tmp_path / "dest", "--no-prefect", expect=3)
    assert "listing broke off" in result.stderr
    assert not (tmp_path / "dest").exists()


def test_a_page_that_is_no_list_is_asked_for_again(hub, opened):
    hub.commit("o/r", {f"{number}": b"%d" % number for number in range(60)})
    hub.script.add(faults.status(200, b"{}"), nth=3, methods=("API",))
    assert len(opened("hf://o/r").list()) == 60


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_renewed_token_is_taken_up(hub, opened, tmp_path, monkeypatch, in_flight):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))

    def issue(token):
        (tmp_path / "token").write_text(token)
        hub.restrict("o/r", token)

    hub.commit("o/r", {NAME: b"small"})
    issue("hf_first")
    source = opened("hf://o/r")
    assert source.list()
    if in_flight:
        hub.script.add(faults.Fault(faults.status(401).after, lambda _: issue("hf_second")))
    else:
        issue("hf_second")
    assert fetch(source) == b"small"


def test_an_unreadable_token_file_is_named(stagein, hub, tmp_path):
    result = stagein("plan", "hf://o/r", env={"HF_TOKEN_PATH": tmp_path}, expect=2)
    assert f"Cannot get the Hub token from {tmp_path}" in result.stderr


def test_offline_mode_sends_nothing(stagein, hub):
    hub.commit("o/r", {NAME: CONTENT})
    result = stagein("plan", "hf://o/r", env={"HF_HUB_OFFLINE": 1}, expect=3)
    assert "HF_HUB_OFFLINE" in result.stderr
    assert not hub.script.log


def test_a_kernel_is_not_taken_for_a_model(hub, opened):
    hub.commit("kernels/o/r", {NAME: CONTENT})
    assert fetch(opened("hf://kernels/o/r")) == CONTENT


def test_a_bucket_is_staged(stagein, hub, tmp_path):
    (tmp_path / "source").mkdir()
    made = Handmade(tmp_path / "source").file("large", CONTENT).file("small", b"small")
    hub.commit("buckets/o/name", {f"d/{f.name}": f.read_bytes() for f in made.folder.iterdir()})
    stagein("sync", "hf://buckets/o/name/d", tmp_path / "dest", "--no-prefect")
    assert tree_of(tmp_path / "dest") == made.expected
