"""Reads every staged byte again, mends what is damaged, and reports on it."""

import sys
from types import ModuleType
from typing import Any

from stagein.audit.history import last_audit
from stagein.audit.job import AuditJob
from stagein.audit.report import render_html, render_json, render_markdown, write_report
from stagein.audit.result import AuditResult, AuditSummary, Finding
from stagein.audit.sequence import AuditRun, audit, open_audit
from stagein.audit.steps import AuditStep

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


class _CallablePackage(ModuleType):
    """`stagein.audit` is both this package and the function that `import stagein` offers."""

    def __call__(self, *args: Any, **options: Any) -> AuditResult:
        from stagein import api

        return api.audit(*args, **options)


sys.modules[__name__].__class__ = _CallablePackage
