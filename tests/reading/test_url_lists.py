"""What the lines of a URL list, a brace pattern and a wids index mean."""

import hashlib
import json
import os
import pickle
import subprocess

import pytest

from stagein.errors import ManifestError, SourceError
from stagein.manifests.locate import load
from stagein.model import ShardSpec
from stagein.sources import ReadPolicy
from tests.support.command import require
from tests.support.faulty import FileServer

HOST = "https://host.invalid"
SUM = hashlib.sha256(b"x").hexdigest()


def read(url, alone=True):
    return load(str(url), ReadPolicy(), alone=alone)


def urls(manifest):
    return {item.path: item.objects[0].name.urls for item in manifest.items}


@pytest.fixture
def listed(tmp_path):
    def manifest_of(text, alone=True):
        (tmp_path / "list").write_text(text)
        return read(tmp_path / "list", alone)

    return manifest_of


def test_options_and_mirrors_are_read_as_aria2_reads_them(listed, caplog):
    manifest = listed(
        f"# shards\r\n\r\n  {HOST}/x/a%20b.tar?sig=1#top \r\n"
        f"{HOST}/get?id=2\ts3://bucket/b\n  out=sub/b.tar\n\tdir=./d\n"
        f"  checksum=sha-256={SUM.upper()}\n  header=Cookie: hush\n"
        f"/data/c\n/data/c\n"
    )
    assert urls(manifest) == {
        "a b.tar": (f"{HOST}/x/a%20b.tar?sig=1#top",),
        "d/sub/b.tar": (f"{HOST}/get?id=2", "s3://bucket/b"),
        "c": ("/data/c",),
    }
    assert [item.sha256 for item in manifest.items] == [None, SUM, None]
    assert "header= (line 8)" in caplog.text
    assert "hush" not in caplog.text


@pytest.mark.parametrize("option", ["cheksum", "sha-256", "md5", "outt"])
def test_an_option_that_was_meant_to_count_is_not_passed_over(listed, option):
    with pytest.raises(ManifestError, match=f"line 2 has {option}="):
        listed(f"{HOST}/a\n  {option}={SUM}\n")


