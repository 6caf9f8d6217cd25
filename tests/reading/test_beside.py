"""What lies beside a manifest: files that it leaves out, and lists with further hashes."""

import gzip
import hashlib
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stagein as api
from stagein.manifests.locate import digest_of
from stagein.staging.indexing import index
from stagein.staging.job import SyncOptions
from stagein.staging.reading import read_source
from tests.reading.test_staging_lists import flip_a_byte, sync
from tests.shards.helpers import catalog, edited, mds_entry, pairs, put, small_mds, write_mds_set
from tests.support.faulty import FileServer
from tests.support.mock_hub import MockHub
from tests.support.trees import tree_of

MDS, WRONG = small_mds([b"m0", b"m1"]), b"other bytes"


def digest(content, algorithm="sha256"):
    return hashlib.new(algorithm, content).hexdigest()


def sums(file, files, algorithm="sha256"):
    lines = (f"{digest(content, algorithm)}  {name}\n" for name, content in files.items())
    return put(file, "".join(lines).encode())


def write_json(file, document):
    return put(file, json.dumps(document).encode())


def entry(content, *algorithms):
    return {"bytes": len(content)} | {name: digest(content, name) for name in algorithms}


@pytest.mark.slow
def test_files_with_no_list_are_staged_or_left_out_only_by_choice(stagein, source, tmp_path):
    for name in ("1.dat", "2.dat", "sub/3.dat"):
        put(source / name, name.encode())
    sums(source / "1.dat.sha256", {"1.dat": b"1.dat"})

    def run(name, *flags, expect=0):
        return stagein("sync", source, tmp_path / name, "--no-prefect", *flags, expect=expect)

    refusal = run("none", expect=2).stderr
    assert all(part in refusal for part in ("--no-manifest", "--exclude 2.dat", "\n  sub/3.dat"))
    assert not (tmp_path / "none").exists()
    run("all", "--no-manifest")
    assert tree_of(tmp_path / "all") == tree_of(source)
    for flags in (["--exclude", "2.dat", "--exclude", "sub"], ["--only", "1.dat"]):
        assert "warning" not in run(flags[0], *flags).stderr
        assert list(tree_of(tmp_path / flags[0])) == ["1.dat"]
        stagein("check", tmp_path / flags[0])


# Each writes a source, and returns its manifest and the name of one of its objects.


def as_sums(source):
    put(source / "a", b"data")
    return sums(source / "SHA512SUMS", {"a": b"data"}, "sha512"), "a"


def as_mds(source):
    return write_mds_set(source, {"a.mds": MDS}), "a.mds"


def as_compressed_mds(source):
    packed = put(source / "a.mds.gz", gzip.compress(MDS)).read_bytes()
    info = {"basename": "a.mds.gz", "bytes": len(packed), "hashes": {}}
    shard = mds_entry("a.mds", MDS) | {"compression": "gz", "zip_data": info}
    return write_json(source / "index.json", {"shards": [shard], "version": 2}), "a.mds.gz"


def as_wids(source):
    put(source / "a.tar", pairs("a"))
    index = {"wids_version": 1, "shardlist": [{"url": "a.tar", "nsamples": 1}]}
    return write_json(source / "shardindex.json", index), "a.tar"


def as_subset(source):
    put(source / "a.tar", pairs("a"))
    return write_json(
        source / "manifest.json", {"shards": [{"file": "a.tar", "pairs": 1}]}
    ), "a.tar"


def as_datacomp(source):
    (source / "m").mkdir()
    pq.write_table(pa.table({"uid": ["a"]}), source / "m/a.parquet")
    folder = {"metadata_dir": "m", "samples": 1, "start_index": 0, "end_index": 0}
    return write_json(source / "merged_info.json", {"shards_info": [folder]}), "m/a.parquet"


def as_transfer(source):
    put(source / "a", b"data")
    return write_json(source / "manifest.json", {"files": {"a": entry(b"data", "sha1")}}), "a"


@pytest.mark.parametrize(
    ("describe", "other"),
    [(as_sums, "b"), (as_mds, "sub/b.tar"), (as_wids, "b.tar"), (as_datacomp, "m/a.npz")],
)
def test_no_reader_stages_less_than_its_folder_holds(describe, other, source, s3, tmp_path):
    describe(source)
    for name in ("README.md", ".hidden", "SHA512SUMS.asc"):
        put(source / name, b"no data")
    sync(source, tmp_path / "whole")
    put(source / other, pairs("b"))
    for url in (source, s3.upload(source)):
        with pytest.raises(api.UsageError, match=f"1 file beyond .*:\n  {other}$") as refusal:
            sync(url, tmp_path / "whole")
    to_exclude = re.findall(r"--no-manifest --exclude (\S+)", str(refusal.value))
    sync(source, tmp_path / "all", no_manifest=True, exclude=to_exclude)
    assert tree_of(tmp_path / "all").keys() >= tree_of(source).keys()
    sync(source, tmp_path / "part", exclude=other)
    assert tree_of(tmp_path / "part") == tree_of(tmp_path / "whole")


