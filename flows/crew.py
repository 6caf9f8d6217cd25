"""Where a run's steps are carried out: in this process, or on a Dask cluster."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from stagein.flows.configured import import_prefect
from stagein.progress import Progress
from stagein.staging.executor import Crew
from stagein.staging.job import Job
from stagein.staging.run import Run, open_run

if TYPE_CHECKING:
    from stagein.tasks.cluster import Cluster


@contextmanager
def open_run_with_crew(
    job: Job, progress: Progress, stop: threading.Event, dask_address: str | None
) -> Iterator[tuple[Run, Crew]]:
    if dask_address is not None and job.options.replace:
        with _connected(dask_address):  # before the old files are deleted
            pass
    with open_run(job, progress, stop) as run, crew_for(run, dask_address) as crew:
        yield run, crew


@contextmanager
def crew_for(run: Run, dask_address: str | None) -> Iterator[Crew]:
    if dask_address is None or not run.plan.pending:
        yield Crew.local(run)
        return
    with _connected(dask_address) as cluster:
        yield cluster.crew(run)


def _connected(address: str) -> AbstractContextManager["Cluster"]:
    import_prefect()
    from stagein.tasks.cluster import connected

    return connected(address)
