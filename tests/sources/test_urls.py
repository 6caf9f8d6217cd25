import os

import pytest

from stagein.errors import SourceError, SourceUnavailable, UsageError
from stagein.sources import absolute_url, join_url, redact, scrub, source_errors, split_url


@pytest.mark.parametrize(
    ("url", "folder", "name"),
    [
        ("/data/m #1?.json", "/data", "m #1?.json"),
        ("m.json", ".", "m.json"),
        ("/data/", "/data", ""),
        ("..", "..", ""),
        ("file:///data/a%20b.json", "/data", "a b.json"),
        ("s3://bucket", "s3://bucket", ""),
        ("s3://bucket/a%20/b?#.json", "s3://bucket/a%20", "b?#.json"),
        ("https://host", "https://host", ""),
        ("https://host?sig=a/b", "https://host?sig=a/b", ""),
        ("https://u:p@host/d/a%20b.json?sig=a/b#top", "https://u:p@host/d?sig=a/b", "a b.json"),
        ("http://[::1]:80/d/", "http://[::1]:80/d", ""),
        ("hf://owner/repo", "hf://owner/repo", ""),
        ("hf://datasets/owner/repo@v1", "hf://datasets/owner/repo@v1", ""),
        ("hf://owner/repo@refs/pr/3/d/m.json", "hf://owner/repo@refs/pr/3/d", "m.json"),
        ("zip://d/m.json::/tmp/a.zip", "zip://d::/tmp/a.zip", "m.json"),
        ("zip://m.json::/tmp/a.zip", "zip://::/tmp/a.zip", "m.json"),
    ],
)
def test_split(url, folder, name):
    assert split_url(url) == (folder, name)


@pytest.mark.parametrize(
    ("folder", "name", "url"),
    [
        ("/data/d", "..", "/data"),
        ("s3://bucket/d/", "a b", "s3://bucket/d/a b"),
        ("s3://bucket", "..", "s3://bucket"),
        ("https://u:p@host/d?sig=1", "x/a #?%", "https://u:p@host/d/x/a%20%23%3F%25?sig=1"),
        ("https://host/d/e?sig=1", "..", "https://host/d?sig=1"),
        ("hf://owner/repo@v1/d", "..", "hf://owner/repo@v1"),
        ("hf://datasets/owner/repo", "..", "hf://datasets/owner/repo"),
    ],
)
def test_join(folder, name, url):
    assert join_url(folder, name) == url


