"""Rows to and from a Parquet file, a group at a time. Import it late: pyarrow is slow to load."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

METADATA = {"stagein.format": "1"}
_ROWS_IN_A_GROUP = 32_768


def write_rows(
    file: Path,
    columns: Mapping[str, str],
    rows: Iterator[tuple[object, ...]],
    constants: Mapping[str, object],
    **options: object,
) -> None:
    """`columns` gives each column's Arrow type. A row has those that are not among `constants`."""
    schema = pa.schema(columns.items(), METADATA)
    varying = [name for name in columns if name not in constants]
    with file.open("wb") as out, pq.ParquetWriter(out, schema, **options) as writer:
        while group := list(islice(rows, _ROWS_IN_A_GROUP)):
            values = {name: (value,) * len(group) for name, value in constants.items()}
            values.update(zip(varying, zip(*group, strict=True), strict=True))
            writer.write_batch(pa.RecordBatch.from_pydict(values, schema))


def read_rows(file: Path, columns: list[str]) -> Iterator[tuple[Any, ...]]:
    with file.open("rb") as stream:
        for batch in pq.ParquetFile(stream).iter_batches(columns=columns, use_threads=False):
            yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)
