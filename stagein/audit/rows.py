"""Parquet: an audit's rows, one for each file, and the catalog that its report draws on."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stagein.audit.result import AuditResult
from stagein.destination.records import Record
from stagein.paths import printable

FORMAT = 1
_ROWS_IN_A_GROUP = 32_768
_OF_THE_FILE = [
    ("path", pa.string()),
    ("bytes", pa.int64()),
    ("item", pa.string()),
    ("verified_by", pa.string()),
    ("status", pa.string()),
    ("problem", pa.string()),
]
_OF_THE_AUDIT = [
    *((name, pa.string()) for name in ("audit", "node", "dest", "version", "host", "created")),
    ("method", pa.string()),
    ("audited_at", pa.timestamp("ms")),  # UTC, as in the catalogs
    ("ok", pa.bool_()),
]
SCHEMA = pa.schema([*_OF_THE_FILE, *_OF_THE_AUDIT], metadata={"stagein.format": str(FORMAT)})


def write_rows(file: Path, name: str, result: AuditResult, records: Sequence[Record]) -> None:
    origin = result.receipt.origin
    texts = (name, result.node, result.dest, result.version, origin.host, origin.created)
    shared = [*map(printable, texts), result.method, int(result.audited_at * 1000), result.ok]
    rows = _rows(result, records)
    with file.open("wb") as out, pq.ParquetWriter(out, SCHEMA, compression="zstd") as writer:
        while group := list(itertools.islice(rows, _ROWS_IN_A_GROUP)):
            values = [*zip(*group, strict=True), *([value] * len(group) for value in shared)]
            columns = zip(values, SCHEMA.types, strict=True)
            arrays = [pa.array(column, kind) for column, kind in columns]
            writer.write_batch(pa.record_batch(arrays, schema=SCHEMA))


def _rows(result: AuditResult, records: Sequence[Record]) -> Iterator[tuple[object, ...]]:
    states: dict[str, tuple[str, str | None]] = {
        found.path: (status or found.kind, printable(found.problem))
        for status, findings in (
            ("mutable", result.changed_mutable),
            ("repaired", result.repaired),
            (None, result.problems),
        )
        for found in findings
    }
    if "." in states:
        yield ".", None, None, None, *states["."]
    for record in records:
        item, proof = printable(record.header.item), record.header.verified_by
        for entry in record.entries():
            if entry.kind != "folder" or entry.path in states:
                state = states.get(entry.path, ("ok", None))
                yield printable(entry.path), entry.size, item, proof, *state
    for path in result.foreign:
        yield printable(path), None, None, None, "foreign", None


def read_shards(catalog: Path) -> dict[str, tuple[str | None, int]]:
    with catalog.open("rb") as file:
        table = pq.ParquetFile(file).read(["path", "group", "samples"], use_threads=False)
    return {row["path"]: (row["group"], row["samples"]) for row in table.to_pylist()}
