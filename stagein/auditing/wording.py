"""What the report of an audit says, in every form."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stagein.auditing.result import AuditResult, AuditSummary, DamageFound, Finding, Group
from stagein.destination.readiness import part_note
from stagein.reports.model import (
    Cell,
    Report,
    Span,
    Table,
    Tone,
    bar,
    code,
    listing,
    number,
    size,
    utc,
)
from stagein.units import counted, format_duration, format_size

_MOST_LISTED = 100
_MOST_GROUPS = 12
METHODS = {"pieces": "piece hashes (xxh3)", "sha256": "sha256"}
_HARMS = {
    "changed": "changed",
    "missing": "missing",
    "cut": "cut short",
    "link": "wrong link",
    "replaced": "replaced",
    "unreadable": "unreadable",
    "touched": "touched",
    "unfinished": "unfinished update",
}


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    detail: str


def verdict(result: AuditResult) -> Verdict:
    if result.problems:
        kinds = Counter(found.kind for found in result.problems)
        tally = ", ".join(f"{count:,} {_HARMS[kind]}" for kind, count in kinds.most_common())
        problems = counted(len(result.problems), "problem")
        if set(kinds) == {"touched"} and result.finished:
            detail = "The content is whole, but stagein check goes by mtimes, and fails."
            return Verdict("warn", f"Not ready: {tally}", detail)
        detail = f"The data is not version {result.version} as it was staged: {tally}."
        return Verdict("bad", f"Damaged: {problems}", detail)
    if not result.ok:
        return Verdict("warn", "Not finished", "No damage is known, but nothing is proven.")
    whole = "Every byte" + (" outside the mutable files" if result.changed_mutable else "")
    detail = f"{whole} was read from the disk, and matches version {result.version}."
    if result.repaired:
        fetched = format_size(result.bytes_fetched)
        detail = f"Repaired {counted(len(result.repaired), 'file')}, fetching {fetched}. {detail}"
    return Verdict("good", "Repaired" if result.repaired else "Intact", detail)


def has_stopped(result: AuditResult) -> bool:
    """Whether its error says why it could not go on, and not just what is damaged."""
    return result.error is not None and not isinstance(result.error, DamageFound)


def _notes(result: AuditResult) -> list[str]:
    """What a reader must know to weigh the verdict."""
    said = []
    if has_stopped(result):
        lead = "The repair did not finish. " if result.finished else ""
        said.append(lead + " ".join(str(result.error).split()))
    if result.unsaved:
        said.append(unsaved_note(result))
    if result.receipt.origin.part:
        said.append(part_note(result.receipt.origin))
    return said


def unsaved_note(result: AuditResult) -> str:
    return f"No mark was saved, so stagein check knows nothing of this audit: {result.unsaved}."


def outcome(summary: AuditSummary) -> str:
    if not summary.ok:
        return counted(summary.problems, "problem") if summary.problems else "not finished"
    return f"{summary.repaired:,} repaired" if summary.repaired else "intact"


def report_of(result: AuditResult) -> Report:
    """Long lists are cut. The JSON report has them whole."""
    tone, headline, detail = verdict(result)
    receipt, origin = result.receipt, result.receipt.origin
    figures = {
        "Files": f"{receipt.files:,}",
        **({"Samples": f"{receipt.samples:,}"} if receipt.shards else {}),
        "Read from disk": format_size(result.bytes_read),
        "Time": format_duration(result.seconds),
        "Foreign files": f"{len(result.foreign):,}",
    }
    facts = {
        "Node": result.node,
        "Folder": result.dest,
        "Source": origin.source,
        "Version": result.version,
        "Manifest host": origin.host,
        "Manifest created": origin.created,
        "Staged": utc(receipt.published_at),
        "Audited": utc(result.audited_at),
        "Compared by": METHODS[result.method],
    }
    repair = code(f"stagein audit {shlex.quote(result.dest)} --repair")
    fix: Cell = [
        "To apply the fixes, switch on",
        code("repair"),
        "in the audit's form, or run",
        repair,
        f"on {result.node}.",
    ]
    mended = "Each was mended, and then read from the disk again."
    kept = "They are no failure, and are not restored."
    foreign = "stagein did not write these. They are no failure, and are left alone."
    left = "They are no part of this version, and were not read. stagein sync takes them out."
    warned = "The data came like this from its source, so no repair changes it."
    tables = [
        _findings("Problems", result.problems, "bad", fix),
        _findings("Repaired", result.repaired, "good", mended),
        listing("Edits saved in .stagein/displaced/", result.displaced, _MOST_LISTED),
        listing("Warnings at staging", receipt.warnings, _MOST_LISTED, warned),
        _proofs(result),
        _groups(result.groups),
        _findings("Mutable files that jobs have changed", result.changed_mutable, "neutral", kept),
        listing("Leftovers", result.leftovers, _MOST_LISTED, left),
        listing("Foreign files", result.foreign, _MOST_LISTED, foreign),
        _history(result.history),
    ]
    notes = [f"Note: {note}" for note in _notes(result)]
    if any(table.left_out for table in tables):
        notes.append("Long lists are cut here. The JSON report has them whole.")
    shown = {name: code(value) for name, value in facts.items()}
    subject = f"{result.dest} on {result.node}"
    return Report(headline, tone, subject, [detail, *notes], figures, shown, tables)


def _findings(title: str, findings: Sequence[Finding], tone: Tone, lead: Cell) -> Table:
    rows: list[list[Cell]] = []
    for path, problem, kind, fix in findings[:_MOST_LISTED]:
        detail = problem.removeprefix(_HARMS[kind]).removeprefix(": ").strip()
        rows.append([code(path), [Span(_HARMS[kind], tone), detail], fix])
    return Table(("File", "Problem", "Fix"), rows, title, lead, len(findings) - len(rows))


def _proofs(result: AuditResult) -> Table:
    badges = {"hash": Span("by hash", "good"), "generated": Span("generated", "neutral")}
    rows: list[list[Cell]] = []
    for what, files, total, basis, at_staging, now in result.proofs:
        badge = badges.get(basis, Span(f"by {basis}", "warn"))
        rows.append([what, number(files), size(total), badge, at_staging, now])
    headings = ("Data", "Files", "Size", "Proof", "At staging", "In this audit")
    return Table(headings, rows, "What is proven")


def _groups(groups: Sequence[Group]) -> Table:
    if len(groups) > _MOST_GROUPS:
        largest, rest = groups[: _MOST_GROUPS - 1], groups[_MOST_GROUPS - 1 :]
        sums = map(sum, zip(*(group[1:] for group in rest), strict=True))
        groups = [*largest, Group(f"({len(rest):,} others)", *sums)]
    most_bytes = max((group.size for group in groups), default=0)
    most_samples = max((group.samples for group in groups), default=0)
    rows = [
        [code(name), number(files), size(total), bar(total, most_bytes)]
        + [number(samples), bar(samples, most_samples)] * bool(most_samples)
        for name, files, total, samples in groups
    ]
    headings = ["Group", "Files", "Size", ""] + ["Samples", ""] * bool(most_samples)
    return Table(headings, rows, "By group")


def _history(history: Sequence[AuditSummary]) -> Table:
    rows: list[list[Cell]] = [
        [
            utc(earlier.audited_at),
            Span(outcome(earlier), "good" if earlier.ok else "bad"),
            code(earlier.version),
            METHODS[earlier.method],
            size(earlier.bytes_read),
            Span(format_duration(earlier.seconds), "number"),
        ]
        for earlier in history
    ]
    headings = ("When", "Result", "Version", "Compared by", "Read", "Time")
    return Table(headings, rows, "Earlier audits")
