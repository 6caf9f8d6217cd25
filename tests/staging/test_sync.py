"""A first stage, and what a second one leaves out."""

import bz2
import gzip
import json
import lzma
import os
import pty
import subprocess
import sys
import zipfile

import pyarrow.parquet as pq
import pytest
import zstandard

from stagein.staging.job import SyncOptions
from tests.support.handmade import MIB, Handmade, noise
from tests.support.mock_hub import MockHub
from tests.support.trees import MANIFESTS, tree_of


def counts(result):
    return result["staged"], result["cached"], result["failed"], result["bytes_fetched"]


def test_the_result_and_its_catalog_match_the_source(sync, transfer_source, dest):
    result = sync("--node", "gpu-7", url=transfer_source.source)

    assert tree_of(dest) == transfer_source.expected
    manifest = json.loads((transfer_source.source / "manifest.json").read_text())
    assert counts(result) == (10, 0, 0, sum(f["bytes"] for f in manifest["files"].values()))
    assert result["flow_run_id"] is None
    rows = pq.read_table(dest / ".stagein/catalog/files.pq").to_pylist()
    listed = {row["path"]: row["sha256"] or f"-> {row['link_target']}" for row in rows}
    assert listed == transfer_source.expected
    origins = {(row["node"], row["host"], row["created"], row["verified_by"]) for row in rows}
    assert origins == {("gpu-7", "orchard-flame-20", "2026-09-18 11:10:37", "sha256")}
    assert not (dest / ".stagein/work").exists()


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 16 * MIB + 1])
def test_files_and_joins_of_sizes_around_a_piece(sync, source, dest, size):
    source.file("plain", noise(size)).file("joined", noise(2 * size, 1), parts=2)
    sync()
    assert tree_of(dest) == source.expected


def test_tarballs_of_each_codec_whole_and_split(sync, source, dest):
    codecs = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "plain": bytes}
    for name, compress in (codecs | {"zstd": zstandard.compress}).items():
        for parts in (1, 3):
            members = {"top/a": noise(5000), "top/link": "a"}
            source.tar(f"{name}{parts}.tar", members, parts, compress, extract_to=f"{name}{parts}")
    sync()
    assert tree_of(dest) == source.expected


def test_many_small_files_go_in_batches_and_stay_items(sync, source, dest):
    for number in range(300):
        source.file(f"d{number % 7}/{number}", noise(100, number))
    (source.folder / "d5/5").write_bytes(bytes(100))
    assert counts(sync(expect=4))[:3] == (299, 0, 1)

    source.file("d5/5", noise(100, 5)).file("d6/6", b"changed").drop("d0/0")
    assert counts(sync()) == (2, 297, 0, 107)
    assert tree_of(dest) == source.expected


def test_only_what_changed_or_went_missing_is_fetched(sync, source, dest):
    source.file("a", noise(1000)).file("b", noise(2000)).tar("t.tar", {"t/x": b"x", "t/y": b"y"})
    first = sync()
    again = sync()
    assert counts(again) == (0, 3, 0, 0)
    assert again["version"] == first["version"]

    (dest / "t/x").unlink()
    assert counts(sync()) == (1, 2, 0, (source.folder / "t.tar").stat().st_size)

    source.file("b", noise(3000)).save(created="2026-02-01 00:00:00")
    updated = sync()
    assert counts(updated) == (1, 2, 0, 3000)
    assert updated["version"] != first["version"]
    assert tree_of(dest) == source.expected
    created = pq.read_table(dest / ".stagein/catalog/files.pq")["created"]
    assert set(created.to_pylist()) == {"2026-02-01 00:00:00"}


def test_the_version_depends_on_the_data_alone(sync, source, tmp_path):
    source.file("d/a", noise(100), parts=2).file("d/b", b"b")
    (tmp_path / "other").mkdir()
    other = Handmade(tmp_path / "other", host="elsewhere")
    other.tar("d.tar", {"d/a": noise(100), "d/b": b"b"})
    assert sync()["version"] == sync("--node", "n2", url=other.folder, to=tmp_path / "2")["version"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.unlink(),
        lambda file: os.truncate(file, 10),
        lambda file: file.write_bytes(bytes(1000)),
    ],
    ids=["deleted", "cut", "rewritten"],
)
def test_check_sees_a_spoiled_file_and_sync_mends_it(stagein, sync, source, dest, spoil):
    source.file("a", noise(1000)).file("b", b"b")
    sync()
    spoil(dest / "a")
    assert [p["path"] for p in stagein("check", dest, "--json", expect=1).json["problems"]] == ["a"]
    assert counts(sync()) == (1, 1, 0, 1000)
    assert tree_of(dest) == source.expected


def test_a_lost_catalog_is_written_again_without_a_fetch(stagein, sync, source, dest):
    source.file("a", b"a")
    sync()
    (dest / ".stagein/catalog/files.pq").unlink()
    stagein("check", dest, expect=1)
    assert counts(sync()) == (0, 1, 0, 0)
    stagein("check", dest)


