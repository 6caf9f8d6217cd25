"""Proof by parts and by pieces, in the run's own process and in its children."""

import json
import os
import shutil
import subprocess
import time

import psutil
import pyarrow.parquet as pq
import pytest

from stagein import machine
from stagein.model import PIECE_BYTES
from stagein.packing import pack
from stagein.progress import Progress
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.command import WITH_CHILDREN, has_ended
from tests.support.handmade import noise, sha256
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow
PIECES = 14
CONTENT = noise(PIECES * PIECE_BYTES - 1000)
PART_BYTES = 36_000_001  # so that parts share pieces
EXPECTED = {"big": sha256(CONTENT)}


@pytest.fixture(scope="module")
def packed_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    (folder / "data").mkdir()
    (folder / "data/big").write_bytes(CONTENT)
    version = pack(
        str(folder / "data"), str(folder / "out"), Progress(), part_bytes=PART_BYTES
    ).version
    yield folder / "out", version
    shutil.rmtree(folder)


@pytest.fixture
def version(packed_once, source):
    """The source is a pack of one file in four parts."""
    shutil.copytree(packed_once[0], source.folder, dirs_exist_ok=True)
    return packed_once[1]


@pytest.fixture(params=["alone", "with children"])
def children(request, monkeypatch):
    if request.param == "with children":
        if machine.cores() < 2:
            pytest.skip("one core starts no child")
        monkeypatch.setenv(*WITH_CHILDREN)
    return request.param == "with children"


def verified_by(dest):
    rows = pq.read_table(dest / ".stagein/catalog/files.pq").to_pylist()
    return {row["verified_by"] for row in rows if row["verified_by"] != "generated"}


def flip(file, offset):
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, offset)
        os.pwrite(opened.fileno(), bytes([byte[0] ^ 1]), offset)


def edit(source, change):
    manifest = json.loads((source.folder / "manifest.json").read_text())
    change(manifest)
    (source.folder / "manifest.json").write_text(json.dumps(manifest))


def without_list(source):
    edit(source, lambda manifest: manifest.pop("piece_list"))


@pytest.mark.parametrize(
    ("flags", "proof"),
    [
        ((), "blake3-pieces"),
        (("--verify", "parts"), "sha256-parts"),
        (("--verify", "all"), "sha256"),
    ],
)
def test_each_way_gives_the_same_version(flags, proof, version, children, sync, stagein, dest):
    result = sync(*flags)
    assert (result["version"], result["bytes_fetched"]) == (version, len(CONTENT))
    assert (tree_of(dest), verified_by(dest)) == (EXPECTED, {proof})
    stagein("audit", dest, "--no-prefect")  # by the piece hashes that the record has
    assert sync()["cached"] == 1


def test_without_a_list_every_hash_is_checked(version, children, sync, source, dest):
    without_list(source)
    assert sync()["version"] == version
    assert (tree_of(dest), verified_by(dest)) == (EXPECTED, {"sha256"})


@pytest.mark.parametrize("entry", ["joins", "files"])
def test_an_edited_hash_voids_the_list(entry, version, sync, source):
    name = {"joins": "big", "files": "big.part02"}[entry]
    edit(source, lambda manifest: manifest[entry][name].update(sha256="0" * 64))
    assert f"{name} has sha256" in sync(expect=4)["error"]


@pytest.mark.parametrize("harm", [os.remove, lambda file: flip(file, 200)])
def test_a_lost_or_damaged_list_costs_only_speed(harm, version, sync, source, dest):
    harm(next(source.folder.glob("*.pieces")))
    assert "Cannot use the piece list manifest.json." in sync()["log"]
    assert (tree_of(dest), verified_by(dest)) == (EXPECTED, {"sha256"})


def test_parts_leave_a_wrong_join_to_the_audit(version, sync, stagein, source, dest):
    edit(source, lambda manifest: manifest["joins"]["big"].update(sha256="0" * 64))
    sync("--verify", "parts")
    stagein("audit", dest, "--no-prefect")
    assert "big: " in stagein("audit", dest, "--sha256", "--no-prefect", expect=1).stderr


def test_a_bad_byte_on_the_way_costs_one_piece(version, children, sync, server, dest):
    server.script.add(faults.flip_byte(), "big.part01", nth=3, times=1)
    assert 0 < sync(url=server.url)["bytes_fetched"] - len(CONTENT) <= PIECE_BYTES
    assert tree_of(dest) == EXPECTED


@pytest.mark.parametrize("verify", ["parts", "all"])
def test_a_bad_byte_on_the_way_costs_one_part(
    verify, version, children, sync, source, server, dest
):
    without_list(source)
    server.script.add(faults.flip_byte(), "big.part01", nth=3, times=1)
    fetched = sync("--verify", verify, url=server.url)["bytes_fetched"]
    assert PART_BYTES <= fetched - len(CONTENT) <= PART_BYTES + 3 * PIECE_BYTES
    assert tree_of(dest) == EXPECTED


@pytest.mark.parametrize(
    ("verify", "said"),
    [("pieces", "to 5,943,038 of big.part01"), ("parts", "big.part01 has sha256")],
)
def test_a_damaged_source_is_named_and_a_mirror_helps(
    verify, said, version, children, packed_once, sync, source, dest
):
    flip(source.folder / "big.part01", 5)  # in a piece that two parts share
    assert said in sync("--verify", verify, expect=4)["error"]
    assert not (dest / "big").exists()
    sync("--verify", verify, "--from", source.folder, "--from", packed_once[0])
    assert tree_of(dest) == EXPECTED


