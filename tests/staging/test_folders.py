"""`--no-manifest`: a folder or a prefix as it is."""

import base64
import gzip
import math
import os
import zipfile

import pyarrow.parquet as pq
import pytest

import stagein as api
from tests.support import faults
from tests.support.faulty import S3Proxy
from tests.support.handmade import MIB, noise, sha256, tarball
from tests.support.trees import tree_of

FILES = {"a.txt": b"a", "deep/er/b c+%41#.bin": noise(9 * MIB), "empty": b""}
TREE = {path: sha256(content) for path, content in FILES.items()}


def proofs(dest):
    table = pq.read_table(dest / ".stagein/catalog/files.pq").to_pydict()
    return dict(zip(table["path"], table["verified_by"], strict=True))


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


@pytest.fixture
def folder(source):
    return write(source.folder, FILES)


@pytest.fixture
def plain_s3(s3):
    """Uploads carry no checksum unless one is asked for."""
    import boto3
    from botocore.config import Config

    if not s3.is_minio:
        pytest.skip("only MinIO keeps checksums as S3 does")
    config = Config(request_checksum_calculation="when_required")
    return boto3.client("s3", endpoint_url=s3.endpoint, config=config)


def test_it_is_never_the_default(folder, sync, dest):
    assert "--no-manifest" in sync(expect=3)["error"]
    assert not dest.exists()


def test_a_local_folder(folder, sync, dest, stagein, tmp_path):
    write(folder, {".stagein/receipt": b"{}", "deep/.stagein/x": b"x"})
    (folder / "a.txt").chmod(0o755)
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    refusal = sync("--no-manifest", expect=3)["error"]
    assert "dangling is a link to nothing" in refusal
    assert "pipe is no plain file" in refusal
    for name in ("dangling", "pipe"):
        (folder / name).unlink()
    done = sync("--no-manifest")
    assert tree_of(dest) == TREE
    assert os.access(dest / "a.txt", os.X_OK)
    assert done["unproven"] == len(FILES)
    assert set(proofs(dest).values()) == {"size+mtime"}
    assert sync("--no-manifest")["bytes_fetched"] == 0
    assert stagein("check", dest, "--json").json["version"] == done["version"]

    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path, content in FILES.items():
            archive.writestr(f"set/{path}", content)
    other = sync("--no-manifest", url=f"zip://set::{tmp_path}/set.zip", to=tmp_path / "other")
    assert other["version"] == done["version"]


def test_one_file_is_a_source_too(folder, server, sync, dest):
    sync("--no-manifest", url=f"{server.url}/a.txt")
    assert tree_of(dest) == {"a.txt": TREE["a.txt"]}
    assert "cannot be listed" in sync("--no-manifest", url=server.url, expect=3)["error"]


def test_an_empty_listing_never_prunes(folder, sync, dest):
    sync("--no-manifest")
    for path in FILES:
        (folder / path).unlink()
    assert "no file under" in sync("--no-manifest", "--prune", expect=3)["error"]
    assert tree_of(dest) == TREE


def test_what_cannot_be_meant_is_refused(folder, sync):
    assert "into itself" in sync("--no-manifest", to=folder / "out", expect=2)["error"]
    assert "--from needs" in sync("--no-manifest", "--from", folder, expect=2)["error"]
    assert "3 files" in sync("--no-manifest", "--require-hashes", expect=4)["error"]


def test_rot_is_repaired_from_the_folder(folder, sync, dest, stagein):
    sync("--no-manifest")
    with (dest / "deep/er/b c+%41#.bin").open("r+b") as file:
        file.seek(8 * MIB + 1)
        file.write(b"rot")
    assert stagein("audit", dest, "--repair", "--no-prefect", "--json").json["bytes_fetched"] == MIB
    assert tree_of(dest) == TREE


def test_a_prefix_is_only_itself_and_an_update_fetches_what_changed(s3, folder, sync, dest):
    url = s3.upload(folder)
    s3.put(f"{url}x/neighbour", b"not in the set")
    for marker in ("marked/", "deep_$folder$"):
        s3.put(f"{url}/{marker}", b"")
    sync("--no-manifest", url=url)
    assert tree_of(dest) == TREE
    s3.put(f"{url}/a.txt", b"b")
    s3.delete(f"{url}/empty")
    done = sync("--no-manifest", "--prune", url=url)
    assert (done["bytes_fetched"], done["pruned"]) == (1, 1)
    assert (dest / "a.txt").read_bytes() == b"b"


