"""Each limit of the manual: at it, the input works; past it, the refusal names it."""

import json
import lzma
import zlib

import cramjam
import pytest

from stagein.archive import codecs, sparse, tar
from stagein.errors import DataError, ManifestError
from stagein.manifests import text
from stagein.packing import pack
from stagein.progress import Progress
from stagein.transfer import untar
from tests.archive.tars import hard_link, member, tar_of, unpack
from tests.support.handmade import MIB, noise, sha256
from tests.support.trees import tree_of

GIB = 1 << 30
SMALL_TAR = tar_of(member("a", b"a"))[:2048]  # with its end marker, and no more


def holes(name, size):
    return member(
        name, b"x", pax_headers={"GNU.sparse.size": str(size + 1), "GNU.sparse.map": "0,1"}
    )


def test_holes_that_are_too_many_in_all_are_refused_before_any_is_hashed(sync, source):
    archive = tar_of(*(holes(f"h{number}", GIB) for number in range(257)))
    source.tar("t.tar", {}, compress=lambda _: archive)
    assert "holes over the limit of 256 GiB" in sync(expect=4, timeout=60)["error"]


def test_holes_at_the_limit_are_hashed_as_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(untar, "MAX_HOLE_BYTES", 9000)
    members = [holes("a", 5000), hard_link("b", "a"), holes("c", 4000), member("a", b"later")]
    entries = unpack(tar_of(*members), tmp_path / "root")
    assert {entry.path: entry.sha256 for entry in entries} == tree_of(tmp_path / "root")
    assert sorted(entry.size for entry in entries) == [5, 4001, 5001]
    with pytest.raises(DataError, match="holes over the limit"):
        unpack(tar_of(*members, holes("d", 1)), tmp_path / "other")


def zstd_with_window(exponent, eighths=0):
    """One frame with one raw block."""
    header = b"\x28\xb5\x2f\xfd\0" + bytes([exponent - 10 << 3 | eighths])
    return header + (len(SMALL_TAR) << 3 | 1).to_bytes(3, "little") + SMALL_TAR


def xz_with_window(code):
    """The dictionary's size is one byte of the block's header, which has a CRC."""
    packed = bytearray(lzma.compress(SMALL_TAR, preset=0))
    packed[16] = code
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    return bytes(packed)


@pytest.mark.parametrize(
    ("at", "past"),
    [
        (zstd_with_window(31), zstd_with_window(32)),
        (zstd_with_window(31), zstd_with_window(31, 1)),
        (xz_with_window(38), xz_with_window(39)),
    ],
    ids=["zstd, 4 GiB", "zstd, 2.25 GiB", "xz, 3 GiB"],
)
@pytest.mark.slow
def test_a_window_of_2_gib(sync, source, dest, at, past):
    source.tar("t.tar", {}, compress=lambda _: at)
    sync()
    assert (dest / "a").read_bytes() == b"a"
    source.tar("t.tar", {}, compress=lambda _: past)
    assert "needs a window over the limit of 2 GiB" in sync(expect=4)["error"]


@pytest.mark.parametrize(
    ("at", "past", "named"),
    [
        ("d/" * 200 + "f", "d/" * 201 + "f", "over 200 folders deep"),
        (
            "./" + ("d" * 127 + "/") * 23 + "f" * 128,
            ("d" * 127 + "/") * 24 + "f",
            "over 3,072 bytes",
        ),
        ("é" * 127 + "f", "é" * 128, "over 255 bytes"),
    ],
    ids=["folders", "path", "name"],
)
@pytest.mark.slow
def test_a_path(stagein, sync, source, dest, at, past, named):
    source.file(at, b"file").tar("t.tar", {f"{at[:-1]}g": b"member"})
    sync()
    assert sorted(tree_of(dest).values()) == sorted(map(sha256, (b"file", b"member")))
    stagein("audit", dest, "--no-prefect")
    source.tar("t.tar", {past: b"member"})
    assert named in sync(expect=4)["error"]
    source.manifest["files"][past] = source.manifest["files"][at]
    source.save()
    assert named in sync(expect=2)["error"]


