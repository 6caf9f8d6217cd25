"""`stagein manifest`: a transfer manifest for data where it lies."""

import hashlib
import json
import os
import time

import pytest

import stagein as api
from stagein.describe import describe
from stagein.errors import DestinationError, HashMismatch, SourceChanged, SourceError, UsageError
from stagein.sources import ReadPolicy
from tests.shards.helpers import pairs, put, small_mds, write_mds_set
from tests.support import faults
from tests.support.faulty import FileServer, S3Proxy
from tests.support.handmade import noise
from tests.support.trees import tree_of


@pytest.fixture
def source(tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    for name, content in {"a": b"aa", "sub/b": b"bbb", "empty": b""}.items():
        put(tmp_path / "source" / name, content)
    return tmp_path / "source"


@pytest.fixture
def proxy(s3):
    with S3Proxy(s3.endpoint) as running:
        os.environ.update(running.env)
        yield running


def write(source, output, **options):
    return describe(str(source), str(output), ReadPolicy(), **options)


def hashes_in(content):
    return {path: entry["sha256"] for path, entry in json.loads(content)["files"].items()}


@pytest.mark.slow
def test_its_manifest_stages_what_the_folder_does(stagein, source, tmp_path):
    put(source / "tars/0.tar", pairs("a", "b"))
    put(source / os.fsdecode(b"odd\xe9\n"), noise(9_000_000)).chmod(0o755)
    for worker in "01":
        write_mds_set(source / worker, {"shard.00000.mds": small_mds([worker.encode()])})
    file, plain, proven = (tmp_path / name for name in ("new/m.json", "plain", "proven"))

    assert f"DEST --from {source}" in stagein("manifest", source, "-o", file).stdout

    assert hashes_in(file.read_bytes()) == tree_of(source)
    version = api.sync(source, plain, no_manifest=True, no_prefect=True).version
    assert api.sync(file, proven, mirrors=source, no_prefect=True).version == version
    assert tree_of(proven) == tree_of(plain)
    assert {"index.json", "shardindex.json"} <= tree_of(proven).keys()
    assert os.access(proven / os.fsdecode(b"odd\xe9\n"), os.X_OK)


def test_a_later_run_reads_what_changed_and_never_lists_its_own_file(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    expected, file = tree_of(source), tmp_path / "link/manifest.json"
    put(source / "sub/x.tmp", b"x")

    def run(**options):
        return write(source, file, exclude=["*.tmp"], **options)

    assert (run().bytes_read, hashes_in(file.read_bytes())) == (5, expected)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"created": "2020-01-02"}))
    assert (run().bytes_read, run().created, run().data_url) == (0, "2020-01-02", None)
    assert run(force=True).bytes_read == 5

    status = (source / "a").stat()
    os.utime(put(source / "a", b"AA"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (run().bytes_read, run().created > "2021") == (2, True)
    api.sync(source, tmp_path / "dest", no_prefect=True)
    assert (tmp_path / "dest/a").read_text() == "AA"


@pytest.mark.slow
def test_a_killed_run_resumes_and_no_byte_is_read_twice(stagein, source, s3, proxy, tmp_path):
    put(source / "large", noise(20_000_000))
    url = s3.upload(source)
    arguments = "manifest", url, "-o", f"{url}/manifest.json", "--json"
    proxy.script.add(faults.stall(after=0), "a")
    process = stagein.start(*arguments)
    while sum(log.read_text().count("\n") for log in tmp_path.glob("cache/*/*")) < 3:
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    stagein.finish(process, expect=-9)

    result = stagein(*arguments).json

    assert (result["files"], result["bytes"], result["bytes_read"]) == (4, 20_000_005, 2)
    assert proxy.script.bytes_served("large") == 20_000_000
    assert hashes_in(s3.get(f"{url}/manifest.json")) == tree_of(source)
    assert stagein(*arguments).json == result | {"bytes_read": 0}


@pytest.mark.parametrize("name", ["a", "new"])
def test_a_source_that_changes_meanwhile_gets_no_manifest(source, s3, proxy, tmp_path, name):
    url = s3.upload(source)
    proxy.script.add(faults.call(lambda: s3.put(f"{url}/{name}", b"AA")), "b")
    with pytest.raises(SourceChanged):
        write(url, tmp_path / "m.json")
    assert not (tmp_path / "m.json").exists()


def test_bytes_that_miss_the_stores_checksum_are_not_vouched_for(source, s3, proxy, tmp_path):
    url = s3.upload(source)
    proxy.script.add(faults.flip_byte(), "b", times=3)
    with pytest.raises(HashMismatch, match="its store says"):
        write(url, tmp_path / "m.json")
    write(url, tmp_path / "m.json")
    assert hashes_in((tmp_path / "m.json").read_bytes()) == tree_of(source)


def test_a_mistake_costs_no_file(source, tmp_path):
    with pytest.raises(DestinationError, match="--overwrite"):
        write(source, source / "a")
    for output in (source, f"{tmp_path}/new/", "-", "https://host.invalid/m.json"):
        with pytest.raises(UsageError, match=r"names no file|cannot be written to"):
            write(source, output)
    with pytest.raises(UsageError, match="Check --exclude"):
        write(source, tmp_path / "m.json", exclude=["*"])
    assert (source / "a").read_text() == "aa"
    assert write(source, source / "a", overwrite=True).files == 2


@pytest.mark.parametrize("kind", ["pattern", "local pattern", "urls", "checksums", "web folder"])
def test_a_list_or_a_pattern_is_described_by_the_files_that_it_names(source, tmp_path, kind):
    expected = {path: sha256 for path, sha256 in tree_of(source).items() if path != "empty"}
    md5s = (f"{hashlib.md5((source / path).read_bytes()).hexdigest()} {path}" for path in expected)
    sums, file = put(source / "MD5SUMS", "\n".join(md5s).encode()), tmp_path / "m.json"
    with FileServer(source) as web:
        urls = f"{web.url}/a\n{web.url}/sub/b\n dir=sub\n"
        given = {
            "pattern": f"{web.url}/{{a,sub/b}}",
            "local pattern": f"{source}/{{a,sub/b}}",
            "urls": put(tmp_path / "urls.txt", urls.encode()),
            "checksums": sums,
            "web folder": web.url,
        }[kind]
        result = write(given, file)
        assert (result.bytes_read, hashes_in(file.read_bytes())) == (5, expected)
        assert write(given, file).bytes_read == 0
        options = {"mirrors": result.data_url, "require_hashes": True, "no_prefect": True}
        api.sync(file, tmp_path / "dest", **options)
    assert tree_of(tmp_path / "dest") == expected


def test_a_list_that_is_wrong_or_moves_gets_no_manifest(source, tmp_path):
    file = tmp_path / "m.json"
    with FileServer(source) as web:
        lists = {
            f"{web.url}/a\n{web.url}/sub/b": (UsageError, "under one folder"),
            f"{web.url}/a\n out=other": (UsageError, "under one folder"),
            f"{web.url}/gone": (SourceError, "gone"),
            f"{web.url}/a\n checksum=md5={'0' * 32}": (HashMismatch, "md5"),
        }
        for text, (error, words) in lists.items():
            with pytest.raises(error, match=words):
                write(put(tmp_path / "urls.txt", text.encode()), file)
        web.script.add(faults.call(lambda: put(source / "empty", b"full")), "b")
        with pytest.raises(SourceChanged):
            write(f"{web.url}/{{empty,sub/b}}", file)
    assert not file.exists()
