"""The report as Markdown, for a ticket or a flow run's artifact."""

from collections.abc import Iterator, Sequence

from stagein.audit import wording
from stagein.audit.markup import markdown_code as code
from stagein.audit.markup import markdown_table as table
from stagein.audit.markup import markdown_text as text
from stagein.audit.markup import utc
from stagein.audit.result import AuditResult, Finding
from stagein.units import format_size

_BAR_CELLS = 20


def render_markdown(result: AuditResult) -> str:
    return "\n\n".join(filter(None, _blocks(result))) + "\n"


def _blocks(result: AuditResult) -> Iterator[str]:
    verdict = wording.verdict(result)
    yield f"# {verdict.headline}"
    yield text(verdict.detail)
    yield from (f"> Note: {text(note)}" for note in wording.notes(result))
    yield "\n".join(f"- {name}: {code(value)}" for name, value in wording.facts(result).items())
    yield from _findings("Problems", result.problems)
    if result.problems:
        yield f"To apply the fixes, run {code(wording.repair_command(result))}."
    yield from _findings("Repaired", result.repaired)
    if result.proofs:
        yield "## What is proven"
        yield table(
            ("Data", "Files", "Size", "At staging", "In this audit"),
            (
                (what, f"{files:,}", format_size(size), text(at_staging), now)
                for what, files, size, _, at_staging, now in result.proofs
            ),
        )
    yield from _groups(result)
    yield from _findings("Mutable files that jobs have changed", result.changed_mutable)
    if result.foreign:
        yield "## Foreign files"
        yield "stagein did not write these. They are no failure, and are left alone."
        yield "\n".join(f"- {code(path)}" for path in result.foreign[: wording.MOST_LISTED])
        yield wording.left_out(len(result.foreign))
    if result.history:
        yield "## Earlier audits"
        yield table(
            ("When", "Result", "Version", "Compared by"),
            (
                (utc(a.audited_at), wording.outcome(a), code(a.version), wording.METHODS[a.method])
                for a in result.history
            ),
        )


def _findings(heading: str, findings: Sequence[Finding]) -> Iterator[str]:
    if findings:
        shown = findings[: wording.MOST_LISTED]
        yield f"## {heading}"
        yield table(
            ("File", "Problem", "Fix"),
            ((code(found.path), text(found.problem), text(found.fix)) for found in shown),
        )
        yield wording.left_out(len(findings))


def _groups(result: AuditResult) -> Iterator[str]:
    if groups := wording.charted(result):
        largest = max(1, *(group.size for group in groups))
        yield "## By group"
        yield table(
            ("Group", "Files", "Samples", "Size", ""),
            (
                (
                    code(name),
                    f"{files:,}",
                    f"{samples:,}" if samples else "",
                    format_size(size),
                    "█" * round(_BAR_CELLS * size / largest),
                )
                for name, files, size, samples in groups
            ),
        )
