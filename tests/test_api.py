"""What `import stagein` offers."""

import asyncio
import gc
import inspect
import os
import pkgutil
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest

import stagein as package
from stagein.api import keywords
from stagein.auditing.job import REPAIR_OPTIONS
from stagein.packing.options import PackOptions
from stagein.staging.job import SyncOptions
from tests.flows.support import eventually
from tests.packing.folders import fill
from tests.support import faults
from tests.support.faulty import FileServer
from tests.support.make_shards import make_shards
from tests.support.trees import CHECKOUT, tree_of

VAL = "nemotron_cc_v2d1_hq_dqa/nemotron_rs_val.bin"


def test_importing_it_loads_nothing_else():
    code = "import sys; before = {*sys.modules}; import stagein; print(*{*sys.modules} - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["stagein"]


def test_every_offered_name_exists():
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_dir_lists_the_offered_names_and_no_others():
    assert [name for name in dir(package) if not name.startswith("__")] == package.__all__
    assert {"sync", "pack", "index", "manifest"} <= set(package.__all__)


def test_no_module_can_take_the_place_of_a_function():
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & {*dir(package)}


def test_the_typed_keywords_are_the_options():
    def names(options):
        return {option.name for option in fields(options)}

    def typed(declared):
        return declared.__optional_keys__ - {"cancel", "progress"}

    of_audit = names(package.AuditJob) - {"dest", "options"} | set(REPAIR_OPTIONS)
    assert typed(keywords.SyncKeywords) == names(SyncOptions) | {"no_prefect"}
    assert typed(keywords.AuditKeywords) == of_audit | {"no_prefect", "report"}
    assert typed(keywords.PackKeywords) == names(PackOptions)


CALLS = """
import pathlib, threading, stagein
stagein.sync("a", pathlib.Path("b"), min_free="50G", only=["x"], cancel=threading.Event()).version
stagein.plan("a", wait="2h", mirrors=pathlib.Path("c"), progress=print)
stagein.audit("b", repair=True, report="audit.html", progress=False)
stagein.pack("a", "b", tarred="small", part_bytes=1000).bytes_written + stagein.index("b").samples
stagein.sync("a", "b", prun=True)  # wrong
stagein.plan("a", prune="yes")  # wrong
stagein.audit("b", prune=True)  # wrong
stagein.pack("a", "b", keep_old=[1])  # wrong
stagein.manifest("a", "b").filez  # wrong
stagein.synk  # wrong
async def main() -> None:
    (await stagein.run_async(stagein.sync, "a", "b", prune=True)).staged
    await stagein.run_async(stagein.sync, "a", "b", prune="yes")  # wrong
"""


@pytest.mark.slow
def test_a_type_checker_tells_right_calls_from_wrong_ones():
    command = sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", CALLS
    said = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False).stdout
    refused = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    wrong = {number for number, line in enumerate(CALLS.split("\n"), 1) if "# wrong" in line}
    assert refused == wrong, said


def assert_is_printed(result, printed):
    assert {key: getattr(result, key) for key in printed} == printed


def test_pack_gives_what_its_command_prints(stagein, tmp_path):
    data = fill(tmp_path / "data", {"big": bytes(range(250)) * 10, "set/a": b"a", "a.tmp": b"t"})
    out = tmp_path / "out"
    first = package.pack(data, out, part_bytes="1k", tarred="set", exclude="*.tmp", keep_old="2h")
    assert (first.exclude, first.write[0], first.bytes) == (["*.tmp"], "big", first.bytes_written)
    assert package.sync(out, tmp_path / "dest", no_prefect=True).version == first.version
    assert set(tree_of(tmp_path / "dest")) == {"big", "set/a"}

    (data / "big").unlink()
    printed = stagein("pack", data, out, "--dry-run", "--keep-old", 0, "--json").json
    assert (printed["delete"], printed["objects_removed"]) == (["big"], 3)
    printed.pop("created")  # of the version that it would write
    assert_is_printed(package.pack(data, out, dry_run=True, keep_old=0), printed)
    with pytest.raises(package.UsageError, match="no option tar"):
        package.pack(data, out, tar="set")


