"""Parquet: an audit's rows, one for each file, and the catalog that its report draws on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from stagein import parquet
from stagein.audit.result import AuditResult
from stagein.destination.records import Record
from stagein.paths import printable

_COLUMNS = {
    "path": "string",
    "bytes": "int64",
    **dict.fromkeys(["item", "verified_by", "status", "problem", "audit", "node"], "string"),
    **dict.fromkeys(["dest", "version", "host", "created", "method"], "string"),
    "audited_at": "timestamp[ms]",  # UTC, as in the catalogs
    "ok": "bool",
}


def write_rows(file: Path, name: str, result: AuditResult, records: Sequence[Record]) -> None:
    origin = result.receipt.origin
    texts = {"audit": name, "host": origin.host, "created": origin.created}
    texts |= {key: getattr(result, key) for key in ("node", "dest", "version", "method")}
    constants: dict[str, object] = {key: printable(text) for key, text in texts.items()}
    constants |= {"audited_at": int(result.audited_at * 1000), "ok": result.ok}
    parquet.write_rows(file, _COLUMNS, _rows(result, records), constants, compression="zstd")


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
    rows = parquet.read_rows(catalog, ["path", "group", "samples"])
    return {path: (group, samples) for path, group, samples in rows}
