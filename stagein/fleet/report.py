"""The fleet's report, for a terminal, for Prefect and as an HTML page."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stagein.destination.durable import disk_errors, write_atomically
from stagein.errors import SHOWN_IN_A_MESSAGE
from stagein.fleet.overview import OFFLINE, SKIPPED, NodeReport, Overview, judge
from stagein.fleet.status import READY, DatasetStatus, to_markdown
from stagein.reports.markup import html_report, markdown_report, text_report, text_table
from stagein.reports.model import Cell, Report, Span, Table, Tone, code, number, size, utc
from stagein.units import counted, format_size

_MOST_FINDINGS = 100
_TONES: dict[str, Tone] = {
    "ready": "good",
    "absent": "neutral",
    **dict.fromkeys(("held", "unknown", "skipped"), "warn"),
}


def as_text(overview: Overview) -> str:
    listed = _rows(overview)
    table = text_table(replace(listed, headings=[heading.upper() for heading in listed.headings]))
    return f"{table}\n\n{conclusion(overview)}"


def conclusion(overview: Overview) -> str:
    """The text below the table."""
    report = _report(overview)
    said = [f"{report.headline}.", *report.paragraphs]
    return text_report(replace(report, paragraphs=said, tables=report.tables[:2]))


def as_markdown(overview: Overview) -> str:
    report, rows = _report(overview), _rows(overview)
    runs: list[list[Cell]] = [
        [Span(f"The run on {one.node}", link=f"../../runs/flow-run/{one.flow_run_id}")]
        for one in overview.nodes
        if one.flow_run_id
    ]
    return markdown_report(replace(report, tables=[*report.tables, rows, Table((), runs, "Runs")]))


def node_artifact(node: str, statuses: Sequence[DatasetStatus]) -> tuple[str, str]:
    """The description and the Markdown of what a node holds. Both say as of when."""
    checked_at = min(status.checked_at or 0 for status in statuses)
    state = judge(statuses, offline=False, failed=False)
    overview = Overview("status", checked_at, [NodeReport(node, state, None, 0, None, statuses)])
    headline = f"{node} was {state} as of {utc(checked_at)}"
    caveat = (
        "A running node renews this about once a minute. If it is much older, the node has stopped."
    )
    listed = _rows(overview)
    rows = replace(listed, headings=listed.headings[2:], rows=[row[2:] for row in listed.rows])
    tables = [*_report(overview).tables[:2], rows]
    markdown = markdown_report(Report(headline, paragraphs=[caveat], tables=tables))
    return headline, f"{markdown}\n{to_markdown(statuses)}\n"


def write_html(overview: Overview, file: Path) -> None:
    report = _report(overview)
    page = html_report(replace(report, tables=[*report.tables, _cards(overview)]))
    with disk_errors(f"Cannot write the report {file}"):
        write_atomically(file, page.encode())


def _report(overview: Overview) -> Report:
    """All but the table of nodes, whose layout depends on the form."""
    troubled, split = overview.troubled, overview.split_datasets
    said = [
        f"{state.capitalize()}: {_some([one.node for one in troubled if one.state == state])}."
        for state in sorted({one.state for one in troubled})
    ]
    if any(one.state == SKIPPED for one in troubled):
        said.append("A canary is not ready, so the skipped nodes were not asked.")
    for dataset in split:
        held = (f"{version} on {counted(n, 'node')}" for version, n in overview.versions[dataset])
        said.append(f"Versions of {dataset} differ: {', '.join(held)}.")
    for dataset in overview.versions:
        cells = overview.cells()
        if untidy := [one.node for one, s in cells if s.dataset == dataset and s.leftovers]:
            said.append(f"{dataset} has leftovers on {_some(untidy)}; a sync takes them out.")
    if unwell := [
        one.node for one, status in overview.cells() if status.error and one.state == READY
    ]:
        said.append(f"The last run did not succeed on {_some(list(dict.fromkeys(unwell)))}.")
    details = [
        (one.node, status.dataset, line)
        for one, status in overview.cells()
        for line in status.last_run_details
        if one.flow_run_id and status.last_run_id == one.flow_run_id
    ]
    return Report(
        "Dry run: " * overview.is_dry_run + overview.headline,
        "bad" if troubled else "warn" if split or unwell else "good",
        f"stagein fleet {overview.command}",
        [*(said or ["All hold the same versions."]), *_provenance(overview)],
        tables=[
            _by_dataset("Problems", "Problem", list(overview.findings())),
            _by_dataset("Files", "In this run", details),
            _versions(overview),
        ],
    )


def _provenance(overview: Overview) -> list[str]:
    """Where the bytes came from: in this command's runs or, for a status, in each node's last."""
    is_status = overview.command == "status"
    runs = [
        status
        for one, status in overview.cells()
        if is_status or (one.flow_run_id and status.last_run_id == one.flow_run_id)
    ]
    fetched = sum(status.bytes_fetched for status in runs)
    from_peers = sum(status.bytes_from_peers for status in runs)
    said = (
        f"{'The last runs fetched' if is_status else 'Fetched'} {format_size(fetched)}: "
        f"{format_size(fetched - from_peers)} from the origin, "
        f"{format_size(from_peers)} from peers."
    )
    return [said] if fetched else []


def _by_dataset(title: str, heading: str, lines: Sequence[tuple[str, str, str]]) -> Table:
    rows: list[list[Cell]] = [
        [code(node), dataset, [Span(line.strip(), "line") for line in text.splitlines()]]
        for node, dataset, text in lines[:_MOST_FINDINGS]
    ]
    return Table(("Node", "Data set", heading), rows, title, left_out=len(lines) - len(rows))


def _some(names: Sequence[str]) -> str:
    more = len(names) - SHOWN_IN_A_MESSAGE
    return ", ".join(names[:SHOWN_IN_A_MESSAGE]) + f" and {more:,} more" * (more > 0)


def _troubled_first(overview: Overview) -> list[NodeReport]:
    def is_plain(one: NodeReport) -> tuple[bool, bool]:
        return one.state == READY, not any(overview.differs(s) or s.error for s in one.datasets)

    return sorted(overview.nodes, key=is_plain)


def _rows(overview: Overview) -> Table:
    rows: list[list[Cell]] = [
        [
            one.node,
            Span(one.state, _TONES.get(one.state, "bad")),
            status.dataset,
            _data_state(one, status),
            [code(status.version or "-"), Span("DIFFERS" * overview.differs(status), "mark")],
            _checked(status),
            _last_audit(status),
            "" if one.state == OFFLINE else status.activity or status.last_run or "",
        ]
        for one in _troubled_first(overview)
        for status in one.datasets
    ]
    headings = ("Node", "State", "Data set", "Data", "Version", "Looked at", "Last audit", "Note")
    return Table(headings, rows, "Data sets")


def _cards(overview: Overview) -> Table:
    rows: list[list[Cell]] = []
    for one in _troubled_first(overview):
        cells = {status.dataset: _card(overview, one, status) for status in one.datasets}
        datasets = [
            cells.get(name, Span("not in its config", "faint")) for name in overview.versions
        ]
        since = f"since {utc(one.last_seen)}" if one.state == OFFLINE else ""
        rows.append(
            [[code(one.node), Span(one.state, _TONES.get(one.state, "bad")), since], *datasets]
        )
    lead = f"From fleet {overview.command}, at {utc(overview.made_at)}."
    return Table(("Node", *overview.versions), rows, "Nodes", lead, as_cards=True)


def _card(overview: Overview, report: NodeReport, status: DatasetStatus) -> Cell:
    notes = [f"looked at {_checked(status)}"]
    if status.version:
        notes.append(f"audit: {_last_audit(status)}")
    if report.state != OFFLINE:
        notes.append(status.activity or "the last run failed" * bool(status.error))
    version = _version(overview, status) if status.version else ""
    return [_data_state(report, status), version, *(Span(note, "faint") for note in notes)]


def _checked(status: DatasetStatus) -> str:
    return utc(status.checked_at) if status.checked_at else "unknown"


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
