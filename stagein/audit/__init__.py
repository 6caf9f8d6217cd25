"""Reads every staged byte again, mends what is damaged, and reports on it."""

from stagein.audit.history import audits_folder, last_audit
from stagein.audit.job import AuditJob
from stagein.audit.markdown import render_markdown
from stagein.audit.report import render_html, render_json, write_report
from stagein.audit.result import AuditResult, AuditSummary, Finding
from stagein.audit.run import AuditRun, audit, open_audit, run_in_threads
from stagein.audit.steps import AuditStep

__all__ = [
    "AuditJob",
    "AuditResult",
    "AuditRun",
    "AuditStep",
    "AuditSummary",
    "Finding",
    "audit",
    "audits_folder",
    "last_audit",
    "open_audit",
    "render_html",
    "render_json",
    "render_markdown",
    "run_in_threads",
    "write_report",
]