def test_a_signature_travels_with_its_item_and_is_no_part_of_the_version(listed):
    first, second = (listed(f"https://u:hush@host.invalid/a?sig=hush{n}") for n in (1, 2))
    assert urls(pickle.loads(pickle.dumps(first))) == urls(first) != urls(second)
    assert first == second
    assert "hush" not in repr(first)
    assert listed(f"{HOST}/other/a").created != first.created


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("hush", "line 2 is not a URL"),
        (f"{HOST}/b {HOST}/c?hush", "line 2 is not a URL"),
        ("pipe:curl -s https://host/b?hush", "line 2 is not a URL"),
        ("nothing://b/c?token=hush", "line 2: .* is unknown"),
        ("https://host:port/b?hush", "line 2: .* not a valid HTTP URL"),
        (f"{HOST}/folder/?hush", "line 2: .* does not end in a file's name"),
        (f"{HOST}/..%2Fb", "line 2: .* does not end in a file's name"),
        (f"{HOST}/%2E%2E", "line 2: .* leaves the destination"),
        (" out=../b", "line 2: .* leaves the destination"),
        (" dir=/scratch", "line 2: .* leaves the destination"),
        (" dir=.stagein", "line 2: .* stagein's own folder"),
        (" out=b\n out=c", "line 3 repeats out="),
        (" checksum=adler32=0a", "line 2: the algorithm is 'adler32'"),
        (" checksum=md5=0a", "line 2: the checksum is '0a'"),
        (f"{HOST}/b/a?hush", r"\S+ \(line 1\) and \S+ \(line 2\) are both for the path 'a'"),
        (f"{HOST}/b\n dir=a", "'a' is a file, and also the folder"),
        (f"{HOST}/{{1..2}}\n out=b", "line 2 is a pattern for many files"),
        (f"{HOST}/{{1..2}}\t{HOST}/{{1..3}}", "line 2 has mirrors that expand to different"),
        (f"{HOST}/{{..,b}}/c", "line 2: .* leaves the destination"),
        (f"{HOST}/{{0..99999999999}}", "line 2 takes the expansion past 1,000,000"),
        (f"{HOST}/{{{{0..9999}}{{0..9999}},b}}", "line 2 takes the expansion past 1,000,000"),
        (f"{HOST}/{{1..1000000}}", "line 2 takes the expansion past 1,000,000"),
    ],
)
def test_a_bad_line_is_named_without_its_secret(listed, lines, cause):
    with pytest.raises(ManifestError, match=f"list: {cause}") as caught:
        listed(f"{HOST}/a\n{lines}\n")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "FILE",
        "file://FILE",
        "local://FILE",
        f"{HOST}/a\tFILE",
        "simplecache::file://FILE",
        "gs://b/{a:,b}:file://FILE",
    ],
)
def test_a_list_from_the_web_cannot_name_a_local_file(tmp_path, line):
    (tmp_path / "private").write_text("x")
    url = line.replace("FILE", str(tmp_path / "private"))
    (tmp_path / "list.txt").write_text(url)
    index = {"shardlist": [{"url": f"file://{tmp_path}/private", "nsamples": 1}]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    with FileServer(tmp_path) as server:
        for name in ("list.txt", "index.json"):
            with pytest.raises(ManifestError, match="may be a file of this machine"):
                read(f"{server.url}/{name}")


@pytest.mark.parametrize(
    "pattern", ["t-{000008..000011}.tar", "{a,b}/{9..11}", "{a,b{1..2}}{x}", "{10..1..4}", "a{,b}"]
)
def test_a_pattern_expands_as_in_bash(tmp_path, pattern):
    expanded = subprocess.check_output([require("bash"), "-c", f"echo {pattern}"], text=True)
    assert urls(read(tmp_path / pattern)) == {n: (f"{tmp_path}/{n}",) for n in expanded.split()}


def test_a_pattern_keeps_its_query_and_takes_other_characters_as_they_are(listed):
    assert urls(listed(f"{HOST}/x/{{a,b%20c}}/$\\{{1..1}}?q={{1,2}}")) == {
        "a/$\\1": (f"{HOST}/x/a/$\\1?q={{1,2}}",),
        "b c/$\\1": (f"{HOST}/x/b%20c/$\\1?q={{1,2}}",),
    }
    assert list(urls(read("https://u:hush@h{1..1}.invalid/x/a"))) == ["x/a"]


def test_a_name_that_exists_is_no_pattern(tmp_path, listed):
    (tmp_path / "a{1,2}").write_text(f"{SUM}  a\n")
    (tmp_path / "b{1,2}").mkdir()
    (tmp_path / "b{1,2}/data").touch()
    with FileServer(tmp_path) as server:
        for folder in (tmp_path, server.url):
            lines = f"{folder}/a{{1,2}}\n{folder}/c{{1,2}}"
            assert list(urls(listed(lines, alone=False))) == ["a{1,2}", "c1", "c2"]
            assert read(f"{folder}/a{{1,2}}").kind == "checksums"
        with pytest.raises(SourceError, match="No manifest"):
            read(tmp_path / "b{1,2}")
        os.rename(tmp_path / "a{1,2}", tmp_path / "b{1,2}/SHA256SUMS")
        assert read(f"{server.url}/b{{1,2}}").kind == "checksums"


def test_a_wids_index_gives_its_shards_in_order(tmp_path, listed):
    md5 = hashlib.md5(b"x").hexdigest()
    index = {
        "wids_version": 1,
        "shardlist": [{"url": "z/b.tar", "nsamples": 2, "filesize": 7, "md5sum": md5}],
        "datasets": [
            {"base": f"{HOST}/x", "shardlist": [{"url": "a.tar", "nsamples": 3}]},
            {"shardlist": [{"url": "s3://bucket/y/c.tar", "nsamples": 4}]},
        ],
    }
    manifest = listed(json.dumps(index))
    assert list(urls(manifest).items()) == [
        ("z/b.tar", (f"{tmp_path}/z/b.tar",)),
        ("a.tar", (f"{HOST}/x/a.tar",)),
        ("c.tar", ("s3://bucket/y/c.tar",)),
    ]
    first = manifest.items[0]
    assert (manifest.kind, manifest.samples, first.size) == ("wids", 9, 7)
    assert (first.shard, first.objects[0].digests) == (ShardSpec("webdataset", 2), (("md5", md5),))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"shardlist": []}, "no shards"),
        ({"wids_version": 2}, "wids_version is 2"),
        ({"shardlist": [{"url": "a"}]}, r"shardlist\[0\].nsamples is missing"),
        ({"shardlist": [{"url": "../a", "nsamples": 1}]}, r"shardlist\[0\].* leaves the dest"),
        ({"shardlist": [{"url": "a", "nsamples": 1}] * 2}, "two entries are for the path 'a'"),
        ({"wids_version": 1, "datasets": [{"source_url": "a.json"}]}, "refers to another index"),
    ],
)
def test_a_bad_wids_entry_is_named(listed, index, cause):
    with pytest.raises(ManifestError, match=cause):
        listed(json.dumps(index))