def test_a_moved_destination_stays_ready_and_cached(stagein, sync, source, dest, tmp_path):
    source.tar("t.tar", {"t/x": b"x"})
    version = sync()["version"]
    moved = dest.rename(tmp_path / "moved")
    stagein("check", moved, "--expect", version)
    assert "not 0123" in stagein("check", moved, "--expect", "0123", expect=1).stderr
    assert counts(sync(to=moved)) == (0, 1, 0, 0)


def test_everything_is_as_readable_as_the_umask_allows(sync, source, dest):
    source.file("d/a", b"a").tar("t.tar", {"t/x": b"x"})
    sync(umask=0o022)
    assert [path for path in dest.rglob("*") if not path.stat().st_mode & 0o004] == []


def test_check_imports_nothing_heavy(sync, source, dest):
    source.file("a", b"a")
    sync()
    command = [sys.executable, "-X", "importtime", "-m", "stagein", "check", dest]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "stagein" in imported
    assert not imported & {"prefect", "pyarrow", "numpy", "fsspec", "urllib3"}


def test_check_waits_for_a_stage(stagein, sync, source, dest):
    source.file("a", b"a")
    assert "no such folder" in stagein("check", dest, "--wait", 0.1, expect=1).stderr
    waiting = stagein.start("check", dest, "--wait", 100)
    assert "Waiting" in waiting.stderr.readline()
    sync()
    stagein.finish(waiting)


def test_plan_reads_the_real_manifest_alone(stagein):
    plan = stagein("plan", MANIFESTS / "transfer.json", "--json").json
    assert plan["kind"] == "transfer"
    assert plan["bytes_to_fetch"] == 89_622_146_868
    assert plan["peak_disk_bytes"] == pytest.approx(plan["bytes_to_fetch"], rel=0.02)


def test_plan_compares_with_a_destination_and_changes_nothing(stagein, sync, source, dest):
    source.file("a", noise(10))
    assert stagein("plan", source.folder, dest, "--json").json["bytes_to_fetch"] == 10
    assert not dest.exists()
    sync()
    source.file("b", noise(7))
    assert stagein("plan", source.folder, dest, "--json").json["bytes_to_fetch"] == 7


def test_any_fsspec_url_is_a_source(sync, source, dest, tmp_path):
    source.file("a", noise(2 * MIB), parts=2)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for file in source.folder.iterdir():
            archive.write(file, f"set/{file.name}")
    sync(url=f"zip://set::file://{tmp_path}/all.zip")
    assert tree_of(dest) == source.expected


def test_a_hub_repository_without_a_manifest_is_staged_whole(sync, dest):
    files = {"config.json": b'{"files": 3}', "onnx/model.bin": noise(2 * MIB)}
    with MockHub() as hub:
        hub.commit("acme/model", files)
        sync(url="hf://acme/model", env=hub.env)
        assert {path: (dest / path).read_bytes() for path in tree_of(dest)} == files
        hub.commit("acme/model", files | {"config.json": b"{}"})
        assert counts(sync(url="hf://acme/model", env=hub.env)) == (1, 1, 0, 2)


@pytest.mark.slow
def test_a_terminal_gets_bars_and_a_pipe_gets_lines(stagein, source, dest):
    source.file("big [red]\x1b.bin", noise(20 * MIB))
    command = ("sync", source.folder, dest, "--no-prefect", "--force", "--limit-rate", "6M")
    piped = stagein(*command).stderr
    assert "of 21.0 MB" in piped
    assert "\x1b" not in piped

    ours, theirs = pty.openpty()
    process = stagein.start(*command, stderr=theirs, env={"TERM": "xterm", "COLUMNS": 120})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            shown += terminal.read(1 << 16)
    stagein.finish(process)
    assert rb"pull big [red]\x1b.bin" in shown
    assert b"MB/s" in shown
    assert b" left" in shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--min-free", "lots"], "'lots' is not a size"),
        (["--limit-rate", "0"], "above 0"),
        (["--stall-timeout", "soon"], "not a number of seconds"),
        (["--only", "nothing*"], "matches no item"),
        (["--frobnicate"], "unrecognized arguments"),
    ],
)
def test_bad_arguments_get_one_message(sync, source, dest, flags, cause):
    source.file("a", b"a")
    result = sync(*flags, expect=2)
    assert result["ok"] is False
    assert cause in result["error"]
    assert not dest.exists()


@pytest.mark.parametrize(
    ("rate", "limit"),
    [
        *((bits, 1_250_000_000) for bits in ("10Gb/s", "10 Gbit/s", "10gbit", "10Gbps")),
        *((whole, 10_000_000_000) for whole in ("10 GB/s", "10GBps", "10gb/s", "10g", "10Gb")),
        ("8Mib/s", 1 << 20),
    ],
)
def test_a_rate_that_is_spelled_in_bits_is_read_as_bits(rate, limit):
    assert SyncOptions.from_keywords(limit_rate=rate).limit_rate == limit
