"""A pack is the whole of the right folder, without secrets, and it never harms that folder."""

import os

import pytest

from stagein.errors import DataError, DestinationError, UsageError
from stagein.packing import deletions
from tests.packing.folders import fill, manifest_of, packed, synced
from tests.shards.test_damage import FAULTS, LOOKALIKES
from tests.support.trees import tree_of


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", {"README.md": b"about", "train/0": b"0", "val/0": b"1"})


@pytest.mark.slow
def test_a_script_cannot_pack_the_wrong_folder(stagein, data, out, tmp_path):
    first, wrong = packed(data, out), fill(tmp_path / "wrong", {"other": b"other"})
    for options in ([], ["--dry-run"]):
        refusal = stagein("pack", wrong, out, *options, expect=5).stderr
        assert "no path in common" in refusal
        assert "--overwrite" in refusal
    assert manifest_of(out)["version"] == first.version
    assert "It deleted 3 files." in stagein("pack", wrong, out, "--overwrite").stdout


@pytest.mark.parametrize("tarred", [[], ["."]])
@pytest.mark.parametrize("readme", [b"about", b"another"])
def test_a_readme_in_common_does_not_make_it_the_right_folder(tarred, readme, data, out, tmp_path):
    packed(data, out, tarred=tarred)
    with pytest.raises(DestinationError, match="no path in common"):
        packed(fill(tmp_path / "wrong", {"README.md": readme, "other": b"other"}), out)


def test_a_folder_that_had_only_a_readme_may_grow(data, out, tmp_path):
    packed(fill(tmp_path / "early", {"README.md": b"to come"}), out)
    assert packed(data, out).deletions.files == 0


def test_a_tarball_too_large_to_read_still_tells_the_right_folder(monkeypatch, data, out, tmp_path):
    monkeypatch.setattr(deletions, "MOST_READ_BYTES", 0)
    packed(data, out, tarred=["."])
    assert not packed(fill(data, {"val/0": b"other"}), out).warnings
    with pytest.raises(DestinationError, match="no path in common"):
        packed(fill(tmp_path / "wrong", {"other": b"other"}), out)


@pytest.mark.slow
def test_a_link_to_nothing_is_refused_with_both_ways_on(stagein, data, out, dest):
    fill(data, {"train/1": "../.git/annex/objects/absent"})
    refusal = stagein("pack", data, out, expect=4).stderr
    for words in ("train/1 -> ../.git/annex", "--exclude", "--allow-partial"):
        assert words in refusal
    assert not out.exists()
    stagein("pack", data, out, "--allow-partial")
    synced(out, dest)
    assert tree_of(dest) == tree_of(data)
    assert packed(data, out, exclude=["train/1"]).deletions.paths == ["train/1"]


@pytest.mark.parametrize("tarred", [[], ["."]])
@pytest.mark.parametrize("target", ["val", "val/0", "alias/0", ".env", "link"])
def test_a_link_to_what_is_left_out_is_refused(tarred, target, data, out):
    fill(data, {".env": b"secret", "alias": "val", "link": target})
    with pytest.raises(DataError, match=f"link -> {target}"):
        packed(data, out, tarred=tarred, exclude=["val", "alias"])


@pytest.mark.parametrize("within", [".", ".."])
@pytest.mark.parametrize("ignore_receipt", [False, True])
def test_a_staged_part_is_packed_only_when_asked(within, ignore_receipt, data, out, tmp_path):
    staged = tmp_path / "node/staged"
    packed(data, tmp_path / "source")
    synced(tmp_path / "source", staged, only="train")
    with pytest.raises(DataError, match=r"--only 'train'.*--allow-partial"):
        packed(staged / within, out, ignore_receipt=ignore_receipt)
    assert packed(staged / within, out, allow_partial=True).objects == 1
    assert packed(staged / "train", tmp_path / "whole").objects == 1
    assert packed(fill(staged / "mine", {"log": b"log"}), tmp_path / "mine").objects == 1


def test_a_part_of_a_staged_subfolder_is_refused(data, out, dest, tmp_path):
    packed(fill(data, {"train/1": b"2"}), tmp_path / "source")
    synced(tmp_path / "source", dest, exclude="train/1")
    with pytest.raises(DataError, match="only a part"):
        packed(dest / "train", out)


@pytest.mark.parametrize("finding", FAULTS)
def test_shards_that_a_node_would_refuse_are_refused(finding, out, tmp_path):
    data = fill(tmp_path / "data", FAULTS[finding])
    for _ in range(2):  # the second time, the log knows the sound ones
        with pytest.raises(DataError, match=finding):
            packed(data, out)
    assert packed(data, out, allow_damage=True).warnings


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_sound_file_that_only_looks_like_a_shard_is_packed(kind, out, tmp_path):
    assert not packed(fill(tmp_path / "data", LOOKALIKES[kind]), out).warnings


def rewrite(file, content):
    status = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("tarred", [[], ["."]])
def test_a_file_rewritten_with_its_old_size_and_mtime_is_seen(tarred, data, out, dest, tmp_path):
    packed(data, out, tarred=tarred)
    rewrite(data / "train/0", b"9")
    packed(data, out)
    synced(out, dest, keep_mtimes=True)
    assert tree_of(dest) == tree_of(data)

    packed(dest, tmp_path / "again", tarred=tarred)
    rewrite(dest / "train/0", b"8")
    with pytest.raises(DataError, match="train/0 is damaged"):
        packed(dest, tmp_path / "again")
    packed(dest, tmp_path / "again", ignore_receipt=True)
    synced(tmp_path / "again", tmp_path / "last")
    assert (tmp_path / "last/train/0").read_bytes() == b"8"


@pytest.mark.parametrize("spelling", ["", "file://", "local://", "simplecache::file://"])
@pytest.mark.parametrize("name", ["data", "data/train", ".", "alias"])
def test_out_never_overlaps_the_folder(spelling, name, data, tmp_path):
    before = tree_of(data)
    fill(tmp_path, {"alias": "data"})
    with pytest.raises(UsageError, match="overlap"):
        packed(data, f"{spelling}{tmp_path / name}", overwrite=True)
    assert tree_of(data) == before


@pytest.mark.parametrize(
    ("config", "is_secret"),
    [
        (b"url = https://me:hf_secret@huggingface.co/datasets/a/b", True),
        (b"url = https://ghp_secret@github.com/a/b", True),
        (b"extraheader = AUTHORIZATION: basic c2VjcmV0", True),
        (b"url = https://me@example.org:8443/a/b\nurl = git@example.org:a/b", False),
    ],
)
def test_a_clone_is_packed_without_its_token(config, is_secret, data, out):
    result = packed(fill(data, {".git/config": config, ".git/HEAD": b"ref"}), out)
    assert result.left_out == [".git/config"] * is_secret


def test_a_followed_link_does_not_lead_into_a_folder_of_credentials(data, out, tmp_path):
    home = fill(tmp_path / "home", {".aws/credentials": b"secret", ".config/gcloud/db": b"secret"})
    fill(data, {"keys": str(home / ".aws/credentials"), "settings": str(home / ".config")})
    assert packed(data, out, follow_links=True).left_out == ["keys", "settings/gcloud"]
