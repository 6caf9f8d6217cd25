"""The catalogs of shards and of samples, written as streams."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stagein.destination.layout import Destination
from stagein.formats.registry import FORMATS
from stagein.formats.shard import Scan, Scanned, Shard
from stagein.parquet import METADATA, write_rows
from stagein.paths import printable
from stagein.runtime.cancellation import raise_if_cancelled

_ROW_GROUP = 1 << 17
_SHARDS = dict.fromkeys(["path", "format", "group"], "string")
_SHARDS |= dict.fromkeys(["samples", "first_index"], "int64")
_MEMBER = pa.struct([("field", pa.string()), ("offset", pa.int64()), ("bytes", pa.int64())])
# `shard` is a dictionary only on its way out: the file's schema says that it is text.
_SAMPLES = pa.schema(
    [
        pa.field("index", pa.int64(), nullable=False),
        pa.field("shard", pa.dictionary(pa.int32(), pa.string()), nullable=False),
        ("key", pa.string()),
        ("offset", pa.int64()),
        ("bytes", pa.int64()),
        ("tokens", pa.int64()),
        ("members", pa.list_(_MEMBER)),
    ]
)
_NUMBERS = ["index", "offset", "bytes", "tokens"]
_MEMBER_NUMBERS = ["members.list.element.offset", "members.list.element.bytes"]


def write_catalog(
    scans: Iterable[tuple[Shard, Scan]], out: Path, warnings: list[str], firsts: Sequence[int] = ()
) -> Scanned:
    """Writes the catalogs of shards and samples. Returns the scans without their rows.

    `firsts` gives each shard's first index. Without it, samples follow those of the shard before.
    """
    scanned: Scanned = []
    shard_rows: list[tuple[object, ...]] = []
    comparisons = {name: kind.comparison() for name, kind in FORMATS.items()}

    def sample_rows() -> Iterator[pa.Table]:
        index = 0
        for number, (shard, scan) in enumerate(scans):
            first = index = firsts[number] if firsts else index
            path = printable(shard.data.path)
            for table in FORMATS[shard.format].rows(shard, scan):
                raise_if_cancelled()
                for start in range(0, len(table), _ROW_GROUP):
                    yield _with_all_columns(table.slice(start, _ROW_GROUP), path, index + start)
                index += len(table)
            index = first + scan.samples  # a format may give no rows
            group = shard.spec.group and printable(shard.spec.group)
            shard_rows.append((path, shard.format, group, scan.samples, first))
            scanned.append((shard, scan._replace(rows=None)))
            warnings.extend(scan.facts.get("findings", ()))
            comparisons[shard.format].add(shard, scan)

    (tree := Destination(out)).catalog.mkdir(parents=True, exist_ok=True)
    _write_samples(tree.table("samples"), sample_rows())
    write_rows(tree.table("shards"), _SHARDS, iter(shard_rows), {})
    for comparison in reversed(comparisons.values()):
        warnings += comparison.findings()
    return scanned


def _with_all_columns(table: pa.Table, path: str, first_index: int) -> pa.Table:
    count = len(table)
    known = dict(zip(table.column_names, table.columns, strict=True))
    known["index"] = np.arange(first_index, first_index + count)
    known["shard"] = pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [path], safe=False)
    columns = [known[f.name] if f.name in known else pa.nulls(count, f.type) for f in _SAMPLES]
    return pa.Table.from_arrays(columns, schema=_SAMPLES)


def _write_samples(path: Path, tables: Iterator[pa.Table]) -> None:
    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            _SAMPLES,
            compression={"key": "zstd"},
            use_dictionary=["shard", "members.list.element.field"],
            column_encoding=dict.fromkeys(_NUMBERS + _MEMBER_NUMBERS, "DELTA_BINARY_PACKED"),
            write_statistics=["index", "key"],
            write_batch_size=1 << 14,
            store_schema=False,
        ) as writer,
    ):
        writer.add_key_value_metadata(METADATA)
        for first in tables:
            group, rows = [first], len(first)
            while rows < _ROW_GROUP and (table := next(tables, None)) is not None:
                group.append(table)
                rows += len(table)
            writer.write_table(pa.concat_tables(group).unify_dictionaries())
