"""A page, a pointer or an error message is never staged as the data whose place it has taken."""

import json

import pytest

from stagein.impostors import impostor_for
from tests.support.faults import LFS_POINTER, LOGIN_PAGE
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import tree_of

ARTICLE = b"<html><title>Otters</title><a>Log in</a>" + b"<p>They hold hands.</p>" * 50
QUOTA_PAGE = b'<?xml version="1.0"?>\n<!-- x -->\n<html><body>Quota exceeded</body></html>'
S3_ERROR = b'<?xml version="1.0"?>\n<Error><Code>SlowDown</Code><Message>x</Message></Error>'
JSON_ERROR = b'{"error": {"code": 403, "message": "The download quota is used up"}}'
ANNEX_POINTER = b"/annex/objects/SHA256E-s9--%s.h5\n" % (b"0" * 64)
DVC_POINTER = b"outs:\n- md5: %s\n  size: 9\n  path: train.h5\n" % (b"0" * 32)
NEVER, AT_REST, ALWAYS = (False, False), (True, False), (True, True)


@pytest.mark.parametrize(
    ("name", "content", "is_data"),
    [
        ("train.h5", LOGIN_PAGE, NEVER),
        ("train.H5", ARTICLE, NEVER),
        ("a.tar.001", QUOTA_PAGE, NEVER),
        ("a.tfrecord-00001-of-00002", S3_ERROR, NEVER),
        ("a.parquet", JSON_ERROR, NEVER),
        ("a.npy", b"Too Many Requests\n", NEVER),
        ("a.jsonl", ARTICLE, NEVER),
        ("a.csv", S3_ERROR, NEVER),
        ("a.html", LFS_POINTER, NEVER),
        ("a", ANNEX_POINTER, NEVER),
        ("a.txt", b"../../.git" + ANNEX_POINTER, NEVER),
        ("train.h5", DVC_POINTER, NEVER),
        ("train.txt", LOGIN_PAGE, AT_REST),
        ("train", QUOTA_PAGE, AT_REST),
        ("train.xml", S3_ERROR, AT_REST),
        ("train.json", JSON_ERROR, AT_REST),
        ("genome.fasta", ARTICLE, AT_REST),
        ("a.html", LOGIN_PAGE, ALWAYS),
        ("a.zip.php", LOGIN_PAGE, ALWAYS),
        ("login", LOGIN_PAGE, ALWAYS),
        ("otters", ARTICLE, ALWAYS),
        ("otters.txt", ARTICLE, ALWAYS),
        ("otters.xml", ARTICLE, ALWAYS),
        ("2401.01234", ARTICLE, ALWAYS),
        ("a.xml", b"<metadata><header>Not found</header></metadata>", ALWAYS),
        ("metrics.json", b'{"error": 0.12}', ALWAYS),
        ("chat.json", b'{"message": "hello"}', ALWAYS),
        ("log.jsonl", b'{"error": "denied"}\n{"error": "denied"}\n', ALWAYS),
        ("a.txt", b"Too Many Requests\n", ALWAYS),
        ("a.bin", b"<" + noise(99), ALWAYS),
        ("a.bin", b"", ALWAYS),
        ("train.h5.dvc", DVC_POINTER, ALWAYS),
        ("spec.md", LFS_POINTER + b"is a pointer. " * 99, ALWAYS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_data_in_a_store_and_from_a_web_server(name, content, is_data):
    assert (
        tuple(not impostor_for(f"d/{name}", content, served) for served in (False, True)) == is_data
    )


@pytest.mark.parametrize("padding", [0, 9 * MIB])
def test_a_page_never_replaces_good_data(source, server, sync, dest, stagein, tmp_path, padding):
    (listed := tmp_path / "urls.txt").write_text(f"{server.url}/train.h5\n")
    (source.folder / "train.h5").write_bytes(noise(1000))
    sync(url=listed)
    (source.folder / "train.h5").write_bytes(page := LOGIN_PAGE + b" " * padding)
    error = sync(url=listed, expect=4)["error"]
    assert "train.h5 is not the data: what the source sent is an HTML page" in error
    assert tree_of(dest) == {"train.h5": sha256(noise(1000))}
    stagein("check", dest)

    assert "--allow-damage" in error
    sync("--allow-damage", url=listed)
    assert tree_of(dest) == {"train.h5": sha256(page)}


def test_a_stores_checksum_does_not_vouch_for_a_pointer(s3, sync, dest):
    s3.put(f"{(url := s3.new_url())}/train.h5", LFS_POINTER)
    assert "git lfs pull" in sync("--no-manifest", url=url, expect=4)["error"]
    assert not tree_of(dest)


def test_a_manifests_hash_does(source, sync, dest):
    source.file("train.h5", LOGIN_PAGE).file("large.h5", LOGIN_PAGE + bytes(2 * MIB), parts=2)
    sync()
    assert tree_of(dest) == source.expected


def test_a_crawl_is_data_and_only_a_server_is_doubted(source, server, sync, dest, tmp_path):
    pages = {"a.html": LOGIN_PAGE, "otters": ARTICLE, "otters.txt": ARTICLE, "b.txt": LOGIN_PAGE}
    for name, page in pages.items():
        (source.folder / name).write_bytes(page)
    sync("--no-manifest")
    assert tree_of(dest) == {name: sha256(page) for name, page in pages.items()}

    url, served = f"{server.url}/{{{','.join(pages)}}}", tmp_path / "served"
    assert sync(url=url, to=served, expect=4)["error"].startswith("b.txt is not the data")
    sync("--exclude", "b.txt", url=url, to=served)
    assert tree_of(served).keys() == pages.keys() - {"b.txt"}


@pytest.mark.parametrize("content", [JSON_ERROR, ANNEX_POINTER], ids=["json", "annex"])
def test_an_archive_that_is_none_is_refused(source, sync, dest, content):
    (source.folder / "a.tar").write_bytes(content)
    assert "a.tar" in sync("--no-manifest", "--extract", "a.tar", expect=4)["error"]
    assert not tree_of(dest)


def test_manifest_signs_no_impostor(source, server, stagein, tmp_path):
    (source.folder / "1.h5").write_bytes(noise(9))
    (source.folder / "2.h5").write_bytes(LFS_POINTER)
    file = tmp_path / "manifest.json"
    for url in (source.folder, f"{server.url}/{{1,2}}.h5"):
        assert "2.h5 is not the data" in stagein("manifest", url, "-o", file, expect=4).stderr
        assert not file.exists()
    stagein("manifest", source.folder, "-o", file, "--allow-damage")
    assert json.loads(file.read_text())["files"]["2.h5"]["sha256"] == sha256(LFS_POINTER)
    stagein("manifest", source.folder, "-o", file, expect=4)
