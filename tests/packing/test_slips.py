"""Ordinary mistakes, which must not destroy, misname or leak data."""

import json
import os
import shutil

import pytest

from stagein.errors import DataError, DestinationError, NotReady, UsageError
from stagein.shards import indexes
from tests.packing.folders import fill, manifest_of, packed, synced, whole_tree
from tests.support.handmade import noise, sha256
from tests.support.make_shards import mds_shard
from tests.support.trees import tree_of

FILES = {"a/big": noise(9000), "a/small": b"small", "set/member": b"member", "set/link": "member"}


@pytest.fixture
def data(tmp_path):
    return fill(tmp_path / "data", FILES | {"empty": None})


@pytest.fixture
def staged(data, tmp_path):
    packed(data, tmp_path / "source", tarred=["set"])
    synced(tmp_path / "source", tmp_path / "node/staged", mutable="a/small")
    return tmp_path / "node/staged"


def rot(file):
    """Changes a byte, and neither the size nor the time."""
    status, content = file.stat(), file.read_bytes()
    file.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.slow
def test_a_staged_folder_whose_audit_failed_is_refused(stagein, staged, out):
    rot(staged / "a/big")
    stagein("audit", staged, "--no-prefect", expect=1)
    refusal = stagein("pack", staged, out, expect=4).stderr
    assert "a/big" in refusal
    assert "audit --repair" in refusal
    assert not out.exists()


@pytest.mark.parametrize("within", [".", "..", "set"])
@pytest.mark.parametrize("tarred", [[], ["."]])
def test_rot_that_no_audit_has_found_is_refused(staged, within, tarred, out, tmp_path):
    rot(staged / "set/member")
    with pytest.raises(DataError, match="set/member is damaged"):
        packed(staged / within, out, tarred=tarred)
    assert not (out / "manifest.json").exists()
    packed(staged / within, out, tarred=tarred, ignore_receipt=True)
    with pytest.raises(DataError, match="set/member is damaged"):  # whatever the log remembers
        packed(staged / within, out, tarred=tarred)


def test_a_staged_folder_is_packed_from_its_receipt(data, staged, out, dest, tmp_path):
    (data / "a/big").rename(data / "a/moved")
    expected = packed(data, tmp_path / "source").version
    assert synced(tmp_path / "source", staged, mutable="a/small").left_over == 1
    fill(staged, {"outputs/log": b"a job's"})
    os.utime(staged / "set/member", (1, 1))
    with pytest.raises(DataError, match=r"(?s)--ignore-receipt.*--exclude:\n  outputs$"):
        packed(staged, out)
    result = packed(staged, out, exclude=["outputs"])
    assert (result.version, result.left_out) == (expected, [])
    synced(out, dest)
    assert whole_tree(dest) == whole_tree(data)

    assert packed(staged / "outputs", tmp_path / "own").written == {"log": 7}
    (staged / "a/small").write_bytes(b"a job may change this")
    assert list(packed(staged, out).written) == ["a/small"]
    (staged / "a/moved").unlink()
    with pytest.raises(DataError, match="a/moved: missing"):
        packed(staged, out)
    assert packed(staged, out, exclude=["a/moved"]).deletions.paths == ["a/moved"]
    (staged / ".stagein/journal").touch()
    with pytest.raises(NotReady, match="cut off"):
        packed(staged, out)


@pytest.mark.slow
def test_the_leftovers_of_a_format_1_destination_are_left_out(release, data, out, tmp_path, caplog):
    source, staged = tmp_path / "source", tmp_path / "staged"
    packed(fill(data, {"old/file": b"old"}), source)
    release("afd3b78")("sync", source, staged, "--no-prefect")
    (data / "a/big").unlink()
    shutil.rmtree(data / "old")
    expected = packed(data, source).version
    release("afd3b78")("sync", source, staged, "--no-prefect")
    result = packed(staged, out)
    assert (result.version, result.left_out) == (expected, ["a/big", "old"])
    assert "--ignore-receipt" in caplog.text