def test_a_web_folder_is_told_of_the_list_that_has_more(source, dest, tmp_path):
    index_file, _ = as_mds(source)
    files = {"a.mds": MDS, "index.json": index_file.read_bytes(), "labels.csv": b"1"}
    put(source / "labels.csv", b"1")
    sums(source / "SHA256SUMS", files)
    with FileServer(source) as web:
        with pytest.raises(api.UsageError, match=f"give {web.url}/SHA256SUMS as SOURCE"):
            sync(web.url, dest)
        sync(f"{web.url}/SHA256SUMS", dest)
        sync(f"{web.url}/index.json", tmp_path / "shards")
    assert tree_of(dest).keys() == files.keys()
    assert tree_of(tmp_path / "shards").keys() == {"a.mds", "index.json"}


def test_an_mds_index_says_which_shards_are_its_own(source, dest):
    as_mds(source)
    put(source / "next.mds", MDS)
    sync(source, dest)
    assert tree_of(dest).keys() == {"a.mds", "index.json"}


def test_a_destination_in_the_folder_is_no_part_of_it(source):
    as_sums(source)
    sync(source, source / "copy")
    assert sync(source, source / "copy").cached == 1


@pytest.mark.slow
def test_a_wrong_byte_in_an_mds_shard_is_found_by_the_list_beside_it(stagein, nginx, source, dest):
    as_mds(source)
    sums(source / "SHA256SUMS", {"a.mds": MDS})
    flip_a_byte(source / "a.mds", -1)
    url = nginx.serve(source)
    assert f"says {digest(MDS)}" in stagein("sync", url, dest, "--no-prefect", expect=4).stderr
    assert not tree_of(dest)


KINDS = [as_sums, as_mds, as_compressed_mds, as_wids, as_subset, as_datacomp, as_transfer]


@pytest.mark.parametrize("describe", KINDS)
def test_a_list_beside_any_manifest_is_checked(describe, source, tmp_path):
    manifest, name = describe(source)
    given = source if describe is as_sums else manifest
    version = sync(given, tmp_path / "before").version
    sums(source / "MD5SUMS", {name: (source / name).read_bytes()}, "md5")
    assert sync(given, tmp_path / "right", require_hashes=True).version == version
    sums(source / "MD5SUMS", {name: WRONG}, "md5")
    with pytest.raises(api.ItemsFailed, match=f"{name} has md5"):
        sync(given, tmp_path / "wrong")


def test_a_staged_shard_that_no_hash_had_proven_is_judged_by_a_new_list(source, dest):
    as_mds(source)
    flip_a_byte(source / "a.mds", -1)
    sync(source, dest)
    put(source / "a.mds.sha256", digest(MDS).encode())
    with pytest.raises(api.ItemsFailed, match=r"a\.mds has sha256"):
        sync(source, dest)


@pytest.mark.parametrize("options", [{}, {"no_manifest": True}], ids=str)
def test_a_wids_index_that_is_not_the_manifest_gives_its_hashes(options, source, dest):
    index_file, name = as_wids(source)
    sums(source / "SHA256SUMS", {name: pairs("a")})
    sync(source, dest, **options)
    with edited(index_file) as document:
        document["shardlist"][0]["md5sum"] = digest(WRONG, "md5")
    with pytest.raises(api.ItemsFailed, match=f"{name} has md5"):
        sync(source, dest.with_name("other"), **options)


def test_an_indexed_folders_catalog_proves_its_mds_shards(source, dest):
    as_mds(source)
    index(source)
    flip_a_byte(source / "a.mds", -1)
    with pytest.raises(api.ItemsFailed, match=r"a\.mds has sha256"):
        sync(source, dest)


@pytest.mark.parametrize("name", ["index.json", "a.mds"])
def test_a_list_may_cover_the_index_and_the_raw_shards(name, source, dest):
    as_compressed_mds(source)
    sums(source / "SHA256SUMS", {name: WRONG})
    with pytest.raises(api.StageinError, match=f"{name} has sha256"):
        sync(source, dest)
    assert sync(source, dest, exclude="SHA256SUMS").ok


