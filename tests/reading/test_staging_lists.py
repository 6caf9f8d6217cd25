"""Checksum lists, URL lists, patterns and wids indexes, staged from real servers."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import stagein as api
from stagein.fleet.config import load_config
from stagein.model import PIECE_BYTES
from stagein.staging.sync import sync as run_job
from tests.shards.helpers import catalog, pairs, put, small_mds, write_mds_set
from tests.support import faults, loaders
from tests.support.command import require
from tests.support.faulty import FileServer
from tests.support.handmade import noise
from tests.support.make_shards import tar_of
from tests.support.mock_hub import MockHub
from tests.support.trees import tree_of

SECRET = "MARKED-5ecret"


@pytest.fixture
def web(source):
    with FileServer(source) as server:
        yield server


def sync(source, dest, **options):
    return api.sync(source, dest, no_prefect=True, **options)


def flip_a_byte(file, at=5):
    """As rot does, it leaves the size and the mtime."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def bytes_under(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_web_folder_is_staged_by_its_sha256sums(stagein, nginx, source, dest, tmp_path):
    files = {"a.bin": noise(3_000_000), "sub/b #1?.txt": b"b" * 9, "new\nline": b"c", "empty": b""}
    for name, content in files.items():
        put(source / name, content)
    expected = tree_of(source)
    sums = subprocess.check_output([require("sha256sum"), *files], cwd=source)
    url = nginx.serve(put(source / "SHA256SUMS", sums).parent)

    stagein("sync", url, dest, "--no-prefect")
    assert tree_of(dest) == expected

    flip_a_byte(dest / "a.bin")
    stagein("audit", dest, "--no-prefect", expect=1)
    stagein("audit", dest, "--repair", "--no-prefect")
    subprocess.run(["sha256sum", "-c", "--quiet", source / "SHA256SUMS"], cwd=dest, check=True)

    flip_a_byte(source / "a.bin")
    failed = stagein("sync", url, tmp_path / "other", "--no-prefect", expect=4)
    assert f"but the manifest says {expected['a.bin']}" in failed.stderr
    assert not tree_of(tmp_path / "other")


def as_checksums(source, url):
    subprocess.run(f"{require('md5sum')} *.tar > MD5SUMS", shell=True, cwd=source, check=True)
    return url


def as_urls(source, url):
    lines = "".join(f"{url}/t-{number}.tar?sig={SECRET}\n" for number in (0, 1))
    return put(source.parent / "urls", lines.encode())


def as_pattern(source, url):
    return f"{url}/t-{{0..1}}.tar"


def as_wids(source, url):
    shards = [{"url": f"t-{number}.tar", "nsamples": 2} for number in (0, 1)]
    put(source / "shardindex.json", json.dumps({"wids_version": 1, "shardlist": shards}).encode())
    return url