@pytest.fixture
def mds(tmp_path):
    config = {"format": "mds", "version": 2, "compression": None, "hashes": ["sha256"]}
    config |= {"column_names": ["x"], "column_encodings": ["bytes"], "column_sizes": [None]}
    config |= {"size_limit": 1 << 20}
    files, entries = {}, []
    for number in range(3):
        name = f"shard.{number:05}.mds"
        files[name] = shard = mds_shard(config, [b"\3\0\0\0" + noise(3, number)] * 5)
        info = {"basename": name, "bytes": len(shard), "hashes": {"sha256": sha256(shard)}}
        entries.append(config | {"samples": 5, "raw_data": info, "zip_data": None})
    index = json.dumps({"version": 2, "shards": entries}).encode()
    return fill(tmp_path / "mds", files | {"index.json": index})


@pytest.mark.slow
def test_damaged_shards_are_refused_unless_told_to_go_on(stagein, mds, out):
    (mds / "shard.00000.mds").unlink()
    os.truncate(mds / "shard.00002.mds", 50)
    refusal = stagein("pack", mds, out, expect=4).stderr
    for words in ("shard.00000.mds is missing", "shard.00002.mds has 50 bytes", "--allow-damage"):
        assert words in refusal
    assert not out.exists()
    assert len(stagein("pack", mds, out, "--allow-damage", "--json").json["warnings"]) == 2
    with pytest.raises(DataError, match="2 faults"):
        packed(mds, out)


def test_a_sound_shard_is_checked_again_only_when_it_changes(mds, out, monkeypatch):
    assert not packed(mds, out).warnings
    with monkeypatch.context() as patch:
        patch.delattr(indexes, "scan_shard")
        packed(mds, out)
    shard = mds / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(DataError, match=r"shard\.00001\.mds has the sha256"):
        packed(mds, out)


@pytest.mark.slow
def test_an_older_folder_does_not_undo_anothers_update(stagein, machine, data, out, tmp_path):
    packed(data, out)
    machine("b")
    theirs = packed(fill(shutil.copytree(data, tmp_path / "b", True), {"new": b"new"}), out)
    machine("a")
    for options in (["--dry-run"], []):
        refusal = stagein("pack", data, out, *options, expect=5).stderr
        assert "has changed since this machine last packed" in refusal
    assert manifest_of(out)["version"] == theirs.version
    assert packed(data, out, overwrite=True).deletions.paths == ["new"]

    machine("b")
    packed(data, out)  # the same data undoes nothing, and then it has seen that version
    assert packed(tmp_path / "b", out).version == theirs.version


def test_a_folder_staged_from_out_knows_which_version_it_saw(machine, data, staged, tmp_path):
    out = tmp_path / "source"
    machine("b")
    for week in range(2):
        packed(fill(staged, {f"week{week}": b"b's"}), out, ignore_receipt=True)
    machine("c")
    with pytest.raises(DestinationError, match="since this folder was staged"):
        packed(staged, out, exclude=["week*"])
    machine("a")
    synced(out, tmp_path / "fresh")
    packed(fill(tmp_path / "fresh", {"week2": b"a's"}), out, ignore_receipt=True)


def test_another_programs_manifest_needs_overwrite_and_keeps_its_objects(data, out):
    entry = {"bytes": 6, "sha256": sha256(b"theirs")}
    fill(
        out,
        {"theirs": b"theirs", "manifest.json": json.dumps({"files": {"theirs": entry}}).encode()},
    )
    with pytest.raises(DestinationError, match=r"(?s)did not write.*manifest\.json"):
        packed(data, out)
    packed(data, out, overwrite=True, keep_old=0)
    assert (out / "theirs").exists()


