"""An audit's report, as HTML, Markdown and JSON."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stagein.auditing import wording
from stagein.auditing.result import AuditResult
from stagein.destination.durable import disk_errors, write_atomically
from stagein.destination.layout import Destination
from stagein.errors import StageinError, UsageError
from stagein.paths import printable
from stagein.reports.markup import html_report, markdown_report

FORMAT = 1


def render_html(result: AuditResult) -> str:
    return html_report(wording.report_of(result))


def render_markdown(result: AuditResult) -> str:
    return markdown_report(wording.report_of(result))


def render_json(result: AuditResult) -> str:
    verdict = {"format": FORMAT, "ok": result.ok}
    error = {"error": printable(str(result.error))} if result.error else {}
    return json.dumps(verdict | error | report_fields(result), indent=1) + "\n"


def report_fields(result: AuditResult) -> dict[str, Any]:
    receipt, origin = result.receipt, result.receipt.origin
    fields = {
        "verdict": wording.verdict(result).headline,
        "version": result.version,
        "node": result.node,
        "dest": result.dest,
        "source": origin.source,
        "host": origin.host,
        "created": origin.created,
        "only": origin.only,
        "exclude": origin.exclude,
        "split": origin.split,
        "method": result.method,
        "audited_at": result.audited_at,
        "seconds": result.seconds,
        "files": receipt.files,
        "samples": receipt.samples,
        "bytes_read": result.bytes_read,
        "bytes_fetched": result.bytes_fetched,
        "bytes_from_peers": result.bytes_from_peers,
        "marks_saved": not result.unsaved,
        "problems": result.problems,
        "repaired": result.repaired,
        "displaced": result.displaced,
        "changed_mutable": result.changed_mutable,
        "foreign": result.foreign,
        "leftovers": result.leftovers,
        "warnings": receipt.warnings,
        "proofs": result.proofs,
        "groups": result.groups,
        "history": result.history,
    }
    return {key: _as_json(value) for key, value in fields.items()}


def _as_json(value: object) -> object:
    """Strict JSON readers refuse the lone surrogates that stand for bytes which are not UTF-8."""
    if hasattr(value, "_asdict"):
        return {key: _as_json(inner) for key, inner in value._asdict().items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return printable(value) if isinstance(value, str) else value


_RENDERERS = {".html": render_html, ".md": render_markdown, ".json": render_json}


def renderer_for(file: Path) -> Callable[[AuditResult], str]:
    if file.suffix.lower() not in _RENDERERS:
        raise UsageError(f"The report {file} has no known form. End it in .html, .md or .json.")
    return _RENDERERS[file.suffix.lower()]


def require_writable(report: Path) -> None:
    """Found now, and not after hours of reading."""
    if report.is_dir() or not (report.parent.is_dir() and os.access(report.parent, os.W_OK)):
        raise UsageError(f"Cannot write {report}. Name a file in a writable folder.")


def report_files(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    names = [given] if isinstance(given, str | os.PathLike) else given
    files = [Path(name).expanduser() for name in names]
    for file in files:
        renderer_for(file)
        require_writable(file)
    return files


def deliver(result: AuditResult, files: Sequence[Path]) -> AuditResult:
    """Writes the reports. If that or the audit could not finish, raises with the result."""
    try:
        for file in files:
            write_report(file, result)
        if result.error and wording.has_stopped(result):
            raise result.error
    except StageinError as failure:
        error = result.error or failure
        error.result = result
        raise error from None
    return result


def write_report(file: Path, result: AuditResult) -> None:
    """In the form that its suffix names."""
    with disk_errors(f"Cannot write the report {file}"):
        write_atomically(file, renderer_for(file)(result).encode())


def keep_latest(destination: Destination, result: AuditResult) -> None:
    for suffix, render in _RENDERERS.items():
        write_atomically(destination.state / f"report-{suffix[1:]}", render(result).encode())