@pytest.mark.slow
@pytest.mark.parametrize(
    ("describe", "kind"),
    [(as_checksums, "checksums"), (as_urls, "urls"), (as_pattern, "urls"), (as_wids, "wids")],
)
def test_each_kind_is_planned_resumed_cached_checked_and_repaired(
    describe, kind, source, web, dest, tmp_path
):
    large = tar_of([("a.bin", noise(2 * PIECE_BYTES)), ("b.bin", b"b")])
    put(source / "t-0.tar", large)
    put(source / "t-1.tar", pairs("c", "d"))
    expected, size = tree_of(source), len(large) + len(pairs("c", "d"))
    given = describe(source, web.url)
    plan = api.plan(given, dest)
    assert (plan.kind, plan.add, plan.bytes_to_fetch) == (kind, ["t-0.tar", "t-1.tar"], size)

    def refuse_all_but_the_first_piece(request, reply):
        if not request.headers.get("range", "").startswith("bytes=0-"):
            reply.status = 403

    web.script.add(faults.Fault(after=refuse_all_but_the_first_piece), "t-0.tar", times=99)
    with pytest.raises(api.ItemsFailed) as failure:
        sync(given, dest)
    assert SECRET not in str(failure.value)
    assert not api.check(dest)
    web.script.clear()
    first = sync(given, dest)
    assert first.bytes_fetched == len(large) - PIECE_BYTES
    assert tree_of(dest).items() >= expected.items()
    assert api.check(dest, expect=first.version)
    assert [row["key"] for row in catalog(dest, "samples")] == ["a", "b", "c", "d"]
    assert (again := sync(given, dest)).cached == 2
    assert again.bytes_fetched == 0

    flip_a_byte(dest / "t-0.tar", at=1000)
    assert not api.audit(dest, no_prefect=True)
    assert api.audit(dest, repair=True, no_prefect=True).bytes_fetched == PIECE_BYTES
    assert tree_of(dest).items() >= expected.items()
    assert SECRET.encode() not in bytes_under(dest / ".stagein")

    config = put(tmp_path / "node.toml", f'root = "."\n[datasets.d]\nsource = "{given}"'.encode())
    assert run_job(load_config(config).datasets["d"].job).version == first.version


@pytest.mark.slow
def test_signed_urls_of_several_hosts_reach_child_processes_and_not_prefect(
    stagein, prefect_server, s3, source, web, dest, tmp_path
):
    for number in range(2100):
        put(source / f"{number}", b"%d" % number)
    s3.put(key := f"{s3.new_url()}/a b+c", b"signed")
    address = dict(zip(("Bucket", "Key"), key.removeprefix("s3://").split("/", 1), strict=True))
    signed = s3.client.generate_presigned_url("get_object", address)
    lines = f"{web.url}/{{0..2099}}?token={SECRET}\n{signed}\n{key}\n out=plain\n"
    env = prefect_server.env | {"PREFECT_LOCAL_STORAGE_PATH": tmp_path / "results"}

    result = stagein("sync", put(tmp_path / "urls", lines.encode()), dest, env=env)

    assert tree_of(dest) == tree_of(source) | dict.fromkeys(
        ["a b+c", "plain"], hashlib.sha256(b"signed").hexdigest()
    )
    assert {request.query for request in web.script.log} == {f"token={SECRET}"}
    home = psutil.Process(prefect_server.process.pid).environ()["PREFECT_HOME"]
    kept = b"".join(map(bytes_under, (home, tmp_path / "results", dest / ".stagein")))
    assert str(dest).encode() in bytes_under(home)
    for secret in (SECRET, signed.partition("Signature=")[2][:12]):
        assert secret.encode() not in kept + (result.stdout + result.stderr).encode()


def test_a_list_may_name_many_hosts_and_the_hub(source, web, dest, tmp_path):
    for number in range(43):
        put(source / str(number), b"%d" % number)
    logins = "".join(f"{web.url.replace('//', f'//u{n}:p@')}/{n}\n" for n in range(40))
    with MockHub() as hub:
        os.environ.update(hub.env)
        hub.commit("o/r", {f"sub/{n}": b"%d" % n for n in range(40, 44)})
        sync(put(tmp_path / "urls", f"{logins}hf://o/r/sub/{{40..42}}".encode()), dest)
    assert tree_of(dest) == tree_of(source)
    assert len({request.headers["authorization"] for request in web.script.log}) == 40


def test_an_idle_sync_asks_for_no_file_of_a_checksum_list(source, web, dest):
    put(source / "t-0.tar", pairs("a"))
    sync(as_checksums(source, web.url), dest)
    (source / "t-0.tar").unlink()
    assert sync(web.url, dest).cached == 1