@pytest.mark.parametrize("tarred", [[], ["set"], ["."]])
def test_the_wrong_folder_needs_overwrite(data, tarred, out, tmp_path):
    packed(data, out, tarred=tarred)
    assert not packed(
        fill(data, {name: b"all new" for name in FILES if "link" not in name}), out
    ).warnings
    wrong = fill(tmp_path / "wrong", {"other": b"other"})
    with pytest.raises(DestinationError, match="no path in common"):
        packed(wrong, out)
    assert packed(wrong, out, overwrite=True).deletions.files == len(FILES)


@pytest.fixture
def hf_home(tmp_path):
    files = {"token": b"hf_secret", "stored_tokens": b"[a]\nhf_token = hf_secret", "xet/log": b"x"}
    files |= {".git/config": b"[core]", "hub/models--m/blobs/abc": b"weights"}
    files |= {"hub/models--m/blobs/def.incomplete": b"half"}
    files |= {"hub/models--m/snapshots/1/model.bin": "../../blobs/abc"}
    return fill(tmp_path / "home", files)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--tar", "."]])
def test_a_hugging_face_home_is_packed_without_its_secrets(stagein, hf_home, options, out, dest):
    result = stagein("pack", hf_home, out, "--exclude", "xet", "--exclude", "typo", *options)
    for words in ("credentials", "stored_tokens", ".git", "def.incomplete", "'typo' matches"):
        assert words in result.stderr
    assert not any(b"hf_secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    synced(out, dest)
    assert set(tree_of(dest)) == {"hub/models--m/blobs/abc", "hub/models--m/snapshots/1/model.bin"}


def test_data_that_only_shares_a_name_with_litter_is_packed(out, tmp_path):
    names = ["token", ".git/HEAD", "a.incomplete", "code/.env", "code/.aws/credentials"]
    data = fill(tmp_path / "data", dict.fromkeys(names, b"data"))
    assert packed(data, out).left_out == ["code/.aws", "code/.env"]
    assert packed(data, out, include=["*/.env"]).left_out == ["code/.aws"]
    assert set(manifest_of(out)["joins"] | manifest_of(out)["files"]) == set(names[:4])
    [warning] = packed(data, out, no_include=True).warnings
    assert warning.startswith("An earlier pack put credentials")
    assert warning.endswith("code/.env")


def test_links_are_followed_when_asked(hf_home, out, dest):
    snapshot = hf_home / "hub/models--m/snapshots/1"
    with pytest.raises(DataError, match="--follow-links"):
        packed(snapshot, out)
    fill(snapshot, {"blobs": "../../blobs", "innocent": str(hf_home / "token")})
    packed(snapshot, out, follow_links=True, tarred=["blobs"], exclude=["*.incomplete"])
    synced(out, dest)
    assert tree_of(dest) == dict.fromkeys(["model.bin", "blobs/abc"], sha256(b"weights"))

    for target, cause in (("absent", "is missing"), (".", "above itself"), (str(out), "to OUT")):
        fill(snapshot, {"bad": target})
        with pytest.raises(DataError, match=cause):
            packed(snapshot, out, follow_links=True)
        (snapshot / "bad").unlink()


def test_nothing_left_to_pack_is_an_error(data, out):
    with pytest.raises(UsageError, match="nothing left"):
        packed(data, out, exclude=["*"])


@pytest.mark.slow
def test_a_dry_run_tells_what_a_pack_does_and_changes_nothing(stagein, data, out):
    assert "write   a/big (9.0 kB)" in stagein("pack", data, out, "--dry-run").stdout
    assert not out.exists()
    packed(data, out, tarred=["set"])
    (data / "set/link").unlink()
    (data / "a/small").write_bytes(b"other")
    before = whole_tree(out)
    told = stagein("pack", data, out, "--dry-run", "--json").json
    assert whole_tree(out) == before
    assert (told["write"], told["delete"]) == (["a/small", "set.tar"], ["set/link"])
    assert packed(data, out).bytes_written == told["bytes_written"]
