"""What `import stagein` offers."""

import gc
import inspect
import os
import subprocess
import sys
import threading
from dataclasses import fields

import pytest

import stagein as package
from stagein.staging.job import SyncOptions
from tests.support.make_shards import make_shards
from tests.support.trees import tree_of

VAL = "nemotron_cc_v2d1_hq_dqa/nemotron_rs_val.bin"


def test_importing_it_loads_nothing_else():
    code = "import sys; before = {*sys.modules}; import stagein; print(*{*sys.modules} - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["stagein"]


def test_every_offered_name_exists():
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_results_have_the_json_keys_as_attributes(stagein, transfer_source, tmp_path):
    source, dest = transfer_source.source, tmp_path / "dest"
    planned = package.plan(source, dest, min_free="1M")
    assert package.sync(source, dest, no_prefect=True).bytes_fetched == planned.bytes_to_fetch
    assert tree_of(dest) == transfer_source.expected
    for name, arguments, options in (
        ("plan", (source, dest), {}),
        ("sync", (source, dest), {"no_prefect": True}),
        ("check", (dest,), {}),
        ("audit", (dest,), {"no_prefect": True}),
    ):
        printed = stagein(name, *arguments, *["--no-prefect"] * len(options), "--json").json
        result = getattr(package, name)(*arguments, **options)
        found = {key: getattr(result, key) for key in printed}
        stable = {key for key, value in printed.items() if isinstance(value, str | int | None)}
        assert {key: found[key] for key in stable} == {key: printed[key] for key in stable}


def test_failures_are_raised_and_findings_are_false(transfer_source, tmp_path):
    source, dest = transfer_source.source, tmp_path / "dest"
    assert not package.check(dest)
    with pytest.raises(package.SourceError):
        package.sync(tmp_path / "nowhere", dest, no_prefect=True)
    with pytest.raises(package.UsageError, match="no option prun"):
        package.sync(source, dest, prun=True)
    package.sync(source, dest, no_prefect=True)

    (dest / VAL).unlink()
    report = package.audit(dest, no_prefect=True, report=tmp_path / "audit.html")
    assert not report
    assert [found.path for found in report.problems] == [VAL]
    assert VAL in (tmp_path / "audit.html").read_text()
    (source / VAL).write_bytes(bytes((source / VAL).stat().st_size))
    with pytest.raises(package.ItemsFailed) as raised:
        package.sync(source, dest, no_prefect=True)
    assert (raised.value.result.failed, raised.value.result.cached) == (1, 9)


@pytest.mark.parametrize("kind", ["transfer", "mds", "webdataset", "small files"])
def test_calls_leave_no_thread_or_open_file_behind(kind, s3, transfer_source, tmp_path, request):
    source = tmp_path / "small"
    if kind == "small files":
        source.mkdir()
        for number in range(100):
            (source / str(number)).write_text(str(number))
    else:
        source = (transfer_source if kind == "transfer" else make_shards(kind, source, 1)).source
    options = {"no_prefect": True, "no_manifest": kind == "small files"}

    def use(url, dest):
        package.plan(url, dest, **options)
        package.sync(url, dest, **options)
        assert package.audit(dest, no_prefect=True)
        package.remove(dest)

    url = s3.upload(source)
    use(url, tmp_path / "first")  # which starts what a library keeps for good
    gc.disable()  # a quiet program may not collect for hours
    request.addfinalizer(gc.enable)
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    for place in (url, source):
        use(place, tmp_path / "again")
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_hold_keeps_an_update_back(transfer_source, tmp_path):
    source, dest = transfer_source.source, tmp_path / "dest"
    with pytest.raises(package.NotReady), package.hold(dest, wait=0):
        pass
    version = package.sync(source, dest, no_prefect=True).version
    with package.hold(dest, expect=version) as data:
        assert data.version == version
        with pytest.raises(package.Held):
            package.sync(source, dest, no_prefect=True, force=True)
    assert package.sync(source, dest, no_prefect=True, force=True).ok


@pytest.mark.slow
def test_the_flow_takes_every_option_of_sync():
    from stagein.flows.stage import stage

    taken = inspect.signature(stage.fn).parameters
    assert set(taken) == {"source", "dest", *(option.name for option in fields(SyncOptions))}
    defaults = {name: one.default for name, one in taken.items() if one.default is not one.empty}
    assert SyncOptions.from_keywords(**defaults) == SyncOptions()