@pytest.mark.parametrize("verify", ["pieces", "parts"])
def test_a_server_without_ranges_is_read_about_once(verify, version, children, sync, server, dest):
    server.script.add(faults.ignore_range())
    assert sync("--verify", verify, url=server.url)["bytes_fetched"] < 1.5 * len(CONTENT)
    assert tree_of(dest) == EXPECTED


def stopped_before_one_piece(stagein, server, dest):
    """Starts a run that has all pieces but one, which is early in the file."""
    stalled = server.script.add(faults.stall(), "big.part00", nth=2, times=1)
    process = stagein.start("sync", server.url, dest, "--no-prefect", "--stall-timeout", 600)

    def logged():
        lines = [
            line
            for log in dest.glob(".stagein/work/*/pieces")
            for line in log.read_text().split("\n")
        ]
        return sum(line[:1].isdigit() for line in lines)

    eventually(lambda: stalled.hits and logged() == PIECES - 1)
    return process


def test_a_resume_reads_nothing_back(version, children, stagein, sync, server, dest):
    process = stopped_before_one_piece(stagein, server, dest)
    process.terminate()
    process.communicate()
    [partial] = dest.glob(".stagein/work/*/data/big")
    [log] = dest.glob(".stagein/work/*/pieces")
    flip(partial, len(CONTENT) - 1)  # as rot does it, with no trace that the next run could see
    log.touch()

    assert sync(url=server.url)["bytes_fetched"] == PIECE_BYTES
    stagein("audit", dest, "--no-prefect", "--repair", "--json", expect=None)
    assert tree_of(dest) == EXPECTED


@pytest.mark.parametrize("harm", [lambda file: flip(file, len(CONTENT) - 1), os.remove])
def test_a_resume_distrusts_a_file_that_was_changed(harm, version, stagein, sync, server, dest):
    process = stopped_before_one_piece(stagein, server, dest)
    process.kill()
    process.communicate()
    time.sleep(0.2)
    harm(next(dest.glob(".stagein/work/*/data/big")))
    subprocess.run(["chmod", "-R", "g+rwX", dest], check=True)  # which moves every ctime
    assert sync(url=server.url)["bytes_fetched"] > PIECE_BYTES
    assert tree_of(dest) == EXPECTED


@pytest.mark.skipif(machine.cores() < 2, reason="one core starts no child")
@pytest.mark.parametrize("victim", ["children", "run"])
def test_a_death_in_mid_file(victim, version, stagein, sync, server, dest, monkeypatch):
    monkeypatch.setenv(*WITH_CHILDREN)
    process = stopped_before_one_piece(stagein, server, dest)
    children = psutil.Process(process.pid).children()
    assert children
    if victim == "children":
        for child in children:
            child.kill()
        stagein.finish(process)
    else:
        process.kill()
        eventually(lambda: all(map(has_ended, children)))
        sync(url=server.url)
    assert tree_of(dest) == EXPECTED
    assert (
        sum(server.script.bytes_served(f"big.part0{n}") for n in range(4))
        <= (PIECES + 1) * PIECE_BYTES
    )


def test_a_join_that_had_a_part_too_many_is_cut(sync, stagein, source, dest):
    content = CONTENT[: 3 * PIECE_BYTES]
    right = sha256(content[: 2 * PIECE_BYTES])
    join = source.file("big", content, parts=3).manifest["joins"]["big"]
    join["sha256"] = right
    source.save()
    assert "Correct the manifest" in sync(expect=4)["error"]
    del source.manifest["files"][join["parts"].pop()]
    join["bytes"] = 2 * PIECE_BYTES
    source.save()
    assert sync()["bytes_fetched"] == 0
    assert tree_of(dest) == {"big": right}
    stagein("audit", dest, "--no-prefect")


def test_a_peer_with_a_wrong_piece_costs_that_piece(version, sync, source, dest, tmp_path):
    sync(to=(peer := tmp_path / "peer"))
    times = (peer / "big").stat()
    flip(peer / "big", 3 * PIECE_BYTES)
    os.utime(peer / "big", ns=(times.st_atime_ns, times.st_mtime_ns))
    result = sync("--from", peer, "--from", source.folder)
    assert 0 < result["bytes_from_peers"] < result["bytes_fetched"]
    assert result["bytes_fetched"] <= len(CONTENT) + PIECE_BYTES
    assert (tree_of(dest), verified_by(dest)) == (EXPECTED, {"blake3-pieces"})


def test_manifest_writes_a_list_and_replaces_it(stagein, sync, source, dest):
    for content in (CONTENT[: PIECE_BYTES + 1], CONTENT[: 2 * PIECE_BYTES]):
        (source.folder / "big").write_bytes(content)
        stagein("manifest", source.folder, "-o", source.folder / "manifest.json")
        assert len(list(source.folder.glob("*.pieces"))) == 1
        sync()
        assert (tree_of(dest), verified_by(dest)) == ({"big": sha256(content)}, {"blake3-pieces"})


def test_a_packed_tarball_is_proven_by_its_pieces(stagein, sync, source, dest, tmp_path):
    (tmp_path / "data/t").mkdir(parents=True)
    (tmp_path / "data/t/big").write_bytes(content := CONTENT[: 2 * PIECE_BYTES])
    stagein("pack", tmp_path / "data", source.folder, "--tar", "t")
    sync()
    assert (tree_of(dest), verified_by(dest)) == ({"t/big": sha256(content)}, {"blake3-pieces"})
    flip(next(source.folder.glob("t*.tar")), 150)  # in a header
    assert "piece list" in sync("--force", expect=4)["error"]
