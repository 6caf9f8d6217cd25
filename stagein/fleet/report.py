"""The fleet's report, for a terminal, for Prefect and as an HTML page."""

from pathlib import Path

from stagein.destination.durable import disk_errors, write_atomically
from stagein.errors import bullets
from stagein.fleet.overview import OFFLINE, NodeReport, Overview
from stagein.fleet.status import READY, DatasetStatus
from stagein.reports.markup import html_report, markdown_report, text_table
from stagein.reports.model import Cell, Report, Span, Table, Tone, code, number, size, utc
from stagein.units import counted

_MOST_FINDINGS = 100
_TONES: dict[str, Tone] = {"ready": "good", "held": "warn", "unknown": "warn"}


def as_text(overview: Overview) -> str:
    headings = ("NODE", "STATE", "DATA SET", "DATA", "VERSION", "LAST AUDIT", "NOTE")
    rows = [
        (
            report.node,
            report.state,
            status.dataset,
            _data_state(report, status),
            (status.version or "-") + " DIFFERS" * overview.differs(status),
            _last_audit(status),
            "" if report.state == OFFLINE else status.activity or status.last_run or "",
        )
        for report, status in overview.cells()
    ]
    lines = [text_table(Table(headings, rows)), "", f"{overview.headline}."]
    for dataset in overview.split_datasets:
        held = (f"{version} on {counted(n, 'node')}" for version, n in overview.versions[dataset])
        lines.append(f"Versions of {dataset} differ: {', '.join(held)}.")
    if findings := [": ".join(filter(None, finding)) for finding in overview.findings()]:
        lines.append(f"Problems:{bullets(findings, _MOST_FINDINGS)}")
    return "\n".join(lines)


def as_markdown(overview: Overview) -> str:
    return markdown_report(_report(overview, _MOST_FINDINGS))


def write_html(overview: Overview, file: Path) -> None:
    with disk_errors(f"Cannot write the report {file}"):
        write_atomically(file, html_report(_report(overview)).encode())


def _report(overview: Overview, most_findings: int | None = None) -> Report:
    troubled, split = overview.troubled, overview.split_datasets
    said = [
        f"{state.capitalize()}: {', '.join(one.node for one in troubled if one.state == state)}"
        for state in sorted({one.state for one in troubled})
    ]
    said += [f"Versions differ: {', '.join(split)}"] if split else []
    findings = list(overview.findings())
    problems: list[list[Cell]] = [
        [code(node), dataset, [Span(line, "line") for line in text.splitlines()]]
        for node, dataset, text in findings[:most_findings]
    ]
    left_out = len(findings) - len(problems)
    return Report(
        overview.headline,
        "bad" if troubled else "warn" if split else "good",
        f"stagein fleet {overview.command}",
        said or ["All hold the same versions."],
        tables=[
            _nodes(overview),
            Table(("Node", "Data set", "Problem"), problems, "Problems", left_out=left_out),
            _versions(overview),
        ],
    )


def _nodes(overview: Overview) -> Table:
    """Node by data set, the troubled nodes first."""
    rows: list[list[Cell]] = []
    for report in sorted(overview.nodes, key=lambda report: report.state == READY):
        cells = {one.dataset: _cell(overview, report, one) for one in report.datasets}
        datasets = [
            cells.get(name, Span("not in its config", "faint")) for name in overview.versions
        ]
        since = f"since {utc(report.last_seen)}" if report.state == OFFLINE else ""
        state = Span(report.state, _TONES.get(report.state, "bad"))
        rows.append([code(report.node), [state, Span(since, "faint")], *datasets])
    lead = f"From fleet {overview.command}, at {utc(overview.made_at)}."
    return Table(("Node", "State", *overview.versions), rows, "Nodes", lead)


def _cell(overview: Overview, report: NodeReport, status: DatasetStatus) -> Cell:
    cell: list[str | Span] = [_data_state(report, status)]
    if status.version:
        cell += [_version(overview, status), Span(f"audit: {_last_audit(status)}", "faint")]
    if report.state != OFFLINE:
        cell.append(Span(status.activity or "the last run failed" * bool(status.error), "faint"))
    return cell


def _versions(overview: Overview) -> Table:
    examples = {(one.dataset, one.version): one for _, one in overview.cells()}
    rows: list[list[Cell]] = []
    for dataset, versions in overview.versions.items():
        for version, nodes in versions:
            one = examples[dataset, version]
            figures = number(one.files or 0), size(one.size or 0), number(nodes)
            rows.append([dataset, _version(overview, one), one.created or "", *figures])
    headings = ("Data set", "Version", "Manifest created", "Files", "Size", "Nodes")
    return Table(headings, rows, "Versions")


def _data_state(report: NodeReport, status: DatasetStatus) -> Span:
    if report.state == OFFLINE:
        return Span(f"was {status.state}", "neutral")
    return Span(status.state, _TONES.get(status.state, "bad"))


def _version(overview: Overview, status: DatasetStatus) -> Span:
    version = status.version
    return Span(f"{version} differs", "mark") if overview.differs(status) else code(version)


def _last_audit(status: DatasetStatus) -> str:
    if status.audited_at is None:
        return "never"
    return f"{status.last_audit}, {utc(status.audited_at)}"
