"""The bytes of a raw MDS shard: a count, offsets, a description of the columns, then samples."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagein.formats.reading import WINDOW_BYTES, Buffer, release
from stagein.formats.shard import damaged
from stagein.paths import printable

Numbers = NDArray[np.int64]
_MAX_CONFIG_BYTES = 16 << 20
_WINDOW_SAMPLES = 1 << 16
_TOKEN_NAMES = ("input_ids", "tokens", "token_ids")
_TOKEN_TYPES = ("int16", "uint16", "int32", "uint32", "int64", "uint64")
_INTEGERS = {"int": "<i8"} | {
    f"{sign}int{8 * width}": f"<{sign or 'i'}{width}"
    for sign in ("", "u")
    for width in (1, 2, 4, 8)
}
_VALUE_BYTES = {name: int(code[2]) for name, code in _INTEGERS.items()} | {
    f"float{8 * width}": width for width in (2, 4, 8)
}


class Column(NamedTuple):
    name: str
    encoding: str
    size: int | None  # None if each sample gives its own


def starts_as_shard(head: bytes) -> bool:
    """Whether the first offset leaves room for the others and for a description of the columns."""
    count, first = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    return 0 < first - 4 * (count + 2) <= _MAX_CONFIG_BYTES


def read_offsets(raw: Buffer, path: str) -> Numbers:
    """The N + 1 offsets that follow the count N, in a shard or in the .meta file of a text one."""
    count = int.from_bytes(raw[:4], "little")
    if (needed := 4 * (count + 2)) > len(raw):
        cause = (
            f"has {len(raw):,} bytes, but its header of {count:,} samples alone takes {needed:,}"
        )
        raise damaged(path, cause)
    offsets = np.frombuffer(raw[4:needed], "<u4").astype(np.int64)
    if (backward := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = int(backward[0])
        cause = (
            f"has offsets that run backward at sample {at:,}: {offsets[at]:,}, {offsets[at + 1]:,}"
        )
        raise damaged(path, cause)
    return offsets


def read_config(raw: Buffer, offsets: Numbers, path: str) -> dict[str, Any]:
    """The JSON between the offsets and the first sample, once the offsets fit the file."""
    start, end = 4 * (len(offsets) + 1), int(offsets[0])
    if offsets[-1] != len(raw):
        raise damaged(path, f"has {len(raw):,} bytes, but its offsets end at {offsets[-1]:,}")
    if end < start:
        raise damaged(path, f"has its first sample at byte {end:,}, in a header of {start:,} bytes")
    try:
        config = json.loads(raw[start : min(end, start + _MAX_CONFIG_BYTES)])
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise damaged(path, f"has no JSON description of its columns at bytes {start:,} to {end:,}")
    return config


def columns_of(config: dict[str, Any], path: str) -> list[Column]:
    lists: list[Any] = [config.get(f"column_{key}") for key in ("names", "encodings", "sizes")]
    if all(isinstance(values, list) and len(values) == len(lists[0]) for values in lists):
        columns = [
            Column(name, kind, size or None) for name, kind, size in zip(*lists, strict=True)
        ]
        if all(
            isinstance(name, str)
            and isinstance(encoding, str)
            and (size is None or (type(size) is int and 0 < size < 1 << 32))
            for name, encoding, size in columns
        ):
            return columns
    raise damaged(path, "does not give a name, an encoding and a size for each column")


def spans(offsets: Numbers) -> dict[str, Any]:
    return {"offset": offsets[:-1], "bytes": np.diff(offsets)}


def read_rows(raw: Buffer, offsets: Numbers, columns: list[Column], path: str) -> pa.Table:
    """The catalog's columns. Checks that each sample's columns and arrays fill it exactly."""
    tables = []
    for first, last in _windows(offsets):
        tables.append(_SampleRange(raw, offsets[first : last + 1], first, path).rows(columns))
        release(raw)
    return pa.concat_tables(tables) if tables else pa.table(spans(offsets))


def _windows(offsets: Numbers) -> Iterator[tuple[int, int]]:
    first, count = 0, len(offsets) - 1
    while first < count:
        last = int(np.searchsorted(offsets, offsets[first] + WINDOW_BYTES))
        last = min(last, first + _WINDOW_SAMPLES, count)
        yield first, last
        first = last


def _token_column(columns: list[Column]) -> Column | None:
    arrays = [column for column in columns if column.encoding.partition(":")[0] == "ndarray"]
    named = [column for column in arrays if column.name in _TOKEN_NAMES]
    typed = [column for column in arrays if _array_type(column) in _TOKEN_TYPES]
    return next(iter(named + typed), None)


def _array_type(column: Column) -> str:
    return f"{column.encoding}:".split(":")[1]


class _SampleRange:
    """A run of samples, read a column at a time."""

    def __init__(self, raw: Buffer, offsets: Numbers, first: int, path: str) -> None:
        self._bytes = np.frombuffer(raw, np.uint8)
        self._offsets, self._first, self._path = offsets, first, path

    def rows(self, columns: list[Column]) -> pa.Table:
        rows, token_column = spans(self._offsets), _token_column(columns)
        for column, (start, size) in zip(columns, self._locate(columns), strict=True):
            if column.name == "id" and (keys := self._keys(column, start, size)) is not None:
                rows["key"] = keys
            if column.encoding.partition(":")[0] == "ndarray":
                values = self._array_lengths(column, start, size)
                if column is token_column and values is not None:
                    rows["tokens"] = values
        return pa.table(rows)

    def _locate(self, columns: list[Column]) -> list[tuple[Numbers, Numbers]]:
        """Where each column starts in each sample, and its size."""
        head, lengths = self._offsets[:-1], np.diff(self._offsets)
        head_bytes = 4 * sum(column.size is None for column in columns)
        start, located = head + head_bytes, []
        for column in columns:
            if column.size is None:
                size, head = self._numbers(head, "<u4").astype(np.int64), head + 4
            else:
                size = np.full(len(head), column.size)
            located.append((start, size))
            start = start + size
        self._require_equal(lengths, start - self._offsets[:-1], "its columns take")
        return located

    def _array_lengths(self, column: Column, start: Numbers, size: Numbers) -> Numbers | None:
        """How many values each array has; None for a type that is not known here."""
        dtype = _array_type(column)
        if dtype and dtype not in _VALUE_BYTES:
            return None
        if column.encoding.count(":") > 1:  # it names its shape, so it is data alone
            return size // _VALUE_BYTES[dtype]
        # Without a type in the encoding, a first byte gives the bits of a value, plus 0 to 2.
        width = _VALUE_BYTES[dtype] if dtype else self._numbers(start, "u1") >> 3
        at = start + (not dtype)
        packed = self._numbers(at, "u1").astype(np.int64)
        axes, axis_bytes = packed >> 2, 1 << (packed & 3)
        values = np.ones(len(at))
        for axis in range(axes.max()):
            wide = self._numbers(at + 1 + axis * axis_bytes, "<u8")
            length = wide & (np.uint64(2**64 - 1) >> (64 - 8 * axis_bytes).astype(np.uint64))
            values = np.minimum(np.where(axis < axes, values * length, values), 2.0**50)
        counts = values.astype(np.int64)
        needed = at - start + 1 + axes * axis_bytes + counts * width
        self._require_equal(size, needed, "its shape takes", f"the array {column.name!r} of ")
        return counts

    def _keys(self, column: Column, start: Numbers, size: Numbers) -> pa.Array | None:
        if (code := _INTEGERS.get(column.encoding)) and column.size == int(code[2]):
            return pa.array(self._numbers(start, code)).cast(pa.string())
        if column.encoding not in ("str", "str_int", "bytes"):
            return None
        # Every other element of this array is a key, and the rest is what lies between them.
        bounds = np.stack([start, start + size], axis=1).ravel()
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self._bytes)]
        pieces = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        keys = pieces.take(np.arange(0, len(pieces), 2))
        try:
            return keys.cast(pa.string())
        except pa.ArrowInvalid:
            texts = (key.decode(errors="surrogateescape") for key in keys.to_pylist())
            return pa.array(map(printable, texts), pa.string())

    def _numbers(self, at: Numbers, code: str) -> NDArray[Any]:
        """The number at each position. Past the end it is nonsense, which a size check catches."""
        places = at[:, None] + np.arange(np.dtype(code).itemsize)
        return self._bytes.take(places, mode="clip").view(code).ravel()

    def _require_equal(self, has: Numbers, needs: Numbers, verb: str, part: str = "") -> None:
        if (wrong := np.flatnonzero(has != needs)).size:
            at = int(wrong[0])
            place = f"{part}sample {self._first + at:,}"
            raise damaged(
                self._path, f"has {has[at]:,} bytes for {place}, but {verb} {needs[at]:,}"
            )