def test_absolute_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.environ["HOME"] = "/home/someone"
    assert absolute_url("a/../b") == str(tmp_path / "b")
    assert absolute_url("~/b") == absolute_url("file:///home/someone/b") == "/home/someone/b"
    assert absolute_url("gs://bucket/x") == "gs://bucket/x"
    with pytest.raises(UsageError, match=r"^s4://host/x: the protocol s4:// is unknown"):
        absolute_url("s4://user:secret@host/x")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:secret@host:8/a@b?sig=secret#secret", "https://host:8/a@b"),
        ("https://user:se/c@ret@host/a", "https://host/a"),
        ("https://secret@host", "https://host"),
        ("https://host?mail=a@b&sig=secret", "https://host"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("zip://a::https://u:secret@h/a.zip?secret", "zip://a::https://h/a.zip"),
        ("hf://gpt2@main/a", "hf://gpt2@main/a"),
        ("/data/a@b?c#d", "/data/a@b?c#d"),
        ("https://host/a b?sig=secret", "https://host/a b"),
        ("https://host/a?sig=secret)", "https://host/a"),
        ("s3://bucket/a?X-Amz-Signature=secret", "s3://bucket/a"),
        ("s3://key:secret@bucket/a#1", "s3://bucket/a#1"),
        ("az://container/a?sv=1&sig=secret", "az://container/a"),
        ("zip://a#1::https://secret@h/a.zip#secret", "zip://a#1::https://h/a.zip"),
        ("zip://a?b::https://secret@h/a.zip?secret", "zip://a?b::https://h/a.zip"),
        ("http://h/a?x::y=secret", "http://h/a"),
        ("http://[::1]/a b?secret", "http://[::1]/a b"),
        ("ftp://me@example.com:secret@host/a", "ftp://host/a"),
        ("sftp://me@corp:secret@host:22", "sftp://host:22"),
        ("webdav://host/a?v=1&key=secret", "webdav://host/a"),
        ("webdav://host/a?auth=secret", "webdav://host/a"),
        ("https://h/m.json?disposition=attachment; filename=m.json&sig=secret", "https://h/m.json"),
        ("https://h/a?name=a b&c=secret d#e f", "https://h/a"),
        ("https://user:my secret@h/a b", "https://h/a b"),
        ("https://h:port/a?mail=a@b&sig=secret", "https://"),
        ("az://c/a?rscd=attachment; filename=a&sig=secret", "az://c/a"),
        ("simplecache::https://h/a?b=c d&e=secret", "simplecache::https://h/a"),
        ("hf://owner/repo/a?token=secret", "hf://owner/repo/a"),
        ("/home/me/https:/h/a?b=c d&sig=secret", "/home/me/https:/h/a"),
        ("s3://bucket/hf_0123456789", "s3://bucket/***"),
    ],
)
def test_redact(url, shown):
    os.environ["HF_TOKEN"] = "hf_0123456789"
    assert redact(url) == shown
    assert scrub(f"cannot open {url!r} here", url) == f"cannot open {shown!r} here"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("'http://h/a?x=secret': no, nor ftp://u:secret@h.", "'http://h/a': no, nor ftp://h."),
        ("http://h/a or ftp://u:secret@h/b?c", "http://h/a or ftp://h/b?c"),
        ("...https://u:secret@h/a?secret", "...https://h/a"),
        ("hf://a/b,s3://c,https://secret@h/a?secret", "hf://a/b,s3://c,https://h/a"),
        ("no: https://h/a?next=https://g/b&sig=secret", "no: https://h/a"),
        ("bad key hf_0123456789", "bad key ***"),
        ("at https://h/a?b=c; d=e&sig=secret: denied", "at https://h/a: denied"),
        ("at zip://a?b::https://secret@h/a.zip?secret now", "at zip://a?b::https://h/a.zip now"),
    ],
)
def test_scrub(text, shown):
    os.environ["HF_TOKEN"] = "hf_0123456789"
    assert scrub(text) == shown


@pytest.mark.parametrize(
    "url",
    [
        "s3://data/run#2",
        "s3://data/why?/lr=0.1",
        "s3://minioadmin/a#c",
        "/home/minioadmin/data",
        "gs://data/run#2",
        "s3://arn:aws:s3:eu-west-3:1:accesspoint/p/a@b",
        "abfs://container@account.example/a",
        "sftp://user@host/a",
        "sftp://user@host:22/a@b",
        "s3://data/who?author=me",
        "github://owner:repo@main/a",
        "zip://a#1::s3://data/b#2.zip",
    ],
)
def test_a_location_without_a_secret_stays_exact(url):
    os.environ["AWS_ACCESS_KEY_ID"] = "minioadmin"
    assert redact(url) == url
    assert scrub("bad key minioadmin") == "bad key ***"


@pytest.mark.parametrize(
    ("raised", "kind"),
    [
        (ConnectionResetError, SourceUnavailable),
        (TimeoutError, SourceUnavailable),
        (PermissionError, SourceError),
        (RuntimeError, SourceError),
        (ImportError, UsageError),
    ],
)
def test_errors_of_dependencies_are_translated(raised, kind):
    with pytest.raises(kind) as caught, source_errors("ftp://u:secret@host/a"):
        raise raised("failed on https://host/a?sig=secret")
    assert str(caught.value).startswith("ftp://host/a: failed on https://host/a. ")
    assert caught.value.is_transient == (kind is SourceUnavailable)
