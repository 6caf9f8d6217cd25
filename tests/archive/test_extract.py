import gzip
import hashlib
import os
import random
import stat
import subprocess
import tarfile
from types import SimpleNamespace

import pytest
import xxhash

from stagein import hashing
from stagein.destination.disk_space import free_bytes
from stagein.errors import Cancelled, DataError, DestinationError
from tests.archive.tars import REAL_TARS, folder, hard_link, link, member, tar_of, unpack

LARGE = random.Random(1).randbytes(9_000_000)
START = 1_700_000_000 * 10**9  # later than any member, so the time of extraction


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def stored_extents(path):
    """What is not a hole, without reading the holes."""
    with path.open("rb", buffering=0) as file:
        extents, end = [], 0
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:
                return extents
            end = file.seek(start, os.SEEK_HOLE)
            extents.append((start, os.pread(file.fileno(), end - start, start)))


def describe(root):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        facts = [status.st_mode, min(status.st_mtime_ns, START)]
        if path.is_symlink():
            facts.append(os.readlink(path))
        elif path.is_file():
            facts += status.st_size, status.st_nlink, stored_extents(path)
        found[str(path.relative_to(root))] = facts
    return found


def assert_listed(entries, root, archive):
    assert sorted(entry.path for entry in entries) == sorted(describe(root))
    seen = {""}
    for entry in entries:
        assert entry.path.rpartition("/")[0] in seen
        seen.add(entry.path)
        path = root / entry.path
        if entry.kind == "link":
            assert entry.link_target == os.readlink(path)
        if entry.kind != "folder":
            assert entry.mtime_ns == path.lstat().st_mtime_ns
        if entry.kind == "file" and entry.size < 10**8:
            content, pieces = path.read_bytes(), hashing.new_hasher(hashing.PIECES)
            pieces.update(content)
            assert entry.sha256 == hashlib.sha256(content).hexdigest()
            assert (entry.size, entry.pieces) == (len(content), pieces.hexdigest())
            if entry.offset is not None:
                assert archive[entry.offset : entry.offset + entry.size] == content


def assert_as_gnu_tar(archive, root):
    theirs = root.with_name("gnu")
    theirs.mkdir()
    command = ["tar", "-x", "--no-same-permissions", "--no-same-owner", "-C", theirs]
    subprocess.run(command, input=archive, check=True, capture_output=True)
    entries = unpack(archive, root)
    assert describe(root) == describe(theirs)
    assert_listed(entries, root, archive)
    return entries


@pytest.mark.parametrize("path", REAL_TARS)
def test_real_archives_extract_as_gnu_tar_extracts_them(path, root, monkeypatch):
    if path.name == "sparse-large.tar":  # the sha256 of its 12.6 GB of holes can take a minute
        quick = SimpleNamespace(new=lambda *_, **__: xxhash.xxh3_64(), sha256=hashlib.sha256)
        monkeypatch.setattr(hashing, "hashlib", quick)
    assert_as_gnu_tar(path.read_bytes(), root)


def test_every_kind_of_member_extracts_as_gnu_tar_extracts_it(root):
    archive = tar_of(
        member("top/deep/implied/a", b"first", mtime=1_500_000_000.25),
        hard_link("top/keeps-first", "top/deep/implied/a"),
        member("top/deep/implied/a", b"second", mode=0o777),
        folder("top", 0o750),
        member("top/large", LARGE, mode=0o444),
        hard_link("top/large-too", "./top/large"),
        member("top/caf\udce9 *", b"", mtime=-5),
        link("top/inner", "later/../large"),
        folder("top/later"),
        link("top/later/up", "../../top/large"),
        member("top/becomes-folder", b"x"),
        folder("top/becomes-folder"),
        link("top/becomes-file", "large"),
        member("top/becomes-file", b"not written through the link"),
    )
    entries = assert_as_gnu_tar(archive, root)
    assert all(entry.offset for entry in entries if entry.kind == "file")


