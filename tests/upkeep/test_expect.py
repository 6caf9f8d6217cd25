"""`sync --expect`, and the history of versions."""

import json

import pytest

import stagein as package
from tests.support.handmade import MIB, noise
from tests.support.trees import tree_of


@pytest.mark.slow
def test_a_version_that_is_known_is_refused_before_the_first_byte(sync, source, server, dest):
    source.file("data", b"1")
    version = package.plan(source.folder).version
    assert "not a version" in sync("--expect", "v2", expect=2)["error"]
    assert version in sync("--expect", "0123abcd", url=server.url, expect=4)["error"]
    assert server.script.bytes_served("data") == 0
    assert sync("--expect", version[:6].upper())["version"] == version


def test_any_other_is_refused_before_anything_is_published(source, dest, stage, update):
    source.file("val", b"val").tar("t.tar", {"a": b"1"})
    with pytest.raises(package.DataError, match="0123 is expected"):
        stage(expect="0123", first="val")
    assert tree_of(dest) == {}
    old, tree = stage(), tree_of(dest)
    with pytest.raises(package.DataError, match=old.version):
        stage(expect="0123")
    source.tar("t.tar", {"a": b"2"})
    with pytest.raises(package.DataError, match=f"{old.version} is expected"):
        update(expect=old.version)
    assert (package.check(dest).ok, tree_of(dest)) == (True, tree)


@pytest.mark.slow
def test_replace_deletes_nothing_for_a_version_that_may_be_refused(source, disk):
    source.tar("t.tar", {"a": noise(15 * MIB)})
    old = package.sync(source.folder, disk / "d", no_prefect=True)
    source.tar("t.tar", {"a": noise(15 * MIB, 1)})
    with pytest.raises(package.DestinationError, match="--expect"):
        package.sync(source.folder, disk / "d", no_prefect=True, replace=True, expect=old.version)
    assert package.check(disk / "d")


@pytest.mark.slow
def test_the_history_says_what_changed(stagein, source, dest, stage, update):
    assert "no such folder" in stagein("history", dest, expect=1).stderr
    source.file("gone", b"x").tar("t.tar", {"same": b"same", "a": b"1"})
    old = stage()
    source.drop("gone").file("new", b"y").tar("t.tar", {"same": b"same", "a": b"2", "b": b"b"})
    new = update()
    stage(force=True)
    package.rollback(dest)
    versions = stagein("history", dest, "--json").json["versions"]
    counts = ("added", "changed", "removed")
    assert [(v["version"], v["action"], *map(v["difference"].get, counts)) for v in versions] == [
        (old.version, "stage", 3, 0, 0),
        (new.version, "update", 2, 1, 1),
        (old.version, "rollback", 1, 1, 2),
    ]
    assert sorted(versions[1]["difference"]["examples"]) == ["+b", "+new", "-gone", "~a"]
    assert "2 added, 1 changed, 1 removed" in stagein("history", dest).stdout


@pytest.mark.parametrize("stored", [None, "{", json.dumps({"format": 1, "versions": [{}]})])
def test_a_history_begins_with_a_receipt_that_has_none(source, dest, stage, update, stored):
    source.file("a", b"1")
    old, file = stage(), dest / ".stagein/history"
    file.write_text(stored) if stored else file.unlink()
    assert [(one.version, one.difference) for one in package.history(dest)] == [(old.version, None)]
    source.file("a", b"2")
    new = update()
    assert [one.version for one in package.history(dest)] == [old.version, new.version]


def test_a_part_may_go_first_when_the_whole_is_as_expected(source, stage):
    source.file("a", b"a").file("b", b"b")
    version = package.plan(source.folder).version
    assert stage(first="a", expect=version).version == version
