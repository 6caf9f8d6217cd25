"""shards.parquet and samples.parquet, written as streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stagein.model import STATE_FOLDER
from stagein.parquet import METADATA, write_rows
from stagein.paths import printable
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.shards.files import Shard

CATALOG_FOLDER = f"{STATE_FOLDER}/catalog"
MEMBER = pa.struct([("field", pa.string()), ("offset", pa.int64()), ("bytes", pa.int64())])
_ROW_GROUP = 1 << 17
_SHARDS = dict.fromkeys(["path", "format", "group"], "string")
_SHARDS |= dict.fromkeys(["samples", "first_index"], "int64")
# `shard` is a dictionary only on its way out: the file's schema says that it is text.
_SAMPLES = pa.schema(
    [
        pa.field("index", pa.int64(), nullable=False),
        pa.field("shard", pa.dictionary(pa.int32(), pa.string()), nullable=False),
        ("key", pa.string()),
        ("offset", pa.int64()),
        ("bytes", pa.int64()),
        ("tokens", pa.int64()),
        ("members", pa.list_(MEMBER)),
    ]
)
_NUMBERS = ["index", "offset", "bytes", "tokens"]
_MEMBER_NUMBERS = ["members.list.element.offset", "members.list.element.bytes"]


@contextmanager
def open_catalog(out: Path) -> Iterator["Catalog"]:
    (folder := out / CATALOG_FOLDER).mkdir(parents=True, exist_ok=True)
    with (
        (folder / "samples.parquet").open("wb") as file,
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
        yield (catalog := Catalog(writer))
        catalog.flush()
    write_rows(folder / "shards.parquet", _SHARDS, iter(catalog.shards), {})


class Catalog:
    """Takes the shards in the order of their samples."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self.shards: list[tuple[object, ...]] = []
        self._pending: list[pa.Table] = []
        self._pending_rows = self._next_index = 0

    def add(self, shard: Shard, tables: Iterable[pa.Table], first_index: int | None = None) -> None:
        """Adds a shard. Without `first_index`, its samples follow those of the shard before."""
        first = self._next_index = self._next_index if first_index is None else first_index
        path = printable(shard.data.path)
        for table in tables:
            raise_if_cancelled()
            for start in range(0, len(table), _ROW_GROUP):
                self._append(path, table.slice(start, _ROW_GROUP))
        group = shard.spec and shard.spec.group and printable(shard.spec.group)
        self.shards.append((path, shard.format, group, self._next_index - first, first))

    def _append(self, path: str, table: pa.Table) -> None:
        count = len(table)
        known = dict(zip(table.column_names, table.columns, strict=True))
        known["index"] = np.arange(self._next_index, self._next_index + count)
        known["shard"] = pa.DictionaryArray.from_arrays(
            np.zeros(count, np.int32), [path], safe=False
        )
        columns = [
            known[field.name] if field.name in known else pa.nulls(count, field.type)
            for field in _SAMPLES
        ]
        self._pending.append(pa.Table.from_arrays(columns, schema=_SAMPLES))
        self._next_index += count
        self._pending_rows += count
        if self._pending_rows >= _ROW_GROUP:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.concat_tables(self._pending).unify_dictionaries())
        self._pending, self._pending_rows = [], 0
