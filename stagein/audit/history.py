"""A destination's earlier audits: a short list of the latest, and the rows of each."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from stagein.audit.result import AuditResult, AuditSummary
from stagein.destination.durable import make_folders, replacing, write_atomically
from stagein.destination.layout import Destination, encode_state, read_state
from stagein.destination.records import Record
from stagein.errors import DestinationError

_AUDITS_LISTED = 30


def audits_folder(destination: Destination) -> Path:
    """One Parquet file for each audit, under a name that no other node's audit has."""
    return destination.state / "audits"


def last_audit(destination: Destination) -> AuditSummary | None:
    """The latest audit, which may be of an earlier version than the staged one."""
    return next(iter(earlier_audits(destination)), None)


def earlier_audits(destination: Destination) -> list[AuditSummary]:
    """The audits so far, latest first. A list that cannot be read is no reason to fail an audit."""
    try:
        stored = read_state(_list_file(destination)) or {"audits": []}
        return [AuditSummary(**fields) for fields in stored["audits"]]
    except (DestinationError, OSError, KeyError, TypeError):
        return []


def remember(destination: Destination, result: AuditResult, records: Sequence[Record]) -> None:
    from stagein.audit.rows import write_rows  # pyarrow is slow to import

    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(result.audited_at))}"
    name += f"-{secrets.token_hex(6)}"
    make_folders(folder := audits_folder(destination))
    with replacing(folder / f"{name}.parquet", destination.state) as temporary:
        write_rows(temporary, name, result, records)
    listed = [summary._asdict() for summary in [result.summary, *result.history][:_AUDITS_LISTED]]
    write_atomically(_list_file(destination), encode_state({"audits": listed}))


def _list_file(destination: Destination) -> Path:
    return destination.state / "audits.json"
