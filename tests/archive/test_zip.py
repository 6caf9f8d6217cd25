import copy
import os
import random
import stat
import struct
import subprocess
import tracemalloc
import zipfile
import zlib

import pytest

from stagein.destination.disk_space import free_bytes
from stagein.errors import StageinError
from stagein.staging.job import Job, SyncOptions
from stagein.staging.preview import preview, preview_manifest
from tests.archive.zips import METHODS, entry, link, read_zip, zip_of, zip_seeds
from tests.support import faults
from tests.support.command import require
from tests.support.faulty import FileServer
from tests.support.handmade import MIB, Handmade, noise, sha256
from tests.support.trees import tree_of

DEFLATED = {"compress_type": zipfile.ZIP_DEFLATED}


def facts(root):
    """Every path with its type and mode and, for a file, its time."""
    found = {path: path.lstat() for path in root.rglob("*") if ".stagein" not in path.parts}
    return {
        path.relative_to(root): (status.st_mode, stat.S_ISREG(status.st_mode) and status.st_mtime)
        for path, status in found.items()
    }


def with_extract_to(source, content, name="data.zip", parts=1):
    manifest = Handmade(source).file(name, content, parts)
    manifest.manifest["files" if parts == 1 else "joins"][name]["extract_to"] = "."
    manifest.save()


@pytest.mark.slow
@pytest.mark.parametrize("is_zip64", [True, False])
def test_a_zip_made_by_zip_gives_the_tree_of_unzip(stagein, tmp_path, source, dest, is_zip64):
    tree = tmp_path / "tree"
    for folder in (tree / "d/empty", source / "sub", tmp_path / "stock"):
        folder.mkdir(parents=True)
    files = {"d/large": noise(MIB) + bytes(9 * MIB), "run": b"#!", "none": b"", "é 日本": b"x" * 99}
    for name, content in (files | {"d/back\\slash": b"1", "d/noise": noise(999)}).items():
        (tree / name).write_bytes(content)
        os.utime(tree / name, (1_500_000_001, 1_500_000_001))
    (tree / "run").chmod(0o755)
    (tree / "none").chmod(0o400)
    if is_zip64:  # zip writes no link to a pipe
        (tree / "d/link").symlink_to("../run")
    made, env = source / "sub/all.zip", os.environ | {"LC_ALL": "C.UTF-8"}
    command = [require("zip"), "-qry", *(["-fz", made] if is_zip64 else ["-"]), "."]
    piped = subprocess.check_output(command, cwd=tree, env=env)
    if not is_zip64:  # through a pipe, each member's sizes follow its data
        made.write_bytes(piped)
    assert (b"PK\x06\x06" in made.read_bytes()[-200:]) == is_zip64
    subprocess.run(
        [require("unzip"), "-q", made, "-d", tmp_path / "stock/sub"], check=True, env=env
    )

    options = "--no-manifest", "--extract", "*.zip", "--keep-mtimes", "--no-prefect"
    stagein("sync", source, dest, *options)
    assert tree_of(dest) == tree_of(tmp_path / "stock")
    assert facts(dest) == facts(tmp_path / "stock")


@pytest.mark.parametrize("method", METHODS)
def test_extract_to_takes_a_zip_in_parts_by_any_name(extract, source, dest, method):
    files = {"a/small": b"abc" * 50, "a/large": bytes(3 * MIB), "empty": b""}
    members = [entry(name, data, compress_type=method) for name, data in files.items()]
    with_extract_to(source, zip_of(*members), "blob", parts=3)
    extract(url=source)
    assert tree_of(dest) == {name: sha256(data) for name, data in files.items()}


def test_names_are_read_as_their_writer_meant_them(extract, source, dest):
    unicode_path = struct.pack("<HHBI", 0x7075, 8, 1, zlib.crc32(b"c?")) + "cя".encode()
    data = zip_of(
        entry("dos\\aX", create_system=0),
        entry("macXX"),
        entry("c?", create_system=0, extra=unicode_path),
        entry("flagged-é", create_system=0),
    )
    (source / "a.zip").write_bytes(data.replace(b"aX", b"a\x82").replace(b"cXX", "cé".encode()))
    extract("a.zip")
    assert set(tree_of(dest)) == {"dos/aé", "macé", "cя", "flagged-é"}


def changing(**fields):
    def edit(members):
        for field, value in fields.items():
            setattr(members[0], field, value)

    return edit


