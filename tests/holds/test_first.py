"""`--first`: a job starts on some items, and the rest is added under it."""

import json
import os
import subprocess
import sys
import threading

import pytest

import stagein as package
from stagein.destination.part import Part
from tests.holds.conftest import ask
from tests.support import faults, loaders
from tests.support.faulty import FileServer, S3Proxy
from tests.support.make_shards import make_shards
from tests.support.trees import CHECKOUT, tree_of

pytestmark = pytest.mark.slow


def held_files(dest):
    """All that a job on the first part can see, down to the inodes."""
    paths = [*dest.glob("[!.]*"), *dest.glob("[!.]*/**/*"), *dest.glob(".stagein/first/**/*")]
    return {p: (p.lstat().st_ino, p.lstat().st_ctime_ns) for p in paths if not p.is_dir()}


@pytest.fixture
def gate():
    opened = threading.Event()
    yield opened
    opened.set()


def test_a_job_reads_the_first_shards_while_the_rest_arrives(
    stagein, s3, dest, tmp_path, gate, stack, start_job
):
    made = make_shards("mds", tmp_path / "made", 1)
    shards = json.loads((made.source / "index.json").read_text())["shards"]
    url, first = s3.upload(made.source), ["--only", shards[1]["raw_data"]["basename"]]
    whole = package.sync(url, tmp_path / "whole", no_prefect=True)
    proxy = stack.enter_context(S3Proxy(s3.endpoint))
    proxy.script.add(faults.call(lambda: gate.wait(200)), shards[0]["zip_data"]["basename"])
    flags = ["--first", first[1], "--no-prefect", "--json", "--stall-timeout", 200]
    run = stagein.start("sync", url, dest, *flags, env=proxy.env)

    job = start_job(dest, *first)
    assert "only the first part is staged so far" in stagein("check", dest, expect=1).stderr
    assert ask(job, "echo $STAGEIN_DATA_VERSION") not in ("", whole.version)
    view, before = ask(job, "echo $STAGEIN_DATA_PATH"), held_files(dest)
    [early] = loaders.ask(("mds_ids", view))
    assert len(early) == shards[1]["samples"]
    assert run.poll() is None

    gate.set()
    done = stagein.finish(run).json
    assert job.poll() is None
    assert before.items() <= held_files(dest).items()
    assert (done["version"], done["staged"], done["cached"]) == (whole.version, len(shards), 0)
    assert done["bytes_fetched"] == whole.bytes_fetched
    assert tree_of(dest) == tree_of(tmp_path / "whole")
    assert package.check(dest, only=first[1]).path == str(dest)
    assert package.audit(dest, no_prefect=True)


def test_a_folder_of_tars_has_indexes_of_the_first_part_within_its_share(sync, dest, tmp_path):
    folder = make_shards("webdataset", tmp_path / "made", 1).source
    for manifest in folder.glob("*.json"):
        manifest.unlink()
    flags = ["--no-manifest", "--split", "1/2"]
    share = sync(*flags, url=folder, to=tmp_path / "share")
    mine = sorted(path for path in tree_of(tmp_path / "share") if path.endswith(".tar"))
    theirs = next(p for p in tree_of(folder) if p.endswith(".tar") and p not in mine)
    done = sync(*flags, "--first", mine[0], "--first", theirs, url=folder)
    assert done["version"] == share["version"]
    assert tree_of(dest) == tree_of(tmp_path / "share")
    index = dest / ".stagein/first-part/hidden/shardindex^json"
    assert [listed["url"] for listed in json.loads(index.read_text())["shardlist"]] == mine[:1]


@pytest.fixture
def first_only(sync, source):
    """The first part is published, and the rest has failed."""
    source.file("early/a", b"a").tar("t.tar", {"t/m": b"m"}).file("late", b"late")
    (source.folder / "late").write_bytes(b"LATE")
    failed = sync("--first", "early", "--first", "t.tar", expect=4)
    (source.folder / "late").write_bytes(b"late")
    return failed


def test_a_later_run_adds_the_rest_under_the_job(sync, source, dest, first_only):
    assert (first_only["staged"], first_only["failed"]) == (2, 1)
    with package.hold(dest, only="early/*", wait=0) as data:
        assert data.version == first_only["version"]
        view, before = data.path, held_files(dest)
        assert sync()["bytes_fetched"] == 4
        assert before.items() <= held_files(dest).items()
        assert tree_of(dest) == source.expected
        source.file("later", b"!")
        sync(expect=1)  # only the rest of a first part may pass a job
    sync()
    assert not os.path.lexists(view)


@pytest.mark.parametrize("changed", ["early/a", "late"])
def test_the_rest_of_another_version_waits_for_the_job(sync, source, dest, first_only, changed):
    source.file(changed, b"changed")
    with package.hold(dest, only="early", wait=0):
        assert "A job holds" in sync("--first", "early", expect=1)["error"]
        assert package.check(dest, only="early").version == first_only["version"]
    sync("--first", "early")
    assert tree_of(dest) == source.expected


def test_an_update_puts_nothing_first_so_that_the_old_version_stays_whole(sync, source, dest):
    source.file("a", b"old").file("b", b"old")
    old = sync()["version"]
    source.file("a", b"new").file("b", b"newer")
    with FileServer(source.folder) as server:
        server.script.add(faults.status(404), "b", times=float("inf"))
        assert "Nothing goes first" in sync("--first", "a", url=server.url, expect=3)["log"]
    assert package.check(dest, expect=old)


def test_a_first_that_cannot_be_meant_creates_nothing(source, dest):
    source.file("train/0", b"0").file("train/1", b"1").file("val/0", b"v")
    for options, error in [
        ({"first": "test"}, "--first 'test' matches no item"),
        ({"first": "*/0", "only": "train"}, "--only leaves out. Narrow it:\n  val/0"),
    ]:
        with pytest.raises(package.UsageError, match=error):
            package.sync(source.folder, dest, no_prefect=True, **options)
    assert not dest.exists()
    package.sync(source.folder, dest, no_prefect=True, first="train/0", only="train")
    assert package.check(dest, only="train/0")
    assert package.check(dest).receipt.origin.part == Part.of("train")


def test_the_flow_publishes_twice(stagein, prefect_server, source, dest):
    source.file("a", b"a").file("b", b"bb")
    run = stagein("sync", source.folder, dest, "--first", "a", "--json", env=prefect_server.env)
    assert "The first part is ready" in run.stderr
    assert f"`stagein hold {dest} --only " in run.stderr
    assert run.json["flow_run_id"]
    assert (run.json["staged"], run.json["bytes_fetched"]) == (2, 3)
    assert package.check(dest)


def test_after_a_crash_the_next_run_adds_the_rest_under_the_job(tmp_path):
    command = [sys.executable, "-m", "tests.holds.crash_first", tmp_path, "13"]
    assert int(subprocess.check_output(command, cwd=CHECKOUT)) > 5
