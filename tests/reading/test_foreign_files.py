"""Other programs' JSON files beside the data, also under a manifest's usual names."""

import json
import os

import pytest

from stagein.errors import ManifestError
from stagein.manifests.locate import load
from stagein.sources import ReadPolicy
from tests.support.mock_hub import MockHub
from tests.support.trees import MANIFESTS

TRANSFER = (MANIFESTS / "transfer.json").read_text()
FOREIGN = {
    "list": '[{"id": 1}]',
    "empty list": "[]",
    "lines": '{"audio": "a.wav", "created": 1}\n{"audio": "b.wav", "created": 2}\n',
    "object": '{"name": "site"}',
    "labels": '{"files": {"a.png": "cat"}}',
    "counts": '{"total_examples": 5}',
    "key twice": '{"a": 1, "a": 2}',
}
DAMAGED = {
    "empty": "",
    "cut early": TRANSFER[:8],
    "cut late": TRANSFER[:-20],
    "comma": TRANSFER.replace('"files"', ',"files"'),
    "twice": TRANSFER + TRANSFER,
    "no hash": '{"files": {"a": {"bytes": 1}}}',
    "pointer": "version https://git-lfs.github.com/spec/v1\n",
}


@pytest.fixture
def hub():
    with MockHub() as running:
        os.environ.update(running.env)
        yield running


def read(url):
    return load(str(url), ReadPolicy(), alone=True)


@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_someone_elses_file_is_passed_over(tmp_path, hub, content):
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(ManifestError, match=r"Cannot use the manifest .*/manifest\.json"):
        read(tmp_path)
    (tmp_path / "index.json").write_text(TRANSFER)
    assert read(tmp_path).kind == "transfer"
    hub.commit("o/r", {"index.json": content.encode()})
    assert [item.path for item in read("hf://o/r").items] == ["index.json"]


@pytest.mark.parametrize("content", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_manifest_is_not_passed_over(tmp_path, hub, content):
    (tmp_path / "manifest.json").write_text(content)
    (tmp_path / "index.json").write_text(TRANSFER)
    hub.commit("o/r", {"manifest.json": content.encode()})
    for url in (tmp_path, "hf://o/r"):
        with pytest.raises(ManifestError, match=r"Cannot use the manifest .*/manifest\.json"):
            read(url)


def test_only_the_head_of_a_large_data_file_is_read(stagein, hub):
    rows = [{"created": number, "files": {"a": "b"}} for number in range(5000)]
    files = {
        "list.json": json.dumps(rows),
        "lines.json": "\n".join(map(json.dumps, rows)),
        "index.json": json.dumps({"version": "1.1", "data": rows}),
        "text.json": json.dumps({"text": "é" * 50_000}, ensure_ascii=False),
        "noise.json": "x" * 100_000,
    }
    hub.commit("datasets/o/r", {name: text.encode() for name, text in files.items()})
    assert stagein("plan", "hf://datasets/o/r", "--json").json["kind"] == "hub"
    assert {hub.cdn.script.bytes_served(name) for name in files} == {4096}


@pytest.mark.parametrize("file", sorted(MANIFESTS.glob("*.json")), ids=lambda file: file.name)
@pytest.mark.parametrize("name", ["manifest.json", "any.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_large_manifest_is_known_by_its_head(hub, file, name, encoding):
    hub.commit("o/r", {name: (file.read_text() + " " * 5000).encode(encoding)})
    assert read("hf://o/r").kind == read(file).kind
