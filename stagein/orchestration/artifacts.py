"""Reports as a flow run's artifacts. The UI shows an artifact's key as its title."""

import re
from dataclasses import replace
from uuid import UUID

from prefect.client.schemas.actions import ArtifactCreate

from stagein.errors import SHOWN_IN_A_MESSAGE, ItemsFailed
from stagein.reports.markup import markdown_report
from stagein.reports.model import Report, code, listing
from stagein.staging.job import Job
from stagein.staging.summary import sync_report
from stagein.staging.sync import SyncResult


def key_of(title: str) -> str:
    """A key has only a-z, 0-9 and -."""
    return re.sub("[^a-z0-9]+", "-", title.lower()).strip("-")[:200]


def report_artifact(title: str, report: Report, flow_run_id: UUID) -> ArtifactCreate:
    return ArtifactCreate(
        key=key_of(title),
        type="markdown",
        data=markdown_report(report),
        description=report.headline,
        flow_run_id=flow_run_id,
    )


def sync_summary(job: Job, result: SyncResult) -> Report:
    """What the terminal shows, with what a reader in the UI does not know besides."""
    report, error = sync_report(job.destination.root, result), result.error
    causes = list(map(str, error.failures.values())) if isinstance(error, ItemsFailed) else []
    causes = causes or [line.strip() for line in str(error or "").splitlines()]
    problems = listing("Problems", list(dict.fromkeys(causes)), SHOWN_IN_A_MESSAGE)
    facts = {"Node": job.options.node, "Source": job.shown_source, "Folder": job.destination.root}
    shown = {name: code(value) for name, value in facts.items()}
    return replace(report, facts=shown, tables=[problems, *report.tables])
