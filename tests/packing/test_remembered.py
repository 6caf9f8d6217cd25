"""What a pack was told holds for later ones, where forgetting it would leak or drop data."""

import shutil
import threading
import time

import pytest

from stagein.errors import Cancelled, DestinationError, UsageError
from stagein.runtime.cancellation import cancel_scope
from tests.packing.folders import Meddler, fill, manifest_of, packed, synced
from tests.support.trees import tree_of

SECRET = b"for nobody's eyes"


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", {"train": b"train", "tmp/log": b"log", "private/key": SECRET})


def has_leaked(out):
    return any(SECRET in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_an_exclude_holds_until_it_is_withdrawn(stagein, request, place, machine, data, out, dest):
    url = request.getfixturevalue("s3").new_url() if place == "s3" else out
    stagein("pack", data, url, "--exclude", "private")
    machine("b")
    said = stagein("pack", fill(data, {"train": b"next week's"}), url).stdout
    synced(url, dest)
    assert set(tree_of(dest)) == {"train", "tmp/log"}
    assert "until a pack is given --no-exclude: --exclude 'private'" in said

    assert stagein("pack", data, url, "--no-exclude", "--json").json["exclude"] == []
    packed(data, url)
    synced(url, dest)
    assert tree_of(dest) == tree_of(data)


def test_another_exclude_adds_to_the_list(data, out):
    packed(data, out, exclude=["private/"])
    result = packed(data, out, exclude=["tmp"], overwrite=True)
    assert result.exclude == ["private", "tmp"]
    assert "now excluded" in result.warnings[0]
    assert packed(data, out, no_exclude=True, dry_run=True).exclude == []
    assert packed(data, out, no_exclude=True, exclude=["private"]).exclude == ["private"]
    assert not has_leaked(out)


def test_the_exclude_of_a_stopped_pack_holds(machine, data, out):
    stop = threading.Event()
    with cancel_scope(stop), pytest.raises(Cancelled):
        packed(data, out, Meddler(1, stop.set), exclude=["private"])
    machine("b")
    packed(data, out)
    assert not has_leaked(out)


def test_the_manifest_has_no_glob_but_shows_when_they_are_lost(data, out):
    packed(data, out, exclude=["private"])
    assert "private" not in (out / "manifest.json").read_text()
    shutil.rmtree(out / ".stagein")
    with pytest.raises(DestinationError, match="Give each --exclude again"):
        packed(data, out)
    assert packed(data, out, exclude=["private"]).bytes_written == 0


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 1, "exclude": "private", "included": [], "keep_old": 1}']
)
def test_damaged_options_are_never_taken_for_none(content, data, out):
    packed(data, out, exclude=["private"])
    (out / ".stagein/pack-options").write_text(content)
    with pytest.raises(DestinationError, match="pack-options is damaged"):
        packed(data, out)


@pytest.mark.parametrize(
    ("glob", "meant"), [("key", r"\*/key"), ("data/private", "private"), ("/private", "private")]
)
def test_a_glob_that_misses_by_a_slip_is_refused(monkeypatch, glob, meant, data, out):
    monkeypatch.chdir(data.parent)
    with pytest.raises(UsageError, match=f"write --exclude '{meant}'"):
        packed(data, out, exclude=[glob])
    assert packed(data, out, exclude=[str(data / "private")]).exclude == ["private"]
    assert not has_leaked(out)


def test_included_files_stay_but_the_glob_admits_no_new_ones(machine, data, out):
    packed(fill(data, {"a/.env": b"data"}), out, include=["*"])
    machine("b")
    result = packed(fill(data, {"b/.env": b"a real one"}), out)
    assert (result.deletions.files, result.left_out) == (0, ["b/.env"])
    assert result.included == ["a/.env"]


def test_a_longer_keep_old_holds_and_a_shorter_one_does_not(monkeypatch, data, out):
    day, now = 24 * 3600, time.time
    packed(data, out, keep_old=7 * day)
    packed(fill(data, {"train": b"second"}), out)
    monkeypatch.setattr(time, "time", lambda: now() + 2 * day)
    assert packed(data, out).old_bytes == len(b"train")
    assert packed(data, out, keep_old=0).old_bytes == 0
    assert packed(fill(data, {"train": b"third"}), out).old_bytes == len(b"second")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--tar", "."]])
def test_an_exclude_that_a_release_did_not_record_is_asked_for(release, options, data, out):
    release("afd3b78")("pack", data, out, "--exclude", "private", *options)
    with pytest.raises(DestinationError, match=r"(?s)--exclude once more.*(private/key|in \.)"):
        packed(fill(data, {"new": b"new"}), out)
    packed(data, out, exclude=["private"])
    packed(data, out)
    assert not has_leaked(out)
    assert manifest_of(out)["pack"] == {"format": 2, "has_exclusions": True}