def test_index_and_manifest_give_what_their_commands_print(stagein, tmp_path):
    source, file = make_shards("mds", tmp_path / "shards", 1).source, tmp_path / "list.json"
    assert package.index(source).samples
    assert_is_printed(package.index(source), stagein("index", source, "--json").json)

    data = fill(tmp_path / "data", {"a": b"abc", "a.tmp": b"t"})
    assert package.manifest(data, file, exclude="*.tmp", limit_rate="1G").bytes_read == 3
    printed = stagein("manifest", data, "-o", file, "--exclude", "*.tmp", "--force", "--json").json
    assert_is_printed(package.manifest(data, file, exclude=["*.tmp"], force=True), printed)


PUBLISHING = """
import sys, stagein
from tests.support.process_state import noting_changes

shards, out = sys.argv[1:]
with noting_changes(changed := {}):
    stagein.index(shards, progress=str)
    stagein.pack(shards, out, progress=str)
    stagein.manifest(shards, f"{out}.json", progress=str)
print(changed)
"""


@pytest.mark.slow
def test_pack_index_and_manifest_leave_the_process_as_it_was(tmp_path):
    shards = make_shards("mds", tmp_path / "shards", 1).source
    command = sys.executable, "-c", PUBLISHING, shards, tmp_path / "out"
    assert subprocess.check_output(command, cwd=CHECKOUT, text=True) == "{}\n"


@pytest.fixture
def web(transfer_source):
    with FileServer(transfer_source.source) as server:
        yield server


@pytest.fixture
def stall(web):
    """Keeps a sync from the web from ending, until its `times` is 0."""
    return web.script.add(faults.stall(), VAL, times=float("inf"))


PATIENT = {"no_prefect": True, "stall_timeout": 600}


def test_another_thread_watches_and_cancels(web, stall, transfer_source, tmp_path):
    dest, stop, seen = tmp_path / "dest", threading.Event(), []
    with ThreadPoolExecutor() as pool:
        call = pool.submit(
            package.sync, web.url, dest, cancel=stop, progress=seen.append, **PATIENT
        )
        try:
            bar = eventually(lambda: next((bar for bar in seen if bar.done), None))
        finally:
            stop.set()
    assert isinstance(call.exception(), package.Cancelled)
    assert bar.done < bar.total
    assert str(bar).startswith(f"{bar.title}: ")

    stall.times, unused = 0, threading.Event()
    assert package.sync(web.url, dest, cancel=unused, **PATIENT).cached
    assert tree_of(dest) == transfer_source.expected
    assert not unused.is_set()


@pytest.mark.parametrize(
    "name", ["sync", "plan", "audit", "pack", "index", "manifest", "check", "hold", "rollback"]
)
def test_a_call_that_is_cancelled_already_does_nothing(name, tmp_path):
    data, stop = fill(tmp_path / "data", {"a": b"a"}), threading.Event()
    paths = [data, tmp_path / "out"] if name in ("sync", "pack", "manifest") else [data]
    stop.set()
    for cancel, error in (stop, package.Cancelled), (asyncio.Event(), package.UsageError):
        with pytest.raises(error), getattr(package, name)(*paths, cancel=cancel):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "a"]


def test_a_cancelled_task_ends_after_its_call(web, stall, transfer_source, tmp_path):
    dest, seen, ended = tmp_path / "dest", [], []

    def stage():
        try:
            return package.sync(web.url, dest, progress=seen.append, **PATIENT)
        except package.Cancelled as error:
            ended.append(error)
            raise

    async def main():
        task = asyncio.create_task(package.run_async(stage))
        while not any(bar.done for bar in seen):
            await asyncio.sleep(0.05)
        while task.cancel():  # however often it is asked
            await asyncio.sleep(0.01)
        assert task.cancelled()
        assert ended
        stall.times = 0
        assert (await package.run_async(package.sync, web.url, dest, **PATIENT)).cached
        with pytest.raises(package.NotReady):
            await package.run_async(package.history, tmp_path / "nowhere")

    asyncio.run(main())
    assert tree_of(dest) == transfer_source.expected


@pytest.fixture
def drawn(monkeypatch):
    """What a notebook's cell has been told to show, through the little that is used of IPython."""
    drawn = []

    def display(bundle, *, raw, display_id=None):
        drawn.append(bundle["text/html"])
        return types.SimpleNamespace(update=display)

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    return drawn


def test_a_notebook_shows_bars_while_a_call_lasts(drawn, web, stall, tmp_path):
    package.plan(web.url, progress=False)
    assert not drawn
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(package.sync, web.url, tmp_path / "dest", cancel=stop, **PATIENT)
        try:
            eventually(lambda: any(VAL in html and "<progress max=" in html for html in drawn))
        finally:
            stop.set()
    assert drawn[-1] == ""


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
