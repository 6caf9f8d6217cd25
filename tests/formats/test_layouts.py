"""The parsers of MDS shards and of document lengths: a result or a DataError, on any bytes."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagein.errors import DataError
from stagein.formats.mds.entries import spec_for
from stagein.formats.mds.scanning import scan_raw
from stagein.formats.tokens import read_lengths
from stagein.shards import check_shard, notes
from tests.shards.helpers import MDS_CONFIG, mds_entry, put, small_mds
from tests.support.make_shards import mds_shard

RAW = small_mds([b"a", b"bb", b"ccc"])
FIRST_SAMPLE = int.from_bytes(RAW[4:8], "little")


def patched(raw, at, new):
    return raw[:at] + new + raw[at + len(new) :]


def npy(values, dtype="<i8"):
    file = io.BytesIO()
    np.save(file, np.array(values, dtype))
    return file.getvalue()


def mutations(raw):
    place = st.integers(0, len(raw) - 1)
    overwritten = st.builds(patched, st.just(raw), place, st.binary(min_size=1, max_size=4))
    return overwritten | place.map(lambda end: raw[:end])


def test_rows_give_each_samples_key_tokens_and_place():
    rows = scan_raw(RAW, "s.mds").rows.to_pydict()
    assert rows["key"] == ["a", "bb", "ccc"]
    assert rows["tokens"] == [1, 2, 3]
    assert rows["bytes"] == [15, 20, 25]
    assert rows["offset"] == [FIRST_SAMPLE, FIRST_SAMPLE + 15, FIRST_SAMPLE + 35]


def test_a_key_that_is_not_utf8_is_escaped():
    assert scan_raw(small_mds([b"\xff", b"b"]), "s.mds").rows["key"].to_pylist() == ["\\xff", "b"]


def test_a_shard_is_read_across_windows():
    config = MDS_CONFIG | {"column_names": ["id"], "column_encodings": ["int"], "column_sizes": [8]}
    raw = mds_shard(config, [struct.pack("<q", -number) for number in range(70_000)])
    assert scan_raw(raw, "s.mds").rows["key"].to_pylist() == [str(-n) for n in range(70_000)]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "has 0 bytes, but its header"),
        (RAW[:-1], f"has {len(RAW) - 1} bytes, but its offsets end at {len(RAW)}"),
        (small_mds([b"a"]), "has 1 samples, but its index says 3"),
        (patched(RAW, 8, bytes(4)), "run backward at sample 0"),
        (patched(RAW, 4, bytes(4)), "first sample at byte 0"),
        (patched(RAW, 8, struct.pack("<I", FIRST_SAMPLE + 14)), "14 bytes for sample 0.* take 15"),
        (patched(RAW, FIRST_SAMPLE + 10, b"\2"), "6 bytes for the array 'input_ids'.* takes 10"),
        (patched(RAW, 20, b"["), "no JSON description"),
        (RAW.replace(b'"id"', b'"ix"'), "has the columns .*'ix'.* index says .*'id'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_disagrees_with_its_entry_is_named(raw, message):
    with pytest.raises(DataError, match=f"^s.mds .*{message}"):
        scan_raw(raw, "s.mds", mds_entry("s.mds", RAW))


@settings(max_examples=400)
@given(mutations(RAW))
def test_any_bytes_give_rows_inside_the_shard_or_a_data_error(raw):
    try:
        rows = scan_raw(raw, "s.mds").rows.to_pylist()
    except DataError:
        return
    assert all(row["offset"] + row["bytes"] <= len(raw) for row in rows)


@pytest.mark.parametrize("dtype", ["<i8", ">i8", "<u4", "u1", "<i2"])
def test_lengths_of_any_integer_type_are_read(dtype):
    (lengths,) = read_lengths(io.BytesIO(npy([3, 0, 100], dtype)), "x.npy")
    assert lengths.tolist() == [3, 0, 100]


@pytest.mark.parametrize(
    "content",
    [npy([1.5], "<f8"), npy([[1, 2]]), npy([-1]), npy([1, 2])[:-1], npy([1 << 63], "<u8")],
)
def test_lengths_that_cannot_be_are_refused(content):
    with pytest.raises(DataError, match=r"^x\.npy "):
        list(read_lengths(io.BytesIO(content), "x.npy"))


@settings(max_examples=400)
@given(mutations(npy([3, 0, 100])))
def test_any_bytes_give_lengths_or_a_data_error(content):
    try:
        batches = list(read_lengths(io.BytesIO(content), "x.npy"))
    except DataError:
        return
    assert all(lengths.min() >= 0 for lengths in batches)


def test_a_note_is_found_after_a_rename_but_not_when_stale_or_torn(tmp_path):
    file, folder = put(tmp_path / "work", RAW), tmp_path / "notes"
    spec = spec_for(mds_entry("s.mds", RAW), "raw_data")
    check_shard(file, "s.mds", spec, folder)
    file = file.rename(tmp_path / "s.mds")
    assert notes.load(folder, file, "s.mds", spec).rows["key"].to_pylist() == ["a", "bb", "ccc"]

    other = put(tmp_path / "other", RAW.replace(b"ccc", b"ddd"))
    assert notes.load(folder, other, "s.mds", spec) is None
    (note,) = folder.iterdir()
    note.write_bytes(note.read_bytes().replace(b"ccc", b"ddd"))
    assert notes.load(folder, file, "s.mds", spec) is None