def test_each_object_is_proven_by_the_best_that_the_store_has(s3, plain_s3, sync, dest):
    url = s3.new_url()
    prefix = url.split("/", 3)[3]
    expected = {}
    for size in (1000, 2 * MIB):
        for algorithm in ("SHA256", "SHA1", "CRC32", "CRC32C", "CRC64NVME", None):
            name = f"{algorithm}-{size}"
            asked = {"ChecksumAlgorithm": algorithm} if algorithm else {}
            content = noise(size, name)
            plain_s3.put_object(Bucket=s3.bucket, Key=f"{prefix}/{name}", Body=content, **asked)
            expected[name] = (algorithm or "md5").lower()
    assert sync("--no-manifest", "--require-hashes", url=url)["unproven"] == 0
    assert proofs(dest) == expected

    for name, asked in {"parts": {}, "composite": {"ChecksumAlgorithm": "SHA256"}}.items():
        place = {"Bucket": s3.bucket, "Key": f"{prefix}/{name}"}
        place["UploadId"] = plain_s3.create_multipart_upload(**place, **asked)["UploadId"]
        sent = plain_s3.upload_part(**place, PartNumber=1, Body=noise(2 * MIB, name), **asked)
        part = {key: sent[key] for key in ("ETag", "ChecksumSHA256") if key in sent}
        plain_s3.complete_multipart_upload(
            **place, MultipartUpload={"Parts": [part | {"PartNumber": 1}]}
        )
        expected[name] = "size+etag"
    refused = sync("--no-manifest", "--require-hashes", url=url, expect=4)
    assert "2 files" in refused["error"]
    assert refused["bytes_fetched"] == 0
    assert sync("--no-manifest", url=url)["unproven"] == 2
    assert proofs(dest) == expected
    sync("--no-manifest", "--require-hashes", url=url, expect=4)


@pytest.mark.parametrize(
    ("headers", "digests"),
    [
        ({}, {"md5": "a" * 32}),
        ({"x-amz-server-side-encryption": "AES256"}, {"md5": "a" * 32}),
        ({"x-amz-server-side-encryption": "aws:kms"}, {}),
        ({"server": "some gateway"}, {}),
        ({"x-amz-checksum-crc32": base64.b64encode(b"abcd").decode()}, {"crc32": "61626364"}),
        ({"etag": '"abc-2"', "x-amz-checksum-crc32": "YWJjZA==-2"}, {}),
    ],
)
def test_an_etag_counts_only_where_it_is_an_md5(headers, digests):
    from stagein.sources.s3_checksums import digests_in

    assert dict(digests_in({"server": "AmazonS3", "etag": f'"{"a" * 32}"'} | headers)) == digests


@pytest.mark.parametrize("size", [1000, 2 * MIB])
def test_a_byte_flipped_on_the_way_is_caught(s3, plain_s3, sync, dest, size):
    s3.put(f"{(url := s3.new_url())}/a", noise(size))
    with S3Proxy(s3.endpoint) as proxy:
        env = {"AWS_ENDPOINT_URL": proxy.url}
        proxy.script.add(faults.flip_byte(7), "a", times=math.inf)
        assert "its store says" in sync("--no-manifest", url=url, env=env, expect=4)["error"]
        proxy.script.clear()
        proxy.script.add(faults.flip_byte(7), "a", times=1)
        sync("--no-manifest", url=url, env=env)
    assert tree_of(dest) == {"a": sha256(noise(size))}


@pytest.mark.parametrize("change", ["added", "replaced", "removed", "excluded"])
def test_a_folder_that_changes_meanwhile_is_not_published(s3, sync, dest, change):
    url = s3.new_url()
    for name in ("a", "slow", "logs/0"):
        s3.put(f"{url}/{name}", name.encode())
    flags = "--no-manifest", "--exclude", "logs"
    sync(*flags, url=url)
    before = tree_of(dest)
    s3.put(f"{url}/slow", b"new")
    changes = {
        "added": lambda: s3.put(f"{url}/b", b"b"),
        "replaced": lambda: s3.put(f"{url}/a", b"A"),
        "removed": lambda: s3.delete(f"{url}/a"),
        "excluded": lambda: s3.put(f"{url}/logs/1", b"1"),
    }
    with S3Proxy(s3.endpoint) as proxy:
        proxy.script.add(faults.call(changes[change]), "slow")
        code = 0 if change == "excluded" else 3
        done = sync(*flags, url=url, env={"AWS_ENDPOINT_URL": proxy.url}, expect=code)
    if code:
        assert f": {change}" in done["error"]
        assert tree_of(dest) == before
        assert sync(*flags, url=url)["bytes_fetched"] == (change != "removed")
    assert (dest / "slow").read_bytes() == b"new"


@pytest.mark.slow
def test_a_change_outside_the_part_stops_neither_a_repair_nor_a_sync_under_a_hold(
    stagein, tmp_path
):
    files = {"a": b"aaa", "x.tgz": gzip.compress(tarball({"b": b"bbb"})), "logs/1": b"1"}
    folder, dest = write(tmp_path / "folder", files), tmp_path / "held"
    options = {"no_manifest": True, "extract": ["x.tgz"], "exclude": ["logs"], "no_prefect": True}
    version, tree = api.sync(folder, dest, **options).version, tree_of(dest)
    write(folder, {"logs/2": b"2"})
    with api.hold(dest, exclude=["logs"]):
        assert api.sync(folder, dest, **options).version == version
    write(dest, {"a": b"AAA", "b": b"BBB"})
    stagein("audit", dest, "--repair", "--no-prefect")
    assert tree_of(dest) == tree

    write(folder, {"a": b"new"})
    for path in "ab":
        write(dest, {path: b"rot"})
        assert (
            "another version" in stagein("audit", dest, "--repair", "--no-prefect", expect=4).stderr
        )
        assert (dest / path).read_bytes() == b"rot"
        write(dest, {path: 3 * path.encode()})
