"""A plain tarball goes on from its last checkpoint, wherever what was written can be proven."""

import gzip
import json
import os
import threading

import pytest

from stagein.model import PIECE_BYTES
from stagein.transfer.untar_log import LEAST_GAP_BYTES
from tests.archive.tars import folder, hard_link, link, member, tar_of
from tests.staging.conftest import eventually
from tests.support import faults
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

SMALL = {f"t/{n // 10}/{'long' * 30}{n}": noise(500_001, n) for n in range(80)}
FIRST = next(iter(SMALL))
FILES = {"t/large": noise(9 * MIB + 1), "t/empty": b"", os.fsdecode(b"t/\xff"): b"odd"}
FILES |= SMALL | {"t/end": noise(12 * MIB)}
EXPECTED = {path: sha256(content) for path, content in FILES.items()}
EXPECTED |= {"t/link": "-> large", "t/again": EXPECTED["t/large"], "t/later": EXPECTED[FIRST]}


def archive(*more):
    first, *others = (member(path, content) for path, content in FILES.items())
    links = link("t/link", "large"), hard_link("t/again", "t/large")
    return tar_of(folder("t", 0o750), first, *links, *others, hard_link("t/later", FIRST), *more)


def offer(source, content=None):
    """As a join, so that its last part can be held back."""
    source.archive("t.tar", content or archive(), parts=10)
    return source.manifest["joins"]["t.tar"]["bytes"]


@pytest.fixture
def cut_off(stagein, server, dest):
    """Kills a sync at 90%. Returns its work folder, and the bytes that it need not fetch again."""

    def run(*flags):
        opened = threading.Event()
        server.script.add(faults.call(lambda: opened.wait(120)), "t.tar.part09")
        process = stagein.start("sync", server.url, dest, "--no-prefect", *flags)
        pattern = ".stagein/work/partial*/"
        eventually(lambda: any(dest.glob(f"{pattern}checkpoint")))
        eventually(lambda: any(dest.glob(f"{pattern}data/t/end")))
        process.kill()
        process.wait()
        opened.set()
        [work] = dest.glob(pattern)
        offset = json.loads((work / "checkpoint").read_text())["offset"]
        assert offset >= LEAST_GAP_BYTES
        return work, offset // PIECE_BYTES * PIECE_BYTES

    return run


def rot(file, offset=0):
    """Changes a byte, but neither the size nor the mtime."""
    before = file.stat()
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("before", ["all", "pieces"])
@pytest.mark.parametrize("after", ["all", "pieces"])
def test_it_goes_on_and_ends_as_if_never_killed(
    stagein, sync, source, server, dest, cut_off, before, after
):
    size = offer(source)
    if before == "pieces":
        source.list_pieces()
    work, spared = cut_off("--verify", before)
    (work / "data/t/stray").mkdir()
    (work / "data/t/stray/file").write_bytes(b"of a damaged download")
    if after == "pieces":
        source.list_pieces()

    done = sync("--verify", after, url=server.url)
    assert done["bytes_fetched"] == size - spared
    assert tree_of(dest) == EXPECTED
    assert not (dest / "t/stray").exists()
    assert (dest / "t").stat().st_mode & 0o777 == 0o750
    assert (dest / "t/later").samefile(dest / FIRST)
    assert done["version"] == sync(to=dest.with_name("whole"))["version"]
    stagein("audit", dest, "--sha256", "--no-prefect")


def test_with_piece_digests_nothing_is_read_back(sync, source, server, dest, cut_off):
    offer(source)
    source.list_pieces()
    work, _ = cut_off()
    file = work / "data" / FIRST
    os.utime(file, ns=(0, file.stat().st_mtime_ns))
    if file.read_bytes() and not file.stat().st_atime_ns:
        pytest.skip("this file system does not note reads")
    os.utime(file, ns=(0, file.stat().st_mtime_ns))
    sync(url=server.url)
    assert (dest / FIRST).stat().st_atime_ns == 0


def in_the_last_piece(work):
    """A file before the checkpoint, in the piece that is fetched again all the same."""
    offset = json.loads((work / "checkpoint").read_text())["offset"]
    whole = archive()
    [path] = (p for p, data in SMALL.items() if whole[offset - 2000 : offset - 1000] in data)
    rot(work / "data" / path, len(SMALL[path]) - 1)


SPOILERS = {
    "rot": lambda work: rot(work / "data" / FIRST),
    "rot in the last piece": in_the_last_piece,
    "a purge": lambda work: (work / "data/t/empty").unlink(),
    "a damaged log": lambda work: rot(work / "members", 40),
    "a log with a wrong range": lambda work: rot(work / "members", 1),
    "a short log": lambda work: os.truncate(work / "members", 100),
    "a damaged checkpoint": lambda work: (work / "checkpoint").write_text("{"),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_what_cannot_be_proven_is_fetched_again(sync, source, server, dest, cut_off, how):
    size = offer(source)
    SPOILERS[how](cut_off()[0])
    assert sync(url=server.url)["bytes_fetched"] >= size
    assert tree_of(dest) == EXPECTED


def test_a_wrong_byte_before_the_kill_does_not_pass_for_proven(sync, source, server, dest, cut_off):
    offer(source)
    server.script.add(faults.flip_byte(100_000), "t.tar.part00")
    cut_off()
    source.list_pieces()
    sync(url=server.url)
    assert tree_of(dest) == EXPECTED


def test_a_name_may_be_repeated_after_the_checkpoint(sync, source, server, dest, cut_off):
    size = offer(source, archive(member("t/empty", b"now full")))
    _, spared = cut_off()
    assert sync(url=server.url)["bytes_fetched"] == size - spared
    assert tree_of(dest) == EXPECTED | {"t/empty": sha256(b"now full")}


@pytest.mark.parametrize("flag", ["--force", "--keep-mtimes"])
def test_other_options_start_over(sync, source, server, dest, cut_off, flag):
    size = offer(source)
    cut_off()
    assert sync(flag, url=server.url)["bytes_fetched"] == size
    assert tree_of(dest) == EXPECTED


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_tarball_that_is_refused_leaves_nothing(sync, source, dest, compress):
    offer(source, compress(archive(member("../outside", b"x"))))
    assert "leaves the destination" in sync(expect=4)["log"]
    assert not list(dest.glob(".stagein/work/*"))
