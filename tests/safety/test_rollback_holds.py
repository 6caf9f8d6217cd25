"""Only --expect, or a newer version at the source, undoes a rollback."""

import shutil

import pytest

from tests.shards.helpers import put
from tests.support.handmade import tarball
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow
SIZES = {1: 1, 2: 1, 3: 20_000}  # of a member in each edition
SELECTIONS = [("--split", "0/2"), ("--extract", "*.tar"), ("--only", "0.tar", "--replace")]


@pytest.fixture(params=["manifest", "folder"])
def edition(request, source, sync):
    """Gives the source its nth edition, under the same names."""

    def write(number):
        for name in ("0", "1"):
            source.file(f"{name}.tar", tarball({f"{name}.txt": b"%d" % number * SIZES[number]}))
        source.save(created=f"2026-0{number}-01 00:00:00")
        if request.param == "folder":
            (source.folder / "manifest.json").unlink()

    flags = ["--no-manifest"] * (request.param == "folder")
    return write, lambda *more, **options: sync(*flags, *more, **options)


@pytest.fixture
def rolled_back(edition, stagein, dest):
    write, sync = edition
    write(1)
    sync()
    old = tree_of(dest)
    write(2)
    left = sync("--keep-previous")["version"]
    stagein("rollback", dest)
    return old, left


@pytest.mark.parametrize("flags", [*SELECTIONS, ("--force",), ("--no-manifest",)], ids=" ".join)
def test_no_other_option_undoes_it(rolled_back, edition, dest, flags):
    edition[0](2)  # the same bytes with new tags
    assert "was rolled back" in edition[1](*flags, expect=None)["log"]
    assert tree_of(dest) == rolled_back[0]


@pytest.mark.parametrize("flags", SELECTIONS, ids=" ".join)
@pytest.mark.parametrize("way", ["expect", "newer"])
def test_expect_or_a_newer_version_does(rolled_back, edition, dest, tmp_path, flags, way):
    write, sync = edition
    if way == "newer":
        write(3)
    version = sync(*flags, to=tmp_path / "fresh")["version"]
    assert sync(*flags, *["--expect", version] * (way == "expect"))["version"] == version
    assert tree_of(dest) == tree_of(tmp_path / "fresh")


def test_a_purge_of_the_receipt_does_not(rolled_back, edition, dest):
    next(dest.glob(".stagein/receipt*")).unlink()
    assert "was rolled back" in edition[1](expect=1)["error"]
    assert tree_of(dest) == rolled_back[0]
    shutil.rmtree(dest)
    assert edition[1]()["version"] == rolled_back[1]


def test_the_version_that_the_source_still_has_can_be_mended(stagein, sync, source, dest):
    source.file("a", b"a").file("b", b"b")
    sync()
    sync("--only", "a", "--replace", "--keep-previous")
    stagein("rollback", dest)
    (dest / "b").unlink()
    sync()
    assert tree_of(dest) == source.expected


def test_a_share_stays_rolled_back_when_the_data_is_packed_anew(stagein, sync, dest, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    for content in ("good", "bad!"):
        for name in ("val/0", "val/1", "train/0", "train/1", "train/2"):
            put(data / f"{name}.jsonl", f"{content} {name}".encode())
        stagein("pack", data, out)
        sync("--split", "0/2", "--keep-previous", url=out)
    good = stagein("rollback", dest, "--json").json["version"]
    stagein("pack", data, out, "--tar", "train", "--tar", "val")
    assert sync("--split", "0/2", url=out)["version"] == good
