import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagein.archive import tar
from stagein.archive.tar import TarStream, scan
from stagein.errors import DataError
from tests.archive.tars import REAL_TARS, chunked, folder, hard_link, link, member, tar_of

KINDS = {b"5": "folder", b"2": "link", b"1": "hardlink"}
READERS = [scan, lambda data, name, **options: TarStream(chunked(data), name, **options)]

parts = st.text("ab .=\né\udcff", min_size=1, max_size=5) | st.just("long" * 30)
names = st.lists(parts, min_size=1, max_size=3).map("/".join)
members = st.one_of(
    st.builds(
        member,
        names,
        st.binary(max_size=9) | st.sampled_from([bytes(512), bytes(1025)]),
        mtime=st.integers(-(2**34), 2**34) | st.sampled_from([1.5, 2.25, 3.75, -1.5]),
        mode=st.integers(0, 0o7777),
    ),
    st.builds(folder, names),
    st.builds(link, names, names),
    st.builds(hard_link, names, names),
)
archives = st.builds(
    lambda listed, form: tar_of(*listed, format=form),
    st.lists(members, min_size=1, max_size=6),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)


def assert_agrees_with_tarfile(data):
    found = list(scan(data, "t"))
    stream = TarStream(chunked(data), "t")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for ours, streamed, theirs in zip(found, stream, archive, strict=True):
            assert ours == streamed
            assert (ours.name, ours.size) == (theirs.name, theirs.size)
            assert (ours.kind, ours.mode) == (KINDS.get(theirs.type, "file"), theirs.mode & 0o7777)
            assert ours.mtime_ns / 1e9 == pytest.approx(theirs.mtime, abs=1e-5)
            assert (ours.link_target or "") == theirs.linkname
            assert (ours.header_offset, ours.data_offset) == (theirs.offset, theirs.offset_data)
            if theirs.sparse:
                assert list(ours.sparse) == [extent for extent in theirs.sparse if extent[1]]
            elif theirs.isreg():
                assert b"".join(map(bytes, stream.data())) == archive.extractfile(theirs).read()
    assert [one.end_offset for one in found[:-1]] == [one.header_offset for one in found[1:]]


@settings(max_examples=60)
@given(archives)
def test_both_readers_agree_with_tarfile(data):
    assert_agrees_with_tarfile(data)


@pytest.mark.parametrize("path", REAL_TARS)
def test_real_archives_read_as_tarfile_reads_them(path):
    assert_agrees_with_tarfile(path.read_bytes())


def test_ustar_prefixes_and_global_records():
    assert_agrees_with_tarfile(tar_of(member("d" * 120 + "/f"), format=tarfile.USTAR_FORMAT))
    listed = member("a"), member("b", mtime=7.5), member("c", mtime=8.5), member("d")
    data = tar_of(*listed, pax_headers={"mtime": "5"})
    assert_agrees_with_tarfile(data)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_size_too_large_for_octal(form):
    header = member("big", size=1 << 40)[0].tobuf(form)
    assert next(TarStream(iter([header]), "t")).size == 1 << 40


@settings(max_examples=60)
@given(archives, st.data(), st.sampled_from(READERS))
def test_any_cut_is_an_error_or_lacks_the_end_marker(data, draw, read):
    ends = [one.end_offset for one in scan(data, "t")]
    near_a_block = st.integers(0, ends[-1] // 512).map(lambda block: block * 512)
    size = draw.draw(st.integers(0, ends[-1]) | near_a_block)
    reader = read(data[:size], "t")
    if size in ends:
        assert len(list(reader)) == ends.index(size) + 1
        assert not reader.saw_end
    else:
        with pytest.raises(DataError, match="cut short"):
            list(reader)


@settings(max_examples=60)
@given(archives, st.data(), st.integers(1, 255), st.sampled_from(READERS))
def test_any_flipped_header_byte_is_caught(data, draw, flip, read):
    victim = draw.draw(st.sampled_from(list(scan(data, "t"))))
    header = draw.draw(st.sampled_from([victim.header_offset, victim.data_offset - 512]))
    index = draw.draw(st.integers(0, 511))
    damaged = bytearray(data)
    damaged[header + index] ^= flip
    if index in range(148, 156) and damaged[header + index] in b" \0":
        return  # it may be another spelling of the same checksum
    with pytest.raises(DataError, match="damaged"):
        list(read(bytes(damaged), "t"))


@pytest.mark.parametrize("read", READERS)
def test_archives_end_to_end(read):
    data = tar_of(member("a")) + tar_of(member("b"))
    whole, first, open_ended = read(data, "t"), read(data, "t", stop_at_end=True), data[:10752]
    assert ([one.name for one in whole], whole.saw_end) == (["a", "b"], True)
    assert ([one.name for one in first], first.saw_end) == (["a"], True)
    reader = read(open_ended, "t")
    assert (len(list(reader)), reader.saw_end) == (2, False)


@pytest.mark.parametrize("size", [1, 100, 511, 513, 10241])
def test_a_header_may_lie_across_chunks(size):
    data = tar_of(member("a", b"1", mtime=1.5), member("b", mtime=2.5)) * 2
    assert list(TarStream(chunked(data, size), "t")) == list(scan(data, "t"))


def pax(body, flag=tarfile.XHDTYPE):
    return member("pax", body, type=flag)[0].tobuf() + body + bytes(-len(body) % 512)


def sparse(data=b"", **records):
    headers = {f"GNU.sparse.{key}": value for key, value in records.items()}
    return tar_of(member("sparse", data, pax_headers=headers))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (bytes(512) + tar_of(member("b")), "zeros in place of a header"),
        (bytes(1024) + b"garbage" * 99, "damaged header"),
        (member("x", size=1 << 30, type=b"L")[0].tobuf(), "header over the limit"),
        (pax(b"", b"g") * 9000, "header over the limit"),
        (member("x", size=-512)[0].tobuf(tarfile.GNU_FORMAT), "negative size"),
        (pax(b"0 path=x\n"), "malformed pax"),
        (pax(b"99 path=x\n"), "malformed pax"),
        (pax(b"11 size=-1\n") + tar_of(member("b")), "malformed number"),
        (pax(b"13 mtime=inf\n") + tar_of(member("b")), "malformed time"),
        (pax(b"9 path=x\n") + bytes(1024), "cut short"),
        (sparse(b"ab", size="9", map="5,1,2,1"), "malformed sparse map"),
        (sparse(b"ab", size="1", map="0,2"), "malformed sparse map"),
        (sparse(b"9999999\n".ljust(512), realsize="9", major="1", minor="0"), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_names_its_cause_and_the_last_good_member(read, tail, cause):
    with pytest.raises(DataError, match=f"^t: .*{cause}.*last good member, good"):
        list(read(member("good")[0].tobuf() + tail, "t"))


def test_members_and_padding_are_limited(monkeypatch):
    monkeypatch.setattr(tar, "MAX_MEMBERS", 2)
    assert len(list(scan(tar_of(member("a"), member("b")), "t"))) == 2
    with pytest.raises(DataError, match="limit of 2 members"):
        list(scan(tar_of(member("a"), member("b"), member("c")), "t"))
    monkeypatch.setattr(tar, "MAX_PADDING_BYTES", 2048)
    with pytest.raises(DataError, match="of padding"):
        list(scan(tar_of(member("a")), "t"))
