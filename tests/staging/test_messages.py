"""`plan`, `sync`, `check` and `hold` say which file, and why."""

import shutil
import threading

import pytest

from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.handmade import Handmade

pytestmark = pytest.mark.slow


def test_plan_lists_all_that_sync_then_does(stagein, sync, source, dest):
    for name in ("kept", "changed", "lost", "dropped", "edited"):
        source.file(name, name.encode())
    source.tar("t.tar", {"t/a": b"a", "t/b": b"b"})
    sync()
    (dest / "lost").unlink()
    (dest / "edited").write_bytes(b"someone's now")
    shutil.rmtree(source.folder)
    source.folder.mkdir()
    Handmade(source.folder).file("kept", b"kept").file("changed", b"!").file("lost", b"lost").file(
        "new", b"n"
    )

    assert "would set aside 3 files" in stagein("plan", source.folder, dest).stdout
    plan = stagein("plan", source.folder, dest, "--prune", "--json").json
    assert (plan["add"], plan["replace"]) == (["new"], ["changed", "lost"])
    assert sorted(plan["delete"]) == ["dropped", "t/a", "t/b"]
    shown = stagein("plan", source.folder, dest, "--prune").stdout
    assert "3 items to stage, 1 cached, 3 files to delete" in shown
    assert all(name in shown.partition("Delete:")[2] for name in plan["delete"])

    before = {
        path for path in dest.rglob("[!.]*") if path.is_file() and ".stagein" not in path.parts
    }
    reasons = {change["path"]: change["reason"] for change in sync("--prune")["changes"]}
    assert reasons == {"changed": "changed at the source", "lost": "missing", "new": "new"}
    assert {str(path.relative_to(dest)) for path in before if not path.exists()} == {
        *plan["delete"],
        "edited",
    }


def test_check_says_who_is_staging_and_where_the_data_is(stagein, source, server, dest):
    source.file("sub/first", b"x" * 1000).file("second", b"y" * 3000)
    go = threading.Event()
    server.script.add(faults.call(lambda: go.wait(60)), "second")
    first = stagein.start("sync", server.url, dest, "--no-prefect")
    eventually(lambda: "1.0 kB of 4.0 kB" in stagein("check", dest, expect=1).stderr)
    assert f"process {first.pid} on" in stagein("check", dest, expect=1).stderr
    first.kill()
    first.wait()
    go.set()
    assert "a sync was cut off" in stagein("check", dest, expect=1).stderr

    stagein("sync", server.url, dest, "--no-prefect")
    assert f"inside the staged folder {dest};" in stagein("check", dest / "sub", expect=1).stderr
    assert "but in dest below it" in stagein("check", dest.parent, expect=1).stderr


def test_hold_says_why_it_waits_and_takes_a_prefix(stagein, sync, source, dest):
    source.file("a", b"a")
    version, mistyped = sync()["version"], dest.with_name("dset")
    job = stagein.start("hold", mistyped, "--expect", version[:6], "--", "true")
    assert f"no such folder; did you mean {dest}?" in job.stderr.readline()
    (dest / "a").rename(dest / "aside")
    dest.rename(mistyped)
    assert "a: missing" in job.stderr.readline()
    (mistyped / "aside").rename(mistyped / "a")
    stagein.finish(job)
    for wrong in (version[:3], version[1:], ""):
        stagein("check", mistyped, "--expect", wrong, expect=1)
