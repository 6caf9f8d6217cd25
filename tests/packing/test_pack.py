import os
import random
import shutil
import subprocess
import threading

import fsspec
import pytest

from stagein.errors import Cancelled, SourceChanged
from stagein.packing import pack
from stagein.progress import Progress
from stagein.runtime.cancellation import cancel_scope
from tests.packing.folders import Meddler, fill, manifest_of, whole_tree
from tests.support.command import require
from tests.support.trees import CHECKOUT, tree_of

NOISE = random.Random(1).randbytes(250_000)


@pytest.fixture
def data(tmp_path):
    files = {
        "tokens/train.bin": NOISE,
        "tokens/empty": b"",
        "tokens/latest": "train.bin",
        "nothing/here": None,
        "models/cache/blobs/abc": NOISE[:5000],
        "models/cache/snapshots/1/weights": "../../blobs/abc",
        ".stagein/note": b"left out",
    }
    return fill(tmp_path / "data", files)


def test_sync_and_stock_tools_stage_the_same_tree_from_s3(stagein, s3, data, tmp_path):
    require("s5cmd")
    (data / "large").write_bytes(NOISE * 160)  # a part of several upload blocks
    url = s3.new_url()
    command = "pack", data, url, "--tar", "models/cache", "--part-bytes", "35M", "--json"
    first = stagein(*command).json
    assert (first["objects"], first["bytes_written"]) == (6, first["bytes"])
    assert stagein(*command).json == first | {"bytes_written": 0}

    stagein("sync", url, tmp_path / "synced", "--no-prefect")
    assert whole_tree(tmp_path / "synced") == whole_tree(data)

    path = f"{os.path.dirname(require('s5cmd'))}:{os.environ['PATH']}"
    env = os.environ | {"S3_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"], "PATH": path}
    by_hand = ["bash", CHECKOUT / "benchmarks/by_hand.sh", "s5cmd", url, tmp_path / "by-hand"]
    subprocess.run(by_hand, env=env, check=True)
    for file in (tmp_path / "by-hand").glob("manifest.json*"):  # and its piece list
        file.unlink()
    assert whole_tree(tmp_path / "by-hand") == whole_tree(data)


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_names_that_collide_or_cannot_be_keys_come_back(stagein, request, place, out, tmp_path):
    files = {
        "manifest.json": b"mine",
        "big": NOISE[:9000],
        "big.part00": b"mine too",
        "big~1.part01/inside": b"a folder",
        "set/file": NOISE[:9000],
        "set.tar": b"no tarball",
        "extras.tar": b"nor this",
        "x" * 255: NOISE[:9000],
        "caf\udce9": b"not UTF-8",
        "line\nbreak": b"",
        " a [b] *?#%41+é\\ ": b"no pattern",
        "a?versionId=1": b"no version",
        "winding": "set/../big",
    }
    data = fill(tmp_path / "data", files)
    url = request.getfixturevalue("s3").new_url() if place == "s3" else out
    stagein("pack", data, url, "--tar", "set/", "--part-bytes", 4096)
    stagein("sync", url, tmp_path / "dest", "--no-prefect")
    assert whole_tree(tmp_path / "dest") == whole_tree(data)


