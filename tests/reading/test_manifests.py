"""Manifests as people save them, and manifests that are wrong."""

import copy
import json
import re
import resource

import pytest

from stagein.errors import ManifestError, SourceError
from stagein.manifests import text
from stagein.manifests.locate import load
from stagein.sources import ReadPolicy
from tests.support.trees import MANIFESTS

REAL = json.loads((MANIFESTS / "transfer.json").read_text())
JOIN = next(iter(REAL["joins"]))
ENTRY = {"bytes": 1, "sha256": "a" * 64}
SAVED = {
    "title": lambda clean: f"train/{{arxiv}}/index.json\n\n{clean}".encode(),
    "title in brackets": lambda clean: f"[manifest]\n{clean}".encode(),
    "fenced": lambda clean: f"```json\n{clean}\n```\n".encode(),
    "bom": lambda clean: clean.encode("utf-8-sig"),
    "utf-16": lambda clean: clean.encode("utf-16"),
    "utf-16 without bom": lambda clean: clean.encode("utf-16-be"),
    "crlf": lambda clean: clean.replace("\n", "\r\n").encode(),
    "no-break indent": lambda clean: clean.replace("\n ", "\n\xa0").encode(),
}


@pytest.fixture
def read(tmp_path):
    def run(content):
        file = tmp_path / "anything.txt"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return load(str(file), ReadPolicy(), alone=True)

    return run


@pytest.mark.parametrize("name", sorted(file.name for file in MANIFESTS.glob("*.json")))
def test_each_way_of_saving_reads_as_the_clean_file(read, name):
    clean = (MANIFESTS / name).read_text()
    expected = read(clean.encode())
    assert expected.items or expected.samples
    assert [way for way, save in SAVED.items() if read(save(clean)) != expected] == []


def test_loosely_written_values_read_as_the_clean_ones(read):
    loose = json.dumps(REAL | {"comment": "unknown keys are fine"})
    loose = re.sub(r'"([0-9a-f]{64})"', lambda found: f'"sha256:{found[1].upper()}"', loose)
    loose = re.sub(r'bytes": (\d+)', lambda found: f'bytes": "{int(found[1]):,}"', loose)
    assert read(loose.encode()) == read(REAL)


@pytest.mark.parametrize(
    "created",
    [
        "2026-09-18T11:10:37",
        "2026-09-18T11:10:37.000Z",
        "2026-09-18 13:10:37+02:00",
        "2026/9/18 11:10:37 UTC",
        "20260918T111037",
        " 2026-09-18_11-10-37 ",
    ],
)
def test_spellings_of_created_name_one_version(read, created):
    assert read(REAL | {"created": created}).created == "2026-09-18 11:10:37"


def changed(*keys, to):
    document = holder = copy.deepcopy(REAL)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = to
    return document


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"[{}]", "a JSON list"),
        (b'{"files": {"a": ', "cut short"),
        (b'{"files": {}} {"files": {}}', "more text follows"),
        (b'{"files": {"\xe9": 1}}', "not UTF-8"),
        (b'{"files": {"a": 1, "a": 2}}', "'a' appears twice"),
        (b"<!DOCTYPE html><style>a {}</style>", "an HTML page"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "nested over 64"),
        (b'{"a":' + b"[" * 100_000, "nested over 64"),
        (b'{"a":' + b"9" * 5000 + b"}", "thousands of digits"),
        (b'{"a": [' + b"0," * text.MAX_VALUES, "over 5,000,000 values"),
        ({"name": "package"}, "neither `files`"),
        ({"files": {}}, "names no files"),
        (changed("files", "../up", to=ENTRY), "'../up' leaves the destination"),
        (changed("files", "/etc/x", to=ENTRY), "'/etc/x' leaves the destination"),
        (changed("files", ".stagein/receipt", to=ENTRY), "stagein's own folder"),
        (changed("files", "x" * 300, to=ENTRY), "over 255 bytes"),
        (
            changed("files", "./hf_cache.tar", to=ENTRY),
            "two entries are for the path 'hf_cache.tar'",
        ),
        (changed("files", JOIN, to=ENTRY), f"two entries are for the path '{JOIN}'"),
        (changed("files", "tokenizer", to=ENTRY), "'tokenizer' is a file, and also the folder"),
        (changed("files", "hf_cache.tar", "extract_to", to=".."), "leaves the destination"),
        (changed("files", "hf_cache.tar", "sha256", to="abc"), "must be 64 hex digits"),
        (changed("files", "hf_cache.tar", "sha256", to=None), "sha256 is missing"),
        (changed("files", "hf_cache.tar", "bytes", to=-1), "['hf_cache.tar'].bytes is -1"),
        (changed("files", "hf_cache.tar", "bytes", to=True), "bytes is True"),
        (changed("joins", JOIN, "bytes", to=5), "its parts add up to 79,321,009,030"),
        (changed("joins", JOIN, "parts", to=["absent"]), "'absent', which is not in `files`"),
        (changed("part_bytes", to=7), "`part_bytes` is 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_manifest_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(ManifestError, match=re.escape(cause)):
        read(content)


@pytest.mark.parametrize("unit", [b"[],", b"[", b'{"a":'])
@pytest.mark.slow
def test_a_bomb_is_refused_under_a_cap_on_memory(stagein, tmp_path, unit):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))

    (tmp_path / "manifest.json").write_bytes(b'{"files": [' + unit * ((100 << 20) // len(unit)))
    assert "over 5,000,000 values" in stagein("plan", tmp_path, expect=2, preexec_fn=cap).stderr


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "manifest.json").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ManifestError, match="a manifest may have"):
        load(str(tmp_path), ReadPolicy())


def test_a_folders_manifest_is_the_only_json_file_that_reads_as_one(tmp_path):
    with pytest.raises(SourceError, match="No manifest is at"):
        load(str(tmp_path), ReadPolicy())
    (tmp_path / "config.json").write_text('{"files": {"a": 1}}')
    (tmp_path / "first.json").write_text(json.dumps(REAL))
    assert load(str(tmp_path), ReadPolicy()).host == "orchard-flame-20"

    (tmp_path / "second.json").write_text(json.dumps(REAL))
    with pytest.raises(ManifestError, match="several manifests"):
        load(str(tmp_path), ReadPolicy())
    (tmp_path / "index.json").write_text(json.dumps(REAL | {"host": "by name"}))
    assert load(str(tmp_path), ReadPolicy()).host == "by name"
