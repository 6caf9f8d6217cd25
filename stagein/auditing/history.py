"""A destination's earlier audits: a short list of the latest, and the rows of each."""

import secrets
import time
from collections.abc import Iterator

from stagein.auditing.result import AuditResult, AuditSummary
from stagein.destination.durable import make_folders, replacing, write_atomically
from stagein.destination.layout import CATALOG_ENDING, Destination, encode_state, read_state
from stagein.destination.records import Records
from stagein.errors import DestinationError
from stagein.paths import printable

_AUDITS_LISTED = 30
_COLUMNS = {
    "path": "string",
    "bytes": "int64",
    **dict.fromkeys(["item", "verified_by", "status", "problem", "audit", "node"], "string"),
    **dict.fromkeys(["dest", "version", "host", "created", "method"], "string"),
    "audited_at": "timestamp[ms]",  # UTC, as in the catalogs
    "ok": "bool",
}


def last_audit(destination: Destination) -> AuditSummary | None:
    """The latest audit, which may be of an earlier version than the staged one."""
    return next(iter(earlier_audits(destination)), None)


def earlier_audits(destination: Destination) -> list[AuditSummary]:
    """The audits so far, latest first. A list that cannot be read is no reason to fail an audit."""
    try:
        stored = read_state(destination.audit_list) or {"audits": []}
        return [AuditSummary(**fields) for fields in stored["audits"]]
    except (DestinationError, OSError, KeyError, TypeError):
        return []


def remember(destination: Destination, result: AuditResult, records: Records) -> None:
    """Adds one Parquet file, under a name that no other node's audit has."""
    from stagein.parquet import write_rows  # pyarrow is slow to import

    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(result.audited_at))}"
    name += f"-{secrets.token_hex(6)}"
    origin = result.receipt.origin
    texts = {"audit": name, "host": origin.host, "created": origin.created}
    texts |= {key: getattr(result, key) for key in ("node", "dest", "version", "method")}
    constants: dict[str, object] = {key: printable(text) for key, text in texts.items()}
    constants |= {"audited_at": int(result.audited_at * 1000), "ok": result.ok}
    make_folders(folder := destination.audits)
    with replacing(folder / f"{name}{CATALOG_ENDING}", destination.state) as temporary:
        write_rows(temporary, _COLUMNS, _rows(result, records), constants, compression="zstd")
    listed = [summary._asdict() for summary in [result.summary, *result.history][:_AUDITS_LISTED]]
    write_atomically(destination.audit_list, encode_state({"audits": listed}))


def _rows(result: AuditResult, records: Records) -> Iterator[tuple[object, ...]]:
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
