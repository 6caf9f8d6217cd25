"""The audit flow: a task for each share of the files, then the report as an artifact."""

import threading

from stagein.audit.job import AuditJob
from stagein.audit.markdown import render_markdown
from stagein.audit.result import AuditResult
from stagein.audit.run import open_audit
from stagein.flows.report import reporting
from stagein.progress import Progress
from stagein.tasks.audit import run_as_tasks


def audit_in_flow(
    job: AuditJob, *, progress: Progress | None = None, stop: threading.Event | None = None
) -> AuditResult:
    """Audits as a part of the current flow run. Cancelling that run sets `stop`."""
    progress, stop = progress or Progress(), stop or threading.Event()
    with (
        reporting(str(job.destination.root), progress, stop) as report,
        open_audit(job, progress, stop) as run,
    ):
        result = run.complete(run_as_tasks)
        report.conclude(render_markdown(result), is_complete=result.finished)
        return result
