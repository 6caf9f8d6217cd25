"""`files.parquet`: one row for each staged file or link, written as a stream."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stagein.destination.receipt import Origin
from stagein.destination.records import RecordHeader
from stagein.model import FileEntry
from stagein.paths import printable
from stagein.shards.catalog import METADATA

_ROWS_IN_A_GROUP = 32_768
_FILE_COLUMNS = [
    ("path", pa.string()),
    ("bytes", pa.int64()),
    ("sha256", pa.string()),
    ("link_target", pa.string()),
    ("item", pa.string()),
    ("verified_by", pa.string()),
]
_ORIGIN_COLUMNS = ["node", "host", "created"]
SCHEMA = pa.schema(
    [
        *_FILE_COLUMNS,
        *((name, pa.string()) for name in _ORIGIN_COLUMNS),
        ("staged_at", pa.timestamp("ms")),  # UTC; with a zone, DuckDB would need pytz to fetch it
    ],
    metadata=METADATA,
)
Listing = tuple[RecordHeader, Iterable[FileEntry]]


def write_files_catalog(file: Path, origin: Origin, listings: Iterable[Listing]) -> None:
    rows = _rows(listings)
    repeated = ["item", "verified_by", *_ORIGIN_COLUMNS, "staged_at"]
    with file.open("wb") as out, pq.ParquetWriter(out, SCHEMA, use_dictionary=repeated) as writer:
        while group := list(itertools.islice(rows, _ROWS_IN_A_GROUP)):
            *of_files, staged_at = zip(*group, strict=True)
            of_origin = [
                [printable(getattr(origin, name))] * len(group) for name in _ORIGIN_COLUMNS
            ]
            columns = zip([*of_files, *of_origin, staged_at], SCHEMA.types, strict=True)
            arrays = [pa.array(values, kind) for values, kind in columns]
            writer.write_batch(pa.record_batch(arrays, schema=SCHEMA))


def _rows(listings: Iterable[Listing]) -> Iterator[tuple[object, ...]]:
    for header, entries in listings:
        item, proof, staged_at = printable(header.item), header.verified_by, header.staged_at * 1000
        for path, kind, size, _, sha256, _, target, _ in entries:
            if kind != "folder":
                yield (
                    printable(path),
                    size,
                    sha256,
                    target and printable(target),
                    item,
                    proof,
                    staged_at,
                )