GOOD = zip_of(entry("a", noise(3000)), entry("b", b"b"))
REFUSED = {
    "'../a' leaves the destination": zip_of(entry("../a")),
    "'/etc/a' leaves the destination": zip_of(entry("/etc/a")),
    "'x/../../a' leaves the destination": zip_of(entry("x\\..\\..\\a", create_system=0)),
    "stagein's own folder": zip_of(entry(".stagein/receipt")),
    "holds a NUL": zip_of(entry("aXb")).replace(b"aXb", b"a\0b"),
    "link to ../.., which leaves": zip_of(link("d/l", "../..")),
    "lies under l, which is a link": zip_of(link("l", "d"), entry("l/a")),
    "'a' is encrypted": zip_of(entry("a"), edit=changing(flag_bits=1)),
    r"method 9 \(Deflate64\)": zip_of(entry("a"), edit=changing(compress_type=9)),
    "CRC or its size is wrong": GOOD[:99] + b"?" + GOOD[100:],
    "more than its stated 9": zip_of(entry("a", bytes(99), **DEFLATED), edit=changing(file_size=9)),
    "overlaps another": zip_of(entry("a"), edit=lambda all_: all_.append(copy.copy(all_[0]))),
    "another name in its own header": zip_of(entry("a"), edit=changing(filename="b")),
    "has no end": GOOD[:-40],
    "lost or gained bytes": GOOD + GOOD,
    "cannot be read": GOOD.replace(b"PK\x01\x02", b"PK\x01\x00"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unsafe_or_damaged_zip_leaves_nothing(extract, source, dest, cause):
    (source / "a.zip").write_bytes(REFUSED[cause])
    with pytest.raises(StageinError, match=f"a.zip: .*{cause}"):
        extract("*.zip")
    assert tree_of(dest) == {}


def test_a_member_that_expands_far_takes_little_memory():
    data = zip_of(entry("a", bytes(40 * MIB), compress_type=zipfile.ZIP_BZIP2))
    tracemalloc.start()
    read_zip(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 * MIB


def test_the_plan_and_the_check_for_room_count_what_is_unpacked(extract, source, dest):
    with_extract_to(source, zip_of(entry("a", bytes(64 * MIB), **DEFLATED), entry("b", b"b")))
    assert preview(Job(source, dest)).peak_disk_bytes == 64 * MIB + 4096
    assert preview_manifest(str(source), SyncOptions()).peak_disk_bytes == 64 * MIB + 4096
    with FileServer(source) as server, pytest.raises(StageinError, match="Too little room"):
        extract(url=server.url, min_free=free_bytes(dest) - 8 * MIB)
    (source / "data.zip").unlink()
    assert preview_manifest(str(source), SyncOptions()).peak_disk_bytes is None


def test_an_encrypted_zip_is_not_fetched(extract, source):
    with_extract_to(source, zip_of(entry("a", noise(2 * MIB)), edit=changing(flag_bits=1)))
    with FileServer(source) as server, pytest.raises(StageinError, match="encrypted"):
        extract(url=server.url)
    assert server.script.bytes_served("data.zip") < MIB // 4


@pytest.mark.parametrize("field", [16, 38 + 2], ids=["crc", "mode"])
def test_a_directory_that_is_damaged_on_its_way_is_fetched_again(extract, source, dest, field):
    data = zip_of(entry("a", b"content"))
    with_extract_to(source, data)
    with FileServer(source) as server:
        # The plan reads the head and the directory. Then come the stream, and the directory.
        flip = faults.flip_byte(data.index(b"PK\x01\x02") + field)
        rule = server.script.add(flip, "data.zip", nth=4, methods=["GET"])
        extract(url=server.url)
    assert rule.hits == 1
    assert len(server.script.requests("data.zip")) > 5
    assert (dest / "a").read_bytes() == b"content"
    assert not (dest / "a").stat().st_mode & stat.S_IXOTH


def test_a_zip_comes_from_a_server_without_ranges(extract, source, dest):
    with_extract_to(source, zip_of(entry("a", noise(2 * MIB))))
    with FileServer(source) as server:
        server.script.add(faults.ignore_range())
        extract(url=server.url)
    assert tree_of(dest) == {"a": sha256(noise(2 * MIB))}


@pytest.mark.slow
def test_audit_mends_a_stored_member_by_its_range_and_others_anew(stagein, extract, source, dest):
    members = entry("stored", noise(500)), entry("packed", noise(2 * MIB), 0o755, **DEFLATED)
    (source / "a.zip").write_bytes(zip_of(*members))
    extract("*.zip")
    good, status = tree_of(dest), (dest / "stored").stat()
    (dest / "stored").write_bytes(bytes(500))
    os.utime(dest / "stored", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stagein("audit", dest, "--repair", "--no-prefect", "--json").json["bytes_fetched"] == 500
    assert tree_of(dest) == good
    for name in good:
        (dest / name).unlink()
    stagein("audit", dest, "--repair", "--no-prefect")
    assert tree_of(dest) == good
    assert os.access(dest / "packed", os.X_OK)


def test_a_mutated_zip_gives_a_result_or_a_clear_error():
    rng, refused = random.Random(0), 0
    for seed in zip_seeds():
        read_zip(seed)
        for at in range(len(seed)):
            for change in (rng.randbytes(1), b"\xff" * 4, b"\0\0"):
                try:
                    read_zip(seed[:at] + change + seed[at + len(change) :])
                except StageinError:
                    refused += 1
    assert refused
