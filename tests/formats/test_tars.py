"""Counting, judging and cutting WebDataset tars."""

import gzip
import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagein.errors import DataError
from stagein.formats.webdataset.cut import cut_samples
from stagein.formats.webdataset.tar_samples import list_samples, looks_like_shard
from stagein.model import CutSamples
from tests.shards.helpers import pairs, put, tar_named
from tests.support import loaders

MEMBER_BYTES = 2048  # a pax header, its records, the header and one block of data
WHOLE = pairs("a", "b", "c")
NAME_PARTS = ["a", "b", ".", "/", "._", "./", "__m__", ".jpg", ".JPG", ".txt", "\n", "é", "x" * 101]
NAMES = st.lists(st.sampled_from(NAME_PARTS), min_size=1, max_size=5).map("".join)
TYPES = st.sampled_from([tarfile.REGTYPE] * 5 + [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])


@pytest.fixture
def listed(tmp_path):
    return lambda content, stated=None: list_samples(put(tmp_path / "s", content), "s.tar", stated)


@pytest.mark.slow
def test_samples_are_those_of_the_webdataset_library(tmp_path):
    shards = []

    @settings(max_examples=400)
    @given(
        st.lists(st.tuples(NAMES, st.sampled_from(["", ".jpg", ".txt"]), TYPES), max_size=12),
        st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
        st.sampled_from(["w", "w:gz"]),
    )
    def write(members, dialect, mode):
        shards.append(tmp_path / f"{len(shards)}.tar")
        with tarfile.open(shards[-1], mode, format=dialect) as tar:
            for name, ending, kind in members:
                info = tarfile.TarInfo((name + ending).rstrip("/") or "a")
                info.type, info.linkname = kind, "" if kind == tarfile.REGTYPE else "a.jpg"
                tar.addfile(info, io.BytesIO())

    def ours(shard):
        try:
            samples = list_samples(shard, shard.name, None)
        except DataError:
            return None
        return [
            [key, list(fields)] for key, fields in zip(samples.keys, samples.layouts(), strict=True)
        ]

    write()
    theirs = loaders.ask(*(("webdataset_fields", shard) for shard in shards))
    assert list(map(ours, shards)) == theirs
    assert None in theirs
    assert any(len(fields) > 1 for samples in theirs for _, fields in samples or ())


@pytest.mark.parametrize(
    ("names", "count", "finding"),
    [
        ("a.jpg a.txt b.jpg b.txt a.jpg a.txt", 3, "1 duplicate key, such as 'a'"),
        ("a.jpg b.jpg a.txt b.txt", 4, "2 split samples"),
        ("a.jpg a.txt b.jpg c.jpg c.txt", 3, "1 sample with the field 'txt' missing, such as 'b'"),
        ("a.jpg b.1.jpg b.2.jpg c.jpg", 3, "1 dotted key"),
        ("d/._a.jpg d/a.jpg d/b.jpg", 3, "hidden files like .DS_Store, such as 'd/'"),
        ("._a.jpg a.jpg README", 1, "2 files that webdataset skips, such as '._a.jpg'"),
    ],
)
def test_oddities_are_counted_and_reported_with_an_example(listed, names, count, finding):
    findings = listed(tar_named(*names.split()), count).findings
    assert any(text.startswith("s.tar: ") and finding in text for text in findings), findings


def test_fields_with_dots_are_no_finding_when_they_are_the_rule(listed):
    names = [f"{key}.{field}" for key in "abc" for field in ("jpg", "seg.png", "txt.gz")]
    assert listed(tar_named(*names)).findings == []


@pytest.mark.parametrize(
    ("content", "stated", "message"),
    [
        (WHOLE, 4, "has 3 samples, but the manifest says 4"),
        (WHOLE[: 4 * MEMBER_BYTES + 700], 3, "b.txt.* 2 samples .* says 3"),
        (WHOLE[: 4 * MEMBER_BYTES], 3, "has 2 samples, but the manifest says 3; .* cut short"),
        (WHOLE[: 4 * MEMBER_BYTES], None, "cut short"),
        (WHOLE[: 5 * MEMBER_BYTES], 3, "cut short"),
        (WHOLE[:MEMBER_BYTES] + bytes(512) + WHOLE[MEMBER_BYTES + 512 :], None, "zeros in place"),
        (gzip.compress(WHOLE, mtime=0)[:-4], 3, "gz stream"),
        (tar_named("a.jpg", "a.JPG"), 1, "'jpg' twice in the sample 'a'"),
        (b"", None, ""),
    ],
    ids=range(9),
)
def test_damage_is_an_error(listed, content, stated, message):
    with pytest.raises(DataError, match=f"^s.tar.*{message}"):
        listed(content, stated)


def test_what_loses_no_sample_is_only_a_finding(listed):
    assert "no end marker" in listed(WHOLE[: 6 * MEMBER_BYTES], 3).findings[0]
    assert "another tar starts" in listed(WHOLE + pairs("d"), 3).findings[0]


def test_a_tarball_of_something_else_is_no_shard(tmp_path):
    sources = tar_named("LICENSE", "Makefile", "README.md", "setup.py", "src/a.c", "src/a.h")
    verdicts = [
        looks_like_shard(put(tmp_path / "t", content), "t.tar")
        for content in (sources, b"text", b"", WHOLE, WHOLE[: 3 * MEMBER_BYTES + 9])
    ]
    assert verdicts == [False, False, False, True, True]


@pytest.mark.parametrize("chunk_bytes", [1, 700, 1 << 20])
@pytest.mark.parametrize("keep", ["", "a", "ab", "abc"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_is_the_tar_of_the_first_samples(pack, keep, chunk_bytes):
    file, buffer = io.BytesIO(pack(WHOLE)), bytearray(chunk_bytes)
    chunks = (memoryview(buffer)[:count] for count in iter(lambda: file.readinto(buffer), 0))
    cut = b"".join(map(bytes, cut_samples(chunks, "s.tar", CutSamples(len(keep), 3))))
    assert cut == pairs(*keep)
    assert file.read() == b""


@pytest.mark.parametrize("sink", [CutSamples(2, 4), CutSamples(4)])
def test_a_cut_from_a_shard_with_another_count_fails(sink):
    with pytest.raises(DataError, match=r"s\.tar .* 3 samples, but the manifest says 4"):
        list(cut_samples(iter([WHOLE]), "s.tar", sink))
