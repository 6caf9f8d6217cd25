"""An audit of files that were proven by their pieces or parts."""

import json

import pytest

import stagein
from stagein.model import PIECE_BYTES
from tests.packing.folders import fill, manifest_of, packed


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = fill(tmp_path / "data", {"big": bytes(PIECE_BYTES + 1)})
    packed(data, tmp_path / "out", part_bytes=PIECE_BYTES)
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("verify", "words"),
    [("pieces", "Each piece matched the BLAKE3"), ("parts", "sha256; the whole was not hashed")],
)
def test_the_report_says_what_was_not_hashed(source, tmp_path, verify, words):
    stagein.sync(source, tmp_path / "dest", verify=verify, no_prefect=True)
    proof = stagein.audit(tmp_path / "dest", sha256=True, no_prefect=True).proofs[0]
    assert words in proof.at_staging
    assert proof.now.startswith("sha256 of the whole computed")


def test_a_repair_checks_every_hash(source, tmp_path):
    manifest = manifest_of(source)
    manifest["joins"]["big"]["sha256"] = "0" * 64
    (source / "manifest.json").write_text(json.dumps(manifest))
    stagein.sync(source, tmp_path / "dest", verify="parts", no_prefect=True)
    with pytest.raises(stagein.ItemsFailed, match="big has sha256"):
        stagein.audit(tmp_path / "dest", sha256=True, repair=True, no_prefect=True)
    assert not stagein.check(tmp_path / "dest")
