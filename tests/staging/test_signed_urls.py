"""A URL's signature is never shown or stored, and the rest of the URL says which object it is."""

import json
import os
from urllib.request import urlopen

import pytest

from tests.support.faulty import FileServer
from tests.support.handmade import tarball

SECRET = "hush0123"
QUERY = f"?disposition=attachment; filename=m.json&sig={SECRET}"


class ByQuery(FileServer):
    """Serves `get?id=7` from the file `7`."""

    def reply_to(self, request, handler):
        if request.name == "get":
            request.name = request.query.partition("&")[0].partition("=")[2]
        return super().reply_to(request, handler)


def twins(folder, *names):
    """Files of one size and mtime, and so of one ETag, each of which holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
        os.utime(folder / name, (1000, 1000))


def state_of(dest):
    return b"".join(file.read_bytes() for file in (dest / ".stagein").rglob("*") if file.is_file())


@pytest.mark.parametrize("chooser", ["id", "key", "design", "tokenizer"])
def test_a_list_that_asks_for_another_object_fetches_it(source, sync, dest, tmp_path, chooser):
    twins(source.folder, "7", "8")
    with ByQuery(source.folder) as server:
        for name, token, fetched in (("7", "abc", 1), ("8", "abc", 1), ("8", SECRET, 0)):
            listed = tmp_path / "urls.txt"
            listed.write_text(f"{server.url}/get?{chooser}={name}&token={token}\n  out=a\n")
            assert sync(url=listed)["bytes_fetched"] == fetched
            assert (dest / "a").read_text() == name
    assert SECRET.encode() not in state_of(dest)


def test_so_does_another_url_as_source(source, sync, dest):
    twins(source.folder, "7", "8", "v1/get", "v2/get")
    with ByQuery(source.folder) as server:
        urls = {
            "get?id=7&sig=a": "7",
            "get?id=8&sig=a": "8",
            "v1/get": "v1/get",
            "v2/get": "v2/get",
        }
        for url, content in urls.items():
            sync("--no-manifest", url=f"{server.url}/{url}")
            assert (dest / "get").read_text() == content
        assert sync("--no-manifest", url=f"{server.url}/v2/get?sig=b")["bytes_fetched"] == 0


def test_a_query_with_a_space_is_neither_stored_nor_shown(source, server, sync, dest, stagein):
    source.file("a", b"a")
    url, mirror = f"{server.url}/manifest.json{QUERY}", f"{server.url}{QUERY}"
    said = [sync("--from", mirror, url=url), stagein("history", dest, "--json").json]
    assert said[1]["versions"][0]["source"] == f"{server.url}/manifest.json"
    (dest / "a").write_bytes(b"b")
    said += [stagein("audit", dest, "--repair", "--source", url, "--no-prefect")]
    said += [stagein("manifest", url, "-o", dest.parent / "m.json", expect=2)]
    for extra in (url, f"{server.url}/a?token=my {SECRET}", f"--form=host/a{QUERY}"):
        said += [stagein("sync", url, dest, extra, expect=2)]
    for wrong in (f"{server.url}/gone.json", "s4://host/m.json", "https:/host/m.json"):
        said += [stagein("plan", wrong + QUERY, expect=None)]
        assert said[-1].code in (2, 3)
    assert SECRET not in repr(said)
    assert SECRET.encode() not in state_of(dest)


def test_prefect_gets_no_signature(source, server, dest, stagein, prefect_server):
    source.file("a", b"a")
    url, mirror = f"{server.url}/manifest.json{QUERY}", f"{server.url}{QUERY}"
    done = stagein("sync", url, dest, "--from", mirror, "--json", env=prefect_server.env)
    with urlopen(f"{prefect_server.api_url}/flow_runs/{done.json['flow_run_id']}") as answer:
        given = json.load(answer)["parameters"]
    assert (given["source"], given["mirrors"]) == (f"{server.url}/manifest.json", [server.url])
    assert SECRET not in repr(done)


@pytest.mark.parametrize("mistyped", [f"host/set{QUERY}", f"https:/host/set?t={SECRET}"])
def test_a_url_that_is_taken_for_a_path_shows_no_query(source, sync, mistyped):
    source.file("a", b"a")
    refused = sync("--from", mistyped, expect=2)
    assert "start it with https://" in refused["error"]
    assert SECRET not in repr(refused)


def test_a_signature_never_becomes_a_name(source, server, sync, dest, s3, tmp_path):
    (source.folder / "a.tar").write_bytes(tarball({"1.txt": b"one"}))
    index = {"wids_version": 1, "shardlist": [{"url": f"a.tar?sig={SECRET}", "nsamples": 1}]}
    (source.folder / "index.json").write_text(json.dumps(index))
    sync(url=f"{server.url}/index.json")
    assert (dest / "a.tar").exists()
    assert {request.query for request in server.script.requests("a.tar")} == {f"sig={SECRET}"}

    (tmp_path / "urls.txt").write_text(f"{s3.new_url()}/a.tar?X-Amz-Signature={SECRET}\n")
    refused = sync(url=tmp_path / "urls.txt", to=tmp_path / "other", expect=3)
    assert "a.tar" in refused["error"]
    assert SECRET not in repr(refused)