def test_a_list_does_not_stand_in_for_a_manifest_that_is_gone(source, dest):
    files = {name: {"bytes": 1, "md5": hashlib.md5(b"x").hexdigest()} for name in "ab"}
    for name in files:
        put(source / name, b"x")
    put(source / "a.md5", files["a"]["md5"].encode())
    sync(put(source / "manifest.json", json.dumps({"files": files}).encode()).parent, dest)
    (source / "manifest.json").unlink()
    with pytest.raises(api.SourceError, match="Wait for the upload to end"):
        sync(source, dest, prune=True)
    assert sorted(tree_of(dest)) == ["a", "b"]
    assert sync(source / "a.md5", dest).cached == 1


def test_a_lines_mirrors_stand_in_for_a_missing_and_a_damaged_copy(source, web, dest, tmp_path):
    put(source / "bad/b", b"bad!")
    for name in "ab":
        put(tmp_path / "good" / name, name.encode() * 4)
    lines = "".join(f"{web.url}/bad/{name}\t{tmp_path}/good/{name}\n" for name in "ab")
    lines += f" checksum=sha-1={hashlib.sha1(b'bbbb').hexdigest()}"
    sync(put(tmp_path / "urls", lines.encode()), dest)
    assert tree_of(dest) == tree_of(tmp_path / "good")


def test_an_object_with_no_hash_is_trusted_only_by_its_own_tag(source, nginx, web, dest, tmp_path):
    for name in ("old", "new"):
        os.utime(put(source / name / "a", name.encode()), (1e9, 1e9))  # so they share an ETag
    url = nginx.serve(source)
    for name in ("old", "new"):
        sync(put(tmp_path / "urls", f"{url}/{name}/a?sig=1".encode()), dest)
        assert (dest / "a").read_text() == name
    assert sync(put(tmp_path / "urls", f"{url}/new/a?sig=2".encode()), dest).cached == 1

    web.script.add(faults.no_tags())
    for content in (b"one", b"two"):
        put(source / "a1", content)
        sync(f"{web.url}/a{{1..1}}", dest, replace=True)
        assert (dest / "a1").read_bytes() == content


@pytest.mark.slow
def test_a_folder_that_was_just_indexed_is_staged(stagein, source, dest, tmp_path):
    keys = [f"{number:02}" for number in range(7)]
    [samples] = loaders.ask(["write_tars", f"{source}/t-%d.tar", keys, 3])
    for worker in "01":
        write_mds_set(tmp_path / "mds" / worker, {"shard.00000.mds": small_mds([worker.encode()])})
    for folder, staged, count in ((source, dest, 7), (tmp_path / "mds", tmp_path / "staged", 2)):
        stagein("index", folder)
        sync(folder, staged)
        assert len(catalog(staged, "samples")) == count
    assert tree_of(dest) == tree_of(source)
    assert loaders.ask(["wids", dest / "shardindex.json"]) == [samples]


def test_a_wids_count_is_checked(source, web, dest):
    put(source / "t-0.tar", pairs("a", "b"))
    put(source / "t-1.tar", pairs("c"))
    with pytest.raises(api.ItemsFailed, match=r"t-1\.tar has 1 sample"):
        sync(as_wids(source, web.url), dest)


def test_a_transfer_manifest_may_give_other_digests(source, dest):
    def entry(algorithm, content):
        return {"bytes": len(content), algorithm: hashlib.new(algorithm, content).hexdigest()}

    def with_join(parts):
        files = {"a": entry("md5", b"a"), "b": entry("sha1", b"b"), "c": entry("sha512", b"c")}
        document = {"files": files, "joins": {"ab": entry("md5", b"ab") | {"parts": parts}}}
        return put(source / "manifest.json", json.dumps(document).encode())

    for name in "abc":
        put(source / name, name.encode())
    with pytest.raises(api.ItemsFailed, match=r"ab has md5 .* Every part is right"):
        sync(with_join(["b", "a"]), dest)
    sync(with_join(["a", "b"]), dest)
    proofs = {row["path"]: row["verified_by"] for row in catalog(dest, "files")}
    assert ((dest / "ab").read_text(), proofs) == ("ab", {"ab": "md5", "c": "sha512"})
