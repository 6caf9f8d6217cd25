"""The fleet's table, for a terminal and for Prefect, and its HTML page."""

from pathlib import Path

from stagein import __version__
from stagein.audit.markup import markdown_code, markdown_table, markdown_text, page_template, utc
from stagein.destination.durable import disk_errors, write_atomically
from stagein.errors import bullets
from stagein.fleet.overview import OFFLINE, Overview
from stagein.fleet.status import DatasetStatus
from stagein.units import counted

_MOST_FINDINGS = 100


def _rows(overview: Overview) -> list[dict[str, str]]:
    return [
        {
            "node": report.node,
            "state": report.state,
            "data set": status.dataset,
            "data": f"was {status.state}" if report.state == OFFLINE else status.state,
            "version": (status.version or "-") + " DIFFERS" * overview.differs(status),
            "last audit": last_audit(status),
            "note": "" if report.state == OFFLINE else status.activity or status.last_run or "",
        }
        for report, status in overview.cells()
    ]


def as_text(overview: Overview) -> str:
    table = _rows(overview)
    cells = [[name.upper() for name in table[0]], *(list(row.values()) for row in table)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    lines += ["", f"{overview.headline}."]
    for dataset in overview.split_datasets:
        held = (f"{version} on {counted(n, 'node')}" for version, n in overview.versions[dataset])
        lines.append(f"Versions of {dataset} differ: {', '.join(held)}.")
    if findings := _findings(overview):
        lines.append(f"Problems:{bullets(findings, _MOST_FINDINGS)}")
    return "\n".join(lines)


def as_markdown(overview: Overview) -> str:
    table = _rows(overview)
    cells = ([markdown_text(cell) for cell in row.values()] for row in table)
    lines = [f"# {overview.headline}", "", markdown_table(list(table[0]), cells), ""]
    lines += [f"- {markdown_code(finding)}" for finding in _findings(overview)[:_MOST_FINDINGS]]
    return "\n".join(lines)


def write_html(overview: Overview, file: Path) -> None:
    """One file with no script and no outside asset."""
    template = page_template("fleet.html", "stagein.fleet")
    page = template.render(overview=overview, last_audit=last_audit, stagein_version=__version__)
    with disk_errors(f"Cannot write the report {file}"):
        write_atomically(file, page.encode())


def last_audit(status: DatasetStatus) -> str:
    if status.audited_at is None:
        return "never"
    return f"{status.last_audit}, {utc(status.audited_at)}"


def _findings(overview: Overview) -> list[str]:
    return [": ".join(filter(None, finding)) for finding in overview.findings()]
