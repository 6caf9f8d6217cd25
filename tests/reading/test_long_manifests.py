"""A manifest that is read a window at a time reads as one that is held in memory."""

import hashlib
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stagein import spool
from stagein.errors import ManifestError
from stagein.manifests import kinds, text
from stagein.manifests.context import ReadContext
from stagein.manifests.locate import digest_of, load
from stagein.manifests.version import version_keys
from stagein.sources import ReadPolicy
from tests.reading.test_manifests import ENTRY, REAL, SAVED

NAMES = ["a},", 'b}, "c', "é/\udce9", "d\\", *(f"z/{number * 37 % 60}" for number in range(60))]
FILES = {
    name: ENTRY | ({"more": {"a": {}, "b": [{}, "c"]}} if "1" in name else {}) for name in NAMES
}
LONG = {"note": {"files": {"a": {}, "b": {}}}, **REAL, "files": FILES | REAL["files"]}
SPELLINGS = [json.dumps(LONG), json.dumps(LONG, indent=1)]


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "WINDOW_BYTES", 301)
        patch.setattr(spool, "MOST_IN_MEMORY", 7)
        patch.setattr(spool, "PAGE_VALUES", 3)
        yield


def outcome(parse, content):
    try:
        return {k: dict(v.items()) if k == "files" else v for k, v in parse(content).items()}
    except (ManifestError, AttributeError) as error:
        return str(error)


def loaded(tmp_path, content, name="manifest.json"):
    (tmp_path / name).write_bytes(content)
    return load(str(tmp_path / name), ReadPolicy(), alone=True)


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("clean", SPELLINGS, ids=["one line", "indented"])
def test_each_way_of_saving_is_read_without_holding_the_entries(monkeypatch, clean, way):
    monkeypatch.setattr(text, "MAX_MANIFEST_BYTES", 4000)
    assert len(clean) > 2 * text.MAX_MANIFEST_BYTES
    assert outcome(text.read, [SAVED[way](clean)]) == LONG


@settings(max_examples=300)
@example(SPELLINGS[1], 0.340729440859106, "")  # which makes two names the same
@given(st.sampled_from(SPELLINGS), st.floats(0, 1), st.sampled_from([*'{}[],:"x\n', "", None]))
def test_damage_is_reported_at_the_same_place(clean, where, put):
    at = int(where * len(clean))
    content = (clean[:at] if put is None else clean[:at] + put + clean[at + 1 :]).encode()
    streamed, whole = outcome(text.read, [content]), outcome(text.parse, content)
    if streamed != whole and "appears twice" in whole:  # in two runs, so the reader finds it
        with pytest.raises(ManifestError, match=r"two entries|twice"):
            kinds.read(text.read([content]), ReadContext("", "", ""))
    else:
        assert streamed == whole


def test_what_stands_in_for_created_and_the_digests_keep_their_values(tmp_path):
    def sha256(value, **options):
        return hashlib.sha256(json.dumps(value, **options).encode()).hexdigest()

    document = {"files": FILES, "é": [1.5, {"b": 1, "a": 2}]}
    manifest = loaded(tmp_path, json.dumps(document).encode())
    assert manifest.created == f"sha256:{sha256(document, sort_keys=True)[:16]}"
    identities = [sha256([name, "Copy", [], ENTRY["sha256"]])[:32] for name in sorted(NAMES)]
    assert [item.identity for item in manifest.items] == identities
    check = version_keys("v", manifest.items)["version_check"]
    assert check == sha256(["v", sorted(identities)])[:32]
    said = "".join(map(json.dumps, [[None, "{}"], *([each, None] for each in identities)]))
    assert digest_of(manifest) == hashlib.sha256(said.encode()).hexdigest()[:32]

    listed = "".join(f"{ENTRY['sha256']}  {name}\r\n" for name in NAMES[4:])
    facts = [[[name, [["sha256", ENTRY["sha256"]]]] for name in sorted(NAMES[4:])], []]
    manifest = loaded(tmp_path, listed.encode("utf-16"), "SHA256SUMS")
    assert manifest.created == f"sha256:{sha256(facts)[:16]}"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("z/0", "two entries are for the path 'z/0'"), ("z", "'z' is a file, and also the folder")],
)
def test_entries_that_are_far_apart_still_collide(tmp_path, name, cause):
    content = (
        f"{json.dumps({'files': FILES | {'z.': ENTRY}})[:-2]}, {json.dumps({name: ENTRY})[1:]}}}"
    )
    with pytest.raises(ManifestError, match=cause):
        loaded(tmp_path, content.encode())


def test_the_limit_of_entries(tmp_path, monkeypatch):
    manifest = json.dumps({"files": FILES}).encode()
    listed = "".join(f"{ENTRY['sha256']}  {number}\n" for number in range(len(FILES))).encode()
    for name, content in {"manifest.json": manifest, "SHA256SUMS": listed}.items():
        monkeypatch.setattr(text, "MAX_ENTRIES", len(FILES))
        assert len(loaded(tmp_path, content, name).items) == len(FILES)
        monkeypatch.setattr(text, "MAX_ENTRIES", len(FILES) - 1)
        with pytest.raises(ManifestError, match="it has over 63 entries"):
            loaded(tmp_path, content, name)
