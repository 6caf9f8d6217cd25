"""Where a run's steps are carried out."""

from contextlib import AbstractContextManager, nullcontext

from stagein.flows.configured import import_prefect
from stagein.staging.executor import Crew
from stagein.staging.run import Run


def crew_for(run: Run, dask_address: str | None) -> AbstractContextManager[Crew]:
    if dask_address is None or not run.plan.pending:
        return nullcontext(Crew.local(run))
    import_prefect()
    from stagein.tasks.cluster import cluster_crew

    return cluster_crew(run, dask_address)
