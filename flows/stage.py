"""The stage flow: lock and plan, a task for each item, then catalog and publish."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging import LogRecord

from stagein.errors import StageinError
from stagein.flows.crew import open_run_with_crew
from stagein.flows.head_start import HeadStart
from stagein.flows.markdown import sync_summary
from stagein.flows.report import Report, reporting
from stagein.progress import Progress
from stagein.staging.executor import Crew
from stagein.staging.job import Job
from stagein.staging.run import Run, SyncResult
from stagein.tasks.stage import TaskExecutor


def stage_in_flow(
    job: Job,
    *,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    dask_address: str | None = None,
) -> SyncResult:
    """Stages `job` as a part of the current flow run. Cancelling that run sets `stop`.

    What is known before the first byte is raised; later failures are in the result.
    """
    progress, stop = progress or Progress(), stop or threading.Event()
    with (
        _reporting(job, progress, stop) as report,
        open_run_with_crew(job, progress, stop, dask_address) as (run, crew),
    ):
        return _complete(run, crew, report)


def take_over_in_flow(
    job: Job, early: HeadStart, progress: Progress, stop: threading.Event
) -> SyncResult:
    """The same, for a run that began before there was a flow run."""
    with _reporting(job, progress, stop, early.logs) as report:
        return _complete(*early.run_and_crew(), report)


@contextmanager
def _reporting(
    job: Job, progress: Progress, stop: threading.Event, earlier: Sequence[LogRecord] = ()
) -> Iterator[Report]:
    with reporting(str(job.destination.root), progress, stop, earlier) as report:
        try:
            yield report
        except StageinError as error:
            report.conclude(sync_summary(job, SyncResult(error=error)), is_complete=False)
            raise


def _complete(run: Run, crew: Crew, report: Report) -> SyncResult:
    result = run.complete(TaskExecutor(run, crew))
    report.conclude(sync_summary(run.job, result), is_complete=not result.error)
    return replace(result, flow_run_id=str(report.flow_run_id))
