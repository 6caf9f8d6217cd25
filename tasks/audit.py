"""The tasks of the flow `audit`. Nothing is cached, since reading again is the point."""

from prefect import task

from stagein.auditing import AuditRun, AuditStep
from stagein.orchestration.tasks import UNCACHED, errors_as_states, state_for


@task(task_run_name="{step.title}", retries=0, **UNCACHED)
@errors_as_states
def audit(run: AuditRun, step: AuditStep) -> None:
    """Read a share of the files, and compare them with their records. Damage is no failure."""
    run.run_step(step)


@task(task_run_name="repair", retries=0, **UNCACHED)
def repair(run: AuditRun) -> object:
    """Fetch again what is damaged. If that fails, the flow still reports what was found."""
    return state_for(error) if (error := run.repair()) else None
