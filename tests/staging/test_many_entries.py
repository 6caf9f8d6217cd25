"""Manifests with many entries: a sync with nothing to do, and plans whose lists lie on disk."""

import json
import os
from unittest import mock

import pytest

import stagein as package
from stagein import spool
from stagein.destination.layout import Destination
from stagein.destination.lock import locked
from stagein.manifests import kinds
from stagein.staging import plan, preflight, reuse, steps
from stagein.staging.job import Job
from stagein.staging.steps import MOST_SINGLE_STEPS
from stagein.staging.sync import SyncRun
from tests.support.handmade import Handmade
from tests.support.trees import tree_of

COUNT = MOST_SINGLE_STEPS + 100


@pytest.fixture
def many(source):
    with mock.patch.object(Handmade, "save"):
        for number in range(COUNT):
            source.file(f"d{number % 3}/{number}", b"file %d" % number)
    return source.save()


@pytest.fixture
def parses(many, dest):
    """Syncs in this process, and tells whether that read the manifest's items."""

    def run(**options):
        with mock.patch.object(kinds, "read", wraps=kinds.read) as read:
            assert package.sync(many.folder, dest, no_prefect=True, **options).ok
        return read.called

    return run


def counts(result):
    return result["staged"], result["cached"]


def test_an_unchanged_manifest_is_not_parsed_again(many, sync, parses, stagein, dest):
    version = sync()["version"]
    assert not parses()
    assert not parses(expect=version, limit_rate="1M")
    for flags in (["--no-prefect"], []):
        idle = stagein("sync", many.folder, dest, "--json", *flags).json
        assert (counts(idle), idle["version"], idle["flow_run_id"]) == ((0, COUNT), version, None)
    assert "is expected" in sync("--expect", "0000", expect=4)["error"]
    assert counts(sync("--force")) == (COUNT, 0)


@pytest.mark.parametrize("note", [None, "", "[]", '{"format": 1}', '{"format": 99}'])
def test_a_lost_or_damaged_note_costs_one_plan(sync, parses, dest, note):
    sync()
    file = dest / ".stagein/idle"
    file.unlink() if note is None else file.write_text(note)
    assert [parses(), parses()] == [True, False]


