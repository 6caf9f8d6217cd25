"""The stage flow: lock and plan, a task for each item, then catalog and publish."""

import threading
import time
from dataclasses import replace

from stagein.errors import StageinError
from stagein.flows.crew import open_run_with_crew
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
    with reporting(str(job.destination.root), progress, stop) as report:
        try:
            with open_run_with_crew(job, progress, stop, dask_address) as (run, crew):
                return _complete(run, crew, report)
        except StageinError as error:
            report.conclude(sync_summary(job, SyncResult(error=error)), is_complete=False)
            raise


def complete_in_flow(run: Run, crew: Crew) -> SyncResult:
    """The same, for a run that was planned before there was a flow run."""
    with reporting(str(run.job.destination.root), run.progress, run.stop) as report:
        return _complete(run, crew, report)


def _complete(run: Run, crew: Crew, report: Report) -> SyncResult:
    began = time.monotonic()  # the server's start is no part of the transfer
    result = run.complete(TaskExecutor(run, crew))
    result = replace(result, seconds=time.monotonic() - began)
    report.conclude(sync_summary(run.job, result), is_complete=not result.error)
    return replace(result, flow_run_id=str(report.flow_run_id))
