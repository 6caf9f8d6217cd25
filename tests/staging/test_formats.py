"""Destinations that earlier releases wrote. Add an archive for each new format, and change none."""

import subprocess
from pathlib import Path

import pytest

from tests.support.command import require
from tests.support.handmade import noise
from tests.support.trees import tree_of

VERSION = "8311e7a124da"
STORED = sorted(Path(__file__).with_name("formats").glob("*.tar.gz"))


def fill(source):
    """What each archive was staged from, after a first version that also had `dropped`."""
    source.file("joined", noise(300), parts=2).file("plain", b"plain")
    return source.tar("t.tar", {"t/member": b"member", "t/link": "member", "t/empty": None})


@pytest.mark.parametrize("archive", STORED, ids=lambda archive: archive.name)
def test_a_stored_destination_opens_whole(stagein, sync, source, dest, archive):
    dest.mkdir()
    subprocess.run([require("tar"), "-xf", archive, "-C", dest], check=True)
    stagein("check", dest, "--expect", VERSION)
    assert stagein("audit", dest, "--no-prefect", "--json").json["foreign"] == []

    fill(source)
    result = sync("--prune")
    assert (result["cached"], result["bytes_fetched"], result["version"]) == (3, 0, VERSION)
    assert tree_of(dest) == source.expected
