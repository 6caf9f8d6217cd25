"""What every form of the report says, and how much of a long list it shows."""

import shlex
from collections import Counter
from typing import Literal, NamedTuple

from stagein.audit.markup import utc
from stagein.audit.result import AuditResult, AuditSummary, DamageFound, Group
from stagein.units import counted, format_size

MOST_LISTED = 100
_MOST_GROUPS = 12
METHODS = {"pieces": "piece hashes (xxh3)", "sha256": "sha256"}
HARMS = {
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
    tone: Literal["good", "warn", "bad"]
    headline: str
    detail: str


def verdict(result: AuditResult) -> Verdict:
    if result.problems:
        kinds = Counter(found.kind for found in result.problems)
        tally = ", ".join(f"{count:,} {HARMS[kind]}" for kind, count in kinds.most_common())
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


def notes(result: AuditResult) -> list[str]:
    """What a reader must know to weigh the verdict."""
    said = []
    if has_stopped(result):
        lead = "The repair did not finish. " if result.finished else ""
        said.append(lead + " ".join(str(result.error).split()))
    if result.unsaved:
        said.append(unsaved_note(result))
    if only := result.receipt.origin.only:
        said.append(f"Only a part of the manifest is staged: {', '.join(only)}.")
    return said


def unsaved_note(result: AuditResult) -> str:
    return f"No mark was saved, so stagein check knows nothing of this audit: {result.unsaved}."


def facts(result: AuditResult) -> dict[str, str]:
    origin = result.receipt.origin
    return {
        "Node": result.node,
        "Folder": result.dest,
        "Source": origin.source,
        "Version": result.version,
        "Manifest host": origin.host,
        "Manifest created": origin.created,
        "Staged": utc(result.receipt.published_at),
        "Audited": utc(result.audited_at),
        "Compared by": METHODS[result.method],
    }


def charted(result: AuditResult) -> list[Group]:
    if len(result.groups) <= _MOST_GROUPS:
        return list(result.groups)
    largest, rest = result.groups[: _MOST_GROUPS - 1], result.groups[_MOST_GROUPS - 1 :]
    sums = map(sum, zip(*(group[1:] for group in rest), strict=True))
    return [*largest, Group(f"({len(rest):,} others)", *sums)]


def outcome(summary: AuditSummary) -> str:
    if not summary.ok:
        return counted(summary.problems, "problem") if summary.problems else "not finished"
    return f"{summary.repaired:,} repaired" if summary.repaired else "intact"


def left_out(count: int) -> str:
    if count <= MOST_LISTED:
        return ""
    return f"And {count - MOST_LISTED:,} more. The JSON report lists them all."


def repair_command(result: AuditResult) -> str:
    return f"stagein audit {shlex.quote(result.dest)} --repair"
