"""Destinations that earlier releases wrote. Add an archive for each new format, and change none."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.staging.formats.store import KINDS, sync_stored
from tests.support.command import require
from tests.support.handmade import noise
from tests.support.trees import entries_of, tree_of

VERSION = "8311e7a124da"
FORMATS = Path(__file__).with_name("formats")
STORED = sorted(FORMATS.glob("format-?.tar.gz"))
OF_EACH_KIND = [(kind, archive) for kind in KINDS for archive in FORMATS.glob(f"*-{kind}.tar.gz")]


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


def test_each_kind_is_stored():
    assert {kind for kind, _ in OF_EACH_KIND} == set(KINDS)


@pytest.mark.parametrize(("kind", "archive"), OF_EACH_KIND, ids=[a.name for _, a in OF_EACH_KIND])
@pytest.mark.slow
def test_an_upgrade_fetches_nothing_proven_and_keeps_the_version(
    stagein, tmp_path, dest, kind, archive
):
    def files():
        return {name: entry.inode() for name, entry in entries_of(dest) if "json" not in name}

    subprocess.run([require("tar"), "-xf", archive, "-C", tmp_path], check=True)
    version = json.loads((dest / ".stagein/receipt.json").read_text())["version"]
    tree, inodes = tree_of(dest), files()
    stagein("check", dest, "--expect", version)
    audit = stagein("audit", dest, "--no-prefect", "--json").json
    assert (audit["version"], audit["problems"], audit["foreign"]) == (version, [], [])
    assert [(earlier["node"], earlier["ok"]) for earlier in audit["history"]] == [("node", True)]

    result = sync_stored(stagein, kind, tmp_path)
    if kind not in ("transfer", "hub"):  # without hashes, a local file's tag has changed
        assert (result["version"], tree_of(dest)) == (version, tree)
        inodes, result = files(), sync_stored(stagein, kind, tmp_path)
    assert (result["staged"], result["bytes_fetched"], result["version"]) == (0, 0, version)
    assert (tree_of(dest), files()) == (tree, inodes)
    stagein("check", dest, "--expect", version)
