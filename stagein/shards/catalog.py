"""shards.parquet and samples.parquet, written as streams."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stagein.model import STATE_FOLDER
from stagein.paths import printable
from stagein.shards.files import Shard

CATALOG_FOLDER = f"{STATE_FOLDER}/catalog"
METADATA = {"stagein.format": "1"}
MEMBER = pa.struct([("field", pa.string()), ("offset", pa.int64()), ("bytes", pa.int64())])
_ROW_GROUP = 1 << 17
_SHARDS = pa.schema(
    [
        ("path", pa.string()),
        ("format", pa.string()),
        ("group", pa.string()),
        ("samples", pa.int64()),
        ("first_index", pa.int64()),
    ],
    METADATA,
)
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


class Catalog:
    """Takes the shards in the order of their samples."""

    def __init__(self, out: Path) -> None:
        self._folder = out / CATALOG_FOLDER
        self._shards: list[dict[str, Any]] = []
        self._pending: list[pa.Table] = []
        self._pending_rows = self._next_index = 0

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            file = stack.enter_context((self._folder / "samples.parquet").open("wb"))
            writer = pq.ParquetWriter(
                file,
                _SAMPLES,
                compression={"key": "zstd"},
                use_dictionary=["shard", "members.list.element.field"],
                column_encoding=dict.fromkeys(_NUMBERS + _MEMBER_NUMBERS, "DELTA_BINARY_PACKED"),
                write_statistics=["index", "key"],
                write_batch_size=1 << 14,
                store_schema=False,
            )
            self._writer = stack.enter_context(writer)
            self._writer.add_key_value_metadata(METADATA)
            self._closing = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        with self._closing:
            if kind is None:
                self._flush()
                with (self._folder / "shards.parquet").open("wb") as file:
                    pq.write_table(pa.Table.from_pylist(self._shards, _SHARDS), file)

    def add(self, shard: Shard, tables: Iterable[pa.Table], first_index: int | None = None) -> None:
        """Without `first_index`, its samples follow those of the shard before."""
        first = self._next_index = self._next_index if first_index is None else first_index
        path = printable(shard.data.path)
        for table in tables:
            for start in range(0, len(table), _ROW_GROUP):
                self._append(path, table.slice(start, _ROW_GROUP))
        group = shard.spec and shard.spec.group and printable(shard.spec.group)
        values = (path, shard.format, group, self._next_index - first, first)
        self._shards.append(dict(zip(_SHARDS.names, values, strict=True)))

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
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.concat_tables(self._pending).unify_dictionaries())
        self._pending, self._pending_rows = [], 0
