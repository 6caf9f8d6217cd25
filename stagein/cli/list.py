"""List the data sets under ROOT, and the disk that each takes. No network, no hashing.

examples:
  stagein list /scratch/data
  stagein list /scratch/data --json
"""

import argparse
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stagein import api
from stagein.auditing.history import last_audit
from stagein.auditing.result import AuditSummary
from stagein.cli.command import Outcome
from stagein.destination.disk_space import free_bytes
from stagein.destination.layout import Destination
from stagein.destination.usage import Usage
from stagein.reports.markup import text_table
from stagein.reports.model import Cell, Span, Table, size
from stagein.units import counted, format_size

FAILED: dict[str, object] = {"datasets": []}
_HEADINGS = ("Data set", "Version", "Size", "Ready", "Holders", "Last use", "Last audit")
_HEADINGS_OF_DISK = ("Unfinished", "Kept")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a folder, which is searched to any depth")


def run(args: argparse.Namespace) -> Outcome:
    found = [(one, last_audit(Destination(one.path))) for one in api.datasets(args.root)]
    root = Destination.at(args.root).root
    free = free_bytes(root)
    fields = {"datasets": [_fields(*each) for each in found], "free_bytes": free}
    if not found:
        return Outcome(f"Nothing is staged under {root}.", fields)
    table = Table(_HEADINGS + _HEADINGS_OF_DISK, [_row(root, *each) for each in found])
    notes = Table((), [[_name(root, one), note] for one, _ in found for note in _notes(one)])
    total = sum(one.size + one.unfinished_bytes + one.previous_bytes for one, _ in found)
    summary = f"{counted(len(found), 'data set')}, {format_size(total)}; {format_size(free)} free."
    parts = (text_table(table), notes.rows and text_table(notes), summary)
    return Outcome("\n\n".join(map(str, filter(None, parts))), fields)


def _fields(usage: Usage, audit: AuditSummary | None) -> dict[str, Any]:
    return asdict(usage) | {
        "path": str(usage.path),
        "holders": [holder._asdict() for holder in usage.holders],
        "last_audit": audit and audit._asdict(),
    }


def _row(root: Path, usage: Usage, audit: AuditSummary | None) -> list[Cell]:
    audited = f"{_ago(audit.audited_at)}, {'ok' if audit.ok else 'damage'}" if audit else "never"
    return [
        _name(root, usage),
        usage.version or "-",
        size(usage.size),
        "yes" if usage.ready else "no",
        Span(str(len(usage.holders) or int(usage.held)), "number"),
        "now" if usage.held else _ago(usage.last_use) if usage.last_use else "never",
        audited,
        *(size(n) if n else Span("-", "number") for n in _other_bytes(usage)),
    ]


def _other_bytes(usage: Usage) -> tuple[int, int]:
    return usage.unfinished_bytes, usage.previous_bytes


def _name(root: Path, usage: Usage) -> str:
    return str(usage.path.relative_to(root) if root in usage.path.parents else usage.path)


def _notes(usage: Usage) -> list[str]:
    facts = {
        "is not ready:": usage.problem,
        "is a part:": usage.part,
        "is held by": "; ".join(map(str, usage.holders[:3])) + "; …" * bool(usage.holders[3:]),
        "keeps version": usage.previous_version,
        "was rolled back from version": usage.rolled_back_from,
    }
    return [f"{words} {fact}" for words, fact in facts.items() if fact]


def _ago(when: float) -> str:
    seconds = time.time() - when
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"