def test_a_folder_as_it_is_is_checked_by_the_lists_in_it(source, dest, tmp_path):
    for name in ("a", "sub/b", "c"):
        put(source / name, name.encode())
    sums(source / "a.md5", {"a": b"a"}, "md5")
    sums(source / "sub/SHA256SUMS", {"b": b"sub/b", "../outside": b"", "absent": b""})
    put(source / "c.sha256", b"\xff no list")
    sync(source, dest, no_manifest=True)
    proofs = {row["path"]: row["verified_by"] for row in catalog(dest, "files")}
    assert [proofs[name][:4] for name in ("a", "sub/b", "c")] == ["md5", "sha2", "size"]
    put(source / "sub/b", WRONG)
    with pytest.raises(api.ItemsFailed, match="sub/b has sha256"):
        sync(source, dest, no_manifest=True)
    sync(source, dest, no_manifest=True, exclude="sub/SHA256SUMS")
    assert (dest / "sub/b").read_bytes() == WRONG


def test_a_space_after_a_name_does_not_hide_its_hash(source, dest):
    _, name = as_transfer(source)
    sums(source / "SHA256SUMS", {f"{name} ": WRONG})
    with pytest.raises(api.ItemsFailed, match=f"{name} has sha256"):
        sync(source, dest)


def test_the_hash_of_a_joined_archive_is_checked(source, dest):
    put(source / "x.tar.aa", pairs("a")[:700])
    put(source / "x.tar.ab", pairs("a")[700:])
    put(source / "x.tar.sha256", digest(WRONG).encode())
    with pytest.raises(api.ItemsFailed, match=r"x\.tar has sha256"):
        sync(source, dest, no_manifest=True, extract="x.tar")


@pytest.mark.slow
def test_a_list_in_a_pack_is_of_its_own_version(stagein, source, dest, tmp_path):
    for content in (b"old", b"new"):
        put(source / "a", content)
        sums(source / "SHA256SUMS", {"a": content})
        stagein("pack", source, tmp_path / "out")
        sync(tmp_path / "out", dest)
    put(source / "a", b"rot")
    stagein("pack", source, tmp_path / "out")
    with pytest.raises(api.HashMismatch, match="add --exclude SHA256SUMS"):
        sync(tmp_path / "out", dest)
    assert (dest / "a").read_bytes() == b"new"


def test_a_list_in_a_repository_is_checked_and_fetches_nothing_again(source, dest):
    index_file, _ = as_mds(source)
    files = {"a.mds": MDS, "index.json": index_file.read_bytes()}
    with MockHub() as hub:
        os.environ.update(hub.env)
        hub.commit("o/r", files)
        sync("hf://o/r", dest)
        hub.commit("o/r", files | {"MD5SUMS": sums(source / "s", files, "md5").read_bytes()})
        assert sync("hf://o/r", dest).bytes_fetched == 0
        hub.commit("o/plain", {"a.mds": WRONG, "MD5SUMS": (source / "s").read_bytes()})
        with pytest.raises(api.ItemsFailed, match=r"a\.mds has md5"):
            sync("hf://o/plain", dest.with_name("plain"))


@pytest.mark.parametrize("wrong", ["p0", "x"])
def test_each_digest_of_an_entry_is_checked(wrong, source, dest):
    files = {name: entry(put(source / name, b"1").read_bytes(), "sha256") for name in ("p0", "p1")}
    joins = {"x": entry(b"11", "sha256") | {"parts": list(files)}}
    (files | joins)[wrong]["md5"] = digest(WRONG, "md5")
    write_json(source / "manifest.json", {"files": files, "joins": joins})
    with pytest.raises(api.ItemsFailed, match=f"{wrong} has md5"):
        sync(source, dest)


@pytest.mark.parametrize("options", [{}, {"extract": ("x.tar",)}], ids=["files", "pieces"])
def test_further_hashes_change_nothing_that_a_receipt_stores(options, source):
    pieces = {"x.tar.aa": pairs("a")[:700], "x.tar.ab": pairs("a")[700:]}
    for name, content in pieces.items():
        put(source / name, content)

    def stored():
        manifest = read_source(str(source), SyncOptions(**options))
        return manifest.created, digest_of(manifest), [item.identity for item in manifest.items]

    sums(source / "SHA1SUMS", pieces, "sha1")
    before = stored()
    sums(source / "MD5SUMS", pieces, "md5")
    assert stored() == before

    def described(*algorithms):
        files = {name: entry(content, *algorithms) for name, content in pieces.items()}
        write_json(source / "manifest.json", {"created": "2026-01-01", "files": files})
        return stored()

    assert described("sha512") == described("sha512", "sha384")