@pytest.mark.parametrize("form", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_members_keep_their_holes(form, root, tmp_path):
    with (tmp_path / "holes").open("wb") as file:
        for index in range(1, 60):
            file.seek(index * 65536)
            file.write(b"%d" % index * 700)
        file.truncate(9_000_001)
    os.utime(tmp_path / "holes", (1e9, 1e9))
    options = ["-Hgnu"] if form == "gnu" else ["-Hpax", f"--sparse-version={form}"]
    archive = subprocess.check_output(["tar", "-cS", *options, "-C", tmp_path, "holes"])
    [entry] = assert_as_gnu_tar(archive, root)
    assert entry.offset is None


def test_special_bits_are_dropped_and_the_owner_keeps_access(root):
    unpack(
        tar_of(folder("d", 0o3500), member("d/run", mode=0o6700), member("d/shut", mode=0)), root
    )
    modes = [stat.S_IMODE((root / name).stat().st_mode) for name in ("d", "d/run", "d/shut")]
    assert modes == [0o700, 0o700, 0o400]


def test_compressed_archives_end_to_end_unpack_into_their_folder(root):
    archive = b"".join(gzip.compress(tar_of(member(name, b"x"))) for name in ("a", "b"))
    entries = unpack(archive, root, extract_to="in/here")
    assert [entry.path for entry in entries] == ["in", "in/here", "in/here/a", "in/here/b"]
    assert {entry.offset for entry in entries} == {None}


def holes(size):
    records = {"GNU.sparse.size": str(size), "GNU.sparse.map": "0,1"}
    return member("holes", b"x", pax_headers=records)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([member("../out")], "leaves the destination"),
        ([member("/out")], "leaves the destination"),
        ([member("./.stagein/receipt")], "stagein's own folder"),
        ([member("x" * 256)], "no disk can hold"),
        ([member(".", b"x")], "name of a folder"),
        ([member("d", b"x")], "name of a folder"),
        ([member("null", type=tarfile.CHRTYPE)], "is a device"),
        ([member("pipe", type=tarfile.FIFOTYPE)], "named pipe"),
        ([member("volume", type=b"M")], "unknown type"),
        ([link("l", "/etc")], "leaves the destination"),
        ([link("l", "")], "empty"),
        ([link("d/l", "../..")], "leaves the destination"),
        ([link("l", "d/../..")], "leaves the destination"),
        ([link("d/l", "../.stagein/x")], r"lies in \.stagein"),
        ([link("l", "dot/.stagein"), link("dot", ".")], "dot is no folder"),
        ([link("l", "d/up/../x"), link("d/up", "..")], "d/up is no folder"),
        ([link("l", "d"), member("l/through")], "under l, which is a link"),
        ([link("d/up", ".."), hard_link("l", "d/up")], "leaves the destination"),
        ([hard_link("l", "../out")], "leaves the destination"),
        ([hard_link("l", "theirs")], "no earlier file"),
        ([member("theirs")], "another file of the manifest"),
        ([folder("theirs")], "another file of the manifest"),
        ([holes(1 << 50)], "holes over the limit"),
    ],
)
def test_an_unsafe_member_is_refused(members, cause, root):
    (root / "shared").mkdir(parents=True)
    (root / "theirs").write_text("kept")
    with pytest.raises(DataError, match=f"data.tar: .*{cause}"):
        unpack(tar_of(member("d/e/good", b"1"), member("shared/good"), *members), root)
    assert (root / "theirs").read_text() == "kept"
    assert os.listdir(root.parent) == ["root"]


@pytest.mark.parametrize("size", [5000, len(LARGE)])
def test_a_cut_names_the_last_good_member(size, root):
    archive = tar_of(member("d/good", b"1"), member("d/cut", LARGE[:size]))
    with pytest.raises(DataError, match=r"cut short.*d/good"):
        unpack(archive[:size], root)


def test_top_allows_litter_but_no_other_member(root):
    members = [folder("."), member("._."), member("./._top"), member("./top/a")]
    assert len(unpack(tar_of(*members), root, extract_to="in", top="top")) == 5
    with pytest.raises(DataError, match=r"topper/a.*`top` disagrees"):
        unpack(tar_of(member("topper/a")), root, top="top")


def test_an_archive_larger_than_the_disk_stops_before_it_is_written(root):
    header = member("huge", size=1 << 50)[0].tobuf()
    with pytest.raises(DestinationError, match="Too little room"):
        unpack(gzip.compress(header + bytes(1 << 20)), root)
    with pytest.raises(DestinationError, match="Too little room"):
        unpack(tar_of(member("small", b"x")), root, min_free=2 * free_bytes(root))
    assert not any(file.stat().st_size for file in root.iterdir())


def test_it_stops_before_the_last_inodes(root, monkeypatch):
    usage = list(os.statvfs(root.parent))
    usage[5:8] = 1000, 3, 3
    monkeypatch.setattr(os, "statvfs", lambda _path: os.statvfs_result(usage))
    with pytest.raises(DestinationError, match=r"Too few inodes.*3 free"):
        unpack(tar_of(member("a")), root)


def test_hashing_holes_can_be_stopped(root):
    def stop():
        raise Cancelled

    with pytest.raises(Cancelled):
        unpack(tar_of(holes(1 << 37)), root, checkpoint=stop)
