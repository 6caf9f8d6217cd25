"""Reads every staged byte again, mends what is damaged, and reports on it.

lock the destination
for each recorded file, on all cores: read it from the disk, and compare its hashes
mark what differs, so that `check` fails
with --repair: fetch the bad pieces, or else stage their item again; read them back
save the report
"""

from stagein.auditing.history import last_audit
from stagein.auditing.job import AuditJob
from stagein.auditing.report import render_html, render_json, render_markdown, write_report
from stagein.auditing.result import AuditResult, AuditSummary, Finding
from stagein.auditing.sequence import AuditRun, audit, open_audit
from stagein.auditing.steps import AuditStep

__all__ = [
    "AuditJob",
    "AuditResult",
    "AuditRun",
    "AuditStep",
    "AuditSummary",
    "Finding",
    "audit",
    "last_audit",
    "open_audit",
    "render_html",
    "render_json",
    "render_markdown",
    "write_report",
]