def test_a_manifest_of_the_same_size_and_time_is_still_seen_to_change(many, sync, dest):
    sync()
    before = os.stat(file := many.folder / "manifest.json")
    many.file("d1/1", b"FILE 1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert counts(sync()) == (1, COUNT - 1)
    assert tree_of(dest) == many.expected


def test_damage_is_mended_though_the_manifest_is_unchanged(many, sync, stagein, dest):
    sync()
    (dest / "d1/1").unlink()
    assert counts(sync()) == (1, COUNT - 1)
    os.utime(dest / "d2/2", (1, 1))
    assert counts(sync()) == (0, COUNT)
    stagein("check", dest)
    (dest / ".stagein/records").unlink()
    assert counts(sync()) == (0, COUNT)
    stagein("check", dest)
    assert tree_of(dest) == many.expected


def test_other_options_are_planned(many, sync, parses, dest):
    assert counts(sync("--only", "d[01]/*")) == (200, 0)
    assert counts(sync("--exclude", "d2/2")) == (99, 200)
    assert not parses(exclude="d2/2")
    assert counts(sync()) == (1, COUNT - 1)
    many.drop("d0/0")
    assert sync()["left_over"] == 1
    assert sync("--prune")["pruned"] == 1
    assert tree_of(dest) == many.expected


def test_an_unchanged_folder_is_listed_but_not_planned(many, sync, dest):
    def staged():
        with mock.patch.object(plan, "select", wraps=plan.select) as select:
            result = package.sync(many.folder, dest, no_prefect=True, no_manifest=True)
        assert result.unproven == result.staged + result.cached == COUNT + 1
        return result.staged, select.called

    sync("--no-manifest")
    assert staged() == (0, False)
    (many.folder / "d1/1").chmod(0o755)
    assert staged() == (1, True)
    (many.folder / "d2/2").write_bytes(b"FILE 2")
    assert staged() == (1, True)
    (dest / "d0/0").unlink()
    assert [staged(), staged()] == [(1, True), (0, False)]


def test_an_update_puts_its_few_items_in_one_step(many, sync, dest):
    sync()
    many.file("d0/0", b"first").file("d2/299", b"last")
    with SyncRun(Job(many.folder, dest)) as run:
        assert [step.title for step in run.prepare()] == ["pull d0/0 and 1 more"]


@pytest.mark.parametrize(
    ("enough", "sizes"), [(100, [20] * 15), (10, [30] * 10), (2, [60, 120, 120])]
)
def test_batches_grow_with_the_list_up_to_a_limit(many, dest, enough, sizes):
    limits = {"BATCH_ITEMS": 20, "MOST_BATCH_ITEMS": 120, "ENOUGH_BATCHES": enough}
    with mock.patch.multiple(steps, **limits), SyncRun(Job(many.folder, dest)) as run:
        assert sorted(len(step.pending) for step in run.prepare()) == sizes


def test_a_rollback_is_not_taken_for_a_sync(many, sync, stagein, dest):
    first = sync()["version"]
    many.file("d1/1", b"new")
    sync("--keep-previous")
    stagein("rollback", dest)
    for _ in range(2):
        result = sync("--keep-previous")
        assert (result["version"], "was rolled back" in result["log"]) == (first, True)


def test_lists_on_disk_give_the_same_stage_and_update(many, sync, dest, tmp_path, monkeypatch):
    for module, name, value in [
        (spool, "MOST_IN_MEMORY", 7),
        (spool, "PAGE_VALUES", 3),
        (plan, "_SURVEYED_AT_ONCE", 11),
        (preflight, "_JUDGED_AT_ONCE", 13),
        (reuse, "_MOST_ALIKE", 2),
    ]:
        monkeypatch.setattr(module, name, value)
    for number in range(3):
        many.file(f"alike/{number}", b"alike")
    many.file("joined", b"in two parts", parts=2).tar("t.tar", {"t/a": b"member"})
    (dest / "d2").mkdir(parents=True)
    (dest / "d2/299").write_bytes(b"file 299")
    staged = package.sync(many.folder, dest, no_prefect=True)
    spared = len(b"alike") + len(b"file 299")
    assert staged.bytes_fetched == sum(e["bytes"] for e in many.manifest["files"].values()) - spared

    many.file("d1/1", b"changed").file("moved", b"file 0").drop("d0/0")
    seen = package.plan(many.folder, dest, prune=True)
    assert (seen.add, seen.replace, seen.delete) == (["moved"], ["d1/1"], ["d0/0"])
    updated = package.sync(many.folder, dest, no_prefect=True, prune=True)
    assert (updated.staged, updated.pruned, updated.bytes_fetched) == (2, 1, len(b"changed"))
    assert tree_of(dest) == many.expected
    assert seen.version == updated.version == sync(to=tmp_path / "in memory")["version"]


def test_missing_objects_are_counted_over_all_batches(many, dest, monkeypatch):
    monkeypatch.setattr(plan, "_SURVEYED_AT_ONCE", 11)
    for name in ("d0/0", "d2/299"):
        (many.folder / name).unlink()
    with pytest.raises(package.SourceError, match=r"(?s)2 objects.*d0/0.*d2/299"):
        package.sync(many.folder, dest, no_prefect=True)


def test_a_long_plan_lists_every_path_only_as_json(many, stagein, dest):
    assert f"{COUNT} items to stage" in stagein("plan", many.folder, dest).stdout
    listed = json.loads(stagein("plan", many.folder, dest, "--json").stdout)["add"]
    assert listed == sorted(many.expected)


def test_a_sync_that_waited_for_the_lock_reads_its_source_again(many, stagein, sync, dest):
    sync("--no-manifest")
    with locked(Destination.at(dest)):
        waiting = stagein.start("sync", many.folder, dest, "--no-manifest", "--no-prefect")
        assert "aiting" in waiting.stderr.readline()
        (many.folder / "later").write_bytes(b"later")
    stagein.finish(waiting)
    assert (dest / "later").read_bytes() == b"later"


def test_the_function_gives_its_changes_as_a_list(many, dest):
    assert type(package.plan(many.folder, dest).changes) is list