@pytest.mark.slow
def test_a_manifests_bytes(stagein, source):
    file = source.file("a", b"a").folder / "manifest.json"
    file.write_bytes(file.read_bytes().ljust(128 * MIB))
    stagein("plan", file)
    with file.open("ab") as longer:
        longer.write(b" ")
        longer.flush()
        said = "it has over 128 MiB besides the entries of `files`"
        assert said in stagein("plan", file, expect=2).stderr
        longer.truncate(2048 * MIB + 1)
    said = "it has 2,147,483,649 bytes, and a manifest may have 2,147,483,648 (2,048 MiB)"
    assert said in stagein("plan", file, expect=2).stderr
    file.unlink()


def test_a_manifests_values_and_levels(monkeypatch):
    monkeypatch.setattr(text, "MAX_VALUES", 7)
    values = [{}, [], 'a,[{\\"', [0]]  # with the list and the document, seven
    assert text.parse(json.dumps({"a,b": values}).encode()) == {"a,b": values}
    with pytest.raises(ManifestError, match="over 7 values"):
        text.parse(json.dumps({"a": [*values, 0]}).encode())
    monkeypatch.undo()
    assert text.parse(b'{"a":' * 64 + b"1" + b"}" * 64)
    with pytest.raises(ManifestError, match="over 64 levels"):
        text.parse(b'{"a":' * 65 + b"1" + b"}" * 65)


def test_pack_writes_no_manifest_that_sync_would_refuse(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_ENTRIES", 8)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    for number in range(9):
        (tmp_path / f"data/{number}").touch()
    with pytest.raises(ManifestError, match=r"over 8 entries.*--tar"):
        pack(str(tmp_path / "data"), str(tmp_path / "out"), Progress())
    assert not tree_of(tmp_path / "out")


def names(archive):
    return [found.name for found in tar.scan(archive, "t.tar")]


def test_4_mib_of_pax_records():
    def with_records(size):
        filler = "x" * (size - len(f"{size} comment=\n"))
        return tar_of(member("a", pax_headers={"comment": filler}))

    assert names(with_records(4 * MIB)) == ["a"]
    with pytest.raises(DataError, match="header over the limit of 4 MiB"):
        names(with_records(4 * MIB + 1))


def test_zeros_between_and_after_archives(monkeypatch):
    monkeypatch.setattr(tar, "MAX_PADDING_BYTES", MIB)
    assert names(SMALL_TAR + bytes(MIB) + SMALL_TAR + bytes(MIB)) == ["a", "a"]
    with pytest.raises(DataError, match="over 1 MiB of padding"):
        names(SMALL_TAR + bytes(MIB + 512) + SMALL_TAR)


@pytest.mark.parametrize("form", ["0.1", "1.0"])
def test_the_extents_of_a_sparse_member(monkeypatch, form):
    def with_extents(count):
        """GNU tar ends a map with an extent that is empty."""
        numbers = [*(n for start in range(count) for n in (2 * start, 1)), 99, 0]
        records, data = {"GNU.sparse.size": "99"}, b"x" * count
        if form == "0.1":
            records["GNU.sparse.map"] = ",".join(map(str, numbers))
        else:
            records |= {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
            data = (
                "".join(f"{n}\n" for n in (count + 1, *numbers)).encode().ljust(512, b"\0") + data
            )
        return tar_of(member("a", data, pax_headers=records))

    monkeypatch.setattr(sparse, "MAX_SPARSE_EXTENTS", 3)
    assert names(with_extents(3)) == ["a"]
    with pytest.raises(DataError, match="limit of 3 extents"):
        names(with_extents(4))


def test_a_snappy_shard_that_grows_when_it_is_compressed(monkeypatch):
    def decoded(content):
        packed = bytes(cramjam.snappy.compress_raw(content))
        return b"".join(codecs.decompress(iter([packed]), "snappy", "shard"))

    monkeypatch.setattr(codecs, "MAX_SNAPPY_BYTES", MIB)
    assert decoded(noise(MIB)) == noise(MIB)
    with pytest.raises(DataError, match="over the limit of"):
        decoded(noise(MIB + 1))