def test_a_copy_packs_to_the_same_hashes(stagein, data, out, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    os.utime(copy / "models/cache/blobs/abc", (1, 1))
    for folder, place in ((data, out), (copy, tmp_path / "again")):
        stagein("pack", folder, place, "--tar", "models", "--part-bytes", 4096)
    first, second = manifest_of(out), manifest_of(tmp_path / "again")
    assert first["version"] == second["version"]
    assert (first["files"], first["joins"]) == (second["files"], second["joins"])
    assert first["joins"]["models.tar"].items() >= {"extract_to": ".", "top": "models"}.items()
    assert set(tree_of(out)) == {"manifest.json", *first["files"]}


def test_an_update_writes_what_changed_and_removes_only_its_own(stagein, data, out, tmp_path):
    stagein("pack", data, out)
    (out / "theirs").write_text("kept")
    (out / "tokens/empty").write_text("damaged")
    (data / "tokens/train.bin").rename(data / "tokens/renamed")
    (data / "models/cache/blobs/abc").write_bytes(b"changed")
    result = stagein("pack", data, out, "--keep-old", 0, "--allow-partial", "--json").json
    assert (result["bytes_written"], result["deleted"]) == (len(b"changed"), 1)
    others = {"theirs", "tokens/empty"}
    assert set(tree_of(out)) == {"manifest.json", *others, *manifest_of(out)["files"]}
    stagein("sync", out, tmp_path / "dest", "--no-prefect")
    assert whole_tree(tmp_path / "dest") == whole_tree(data)


def test_a_file_and_a_folder_may_trade_places(stagein, out, tmp_path):
    stagein("pack", fill(tmp_path / "old", {"a": b"1", "b/c": b"2"}), out)
    stagein("pack", fill(tmp_path / "new", {"a/c": b"3", "b": b"4"}), out, "--overwrite")
    stagein("sync", out, tmp_path / "dest", "--no-prefect")
    assert tree_of(tmp_path / "dest") == tree_of(tmp_path / "new")


def test_a_link_in_out_never_leads_to_writing_over_the_data(stagein, data, out):
    before = tree_of(data)
    fill(out, {"tokens": "../data/tokens"})
    assert "is a link" in stagein("pack", data, out, "--overwrite", expect=5).stderr
    assert tree_of(data) == before


def test_a_stopped_run_resumes_after_its_last_whole_part(stagein, s3, tmp_path):
    data, url, stop = fill(tmp_path / "data", {"big": NOISE}), s3.new_url(), threading.Event()
    with cancel_scope(stop), pytest.raises(Cancelled):
        pack(str(data), url, Meddler(200_000, stop.set), part_bytes=100_000)
    stagein("sync", url, tmp_path / "dest", "--no-prefect", expect=3)
    resumed = stagein("pack", data, url, "--part-bytes", "100k", "--json")
    assert resumed.json["bytes_written"] == 50_000
    stagein("sync", url, tmp_path / "dest", "--no-prefect")
    assert tree_of(tmp_path / "dest") == tree_of(data)


@pytest.mark.parametrize("tarred", [[], ["d"]])
@pytest.mark.parametrize(
    ("name", "content"), [("big", NOISE[::-1]), ("big", b""), ("new", b"x")], ids=[0, 1, 2]
)
def test_a_change_during_the_run_leaves_the_old_manifest(tarred, name, content, out, tmp_path):
    data = fill(tmp_path / "data", {"d/big": NOISE})
    pack(str(data), str(out), Progress(), part_bytes=99_999)
    (data / "d/big").write_bytes(NOISE[1:])
    before = manifest_of(out)
    meddler = Meddler(100_000, lambda: (data / "d" / name).write_bytes(content))
    with pytest.raises(SourceChanged, match=r"data/d.* changed while"):
        pack(str(data), str(out), meddler, part_bytes=100_000, tarred=tarred)
    assert manifest_of(out) == before


def test_any_fsspec_url_can_be_written(data, out, stagein, tmp_path):
    pack(str(data), "memory://packed/set", Progress(), part_bytes=100_000)
    fsspec.filesystem("memory").get("/packed/set", str(out), recursive=True)
    stagein("sync", out, tmp_path / "dest", "--no-prefect")
    assert whole_tree(tmp_path / "dest") == whole_tree(data)


def test_someone_elses_object_is_replaced_only_when_asked(stagein, data, out):
    theirs = out / "tokens/train.bin"
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(NOISE[:5000])
    assert "tokens/train.bin" in stagein("pack", data, out, expect=5).stderr
    assert theirs.read_bytes() == NOISE[:5000]
    stagein("pack", data, out, "--overwrite")
    assert theirs.read_bytes() == NOISE


@pytest.mark.parametrize(
    ("files", "options", "code", "cause"),
    [
        ({"away": "/etc"}, [], 4, "away cannot be staged"),
        ({"models/away": "../.."}, ["--tar", "models"], 4, "away cannot be staged"),
        ({}, ["--tar", "tokens/train.bin"], 2, "not a folder inside"),
        ({"alias": "models"}, ["--tar", "alias/cache"], 2, "not a folder inside"),
        ({}, ["--tar", ".."], 2, "not a folder inside"),
        ({}, ["--tar", ".", "--tar", "models"], 2, "lies inside"),
        ({}, ["--part-bytes", "0"], 2, "at least 1"),
        ({}, ["--part-bytes", "1"], 2, "larger --part-bytes"),
    ],
)
def test_bad_input_fails_before_anything_is_written(
    stagein, data, out, files, options, code, cause
):
    assert cause in stagein("pack", fill(data, files), out, *options, expect=code).stderr
    assert not out.exists()


def test_bad_places_are_named(stagein, s3, data, out, tmp_path):
    assert "overlap" in stagein("pack", data, data / "out", expect=2).stderr
    assert "not a folder" in stagein("pack", tmp_path / "absent", out, expect=3).stderr
    assert "is empty" in stagein("pack", data / "nothing/here", out, expect=2).stderr
    assert "no-such-bucket" in stagein("pack", data, "s3://no-such-bucket/x", expect=3).stderr
    out.write_text("a file")
    assert str(out) in stagein("pack", data, out, expect=5).stderr
    os.mkfifo(data / "pipe")
    assert "named pipe" in stagein("pack", data, tmp_path / "other", expect=4).stderr
