"""The tasks of the flow `stage`.

The flow looks them up here when it runs, so `pull = pull.with_options(...)` on this module changes
what it does.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from prefect import State, Task, get_run_logger, task
from prefect.client.schemas.objects import TaskRun
from prefect.context import TaskRunContext

from stagein.orchestration.tasks import CACHED, UNCACHED, errors_as_states
from stagein.paths import printable
from stagein.staging import retry
from stagein.staging.steps import Step
from stagein.staging.sync import SyncRun


def is_transient(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """The retry condition: an outage is waited out for `retry_for`, and a wrong hash is not."""
    context = TaskRunContext.get()
    assert context
    run: SyncRun = context.parameters["run"]
    return isinstance(state.data, Exception) and run.retries.should_retry(task_run.name, state.data)


def cache_key(context: TaskRunContext, parameters: dict[str, Any]) -> str:
    """Covers the manifest's `host` and `created`, the node, the destination and the items."""
    return f"stagein-{parameters['step'].cache_key}"


RETRIED: dict[str, Any] = {
    "retries": retry.RETRIES,
    "retry_delay_seconds": retry.DELAYS,
    "retry_jitter_factor": retry.JITTER,
    "retry_condition_fn": is_transient,
}


@task(task_run_name="plan", **RETRIED, **UNCACHED)
def plan(run: SyncRun) -> Sequence[Step]:
    """Read the manifest, lock the destination, see what is missing, and reserve the disk."""
    steps = run.prepare()
    for change in run.changes:
        get_run_logger().info("Fetching %s: %s", printable(change.path), printable(change.reason))
    if run.changes and (more := len(run.plan.pending) - len(run.changes)):
        get_run_logger().info("Fetching %s more.", f"{more:,}")
    return steps


@task(task_run_name="{step.title}", cache_key_fn=cache_key, **RETRIED, **CACHED)
@errors_as_states
def pull(run: SyncRun, step: Step) -> None:
    """Fetch and verify one object, or a batch of small ones."""
    run.transfer(step)


@task(task_run_name="{step.title}", cache_key_fn=cache_key, **RETRIED, **CACHED)
@errors_as_states
def join(run: SyncRun, step: Step) -> None:
    """Fetch a file's parts into that one file, and verify each part and the whole."""
    run.transfer(step)


@task(task_run_name="{step.title}", cache_key_fn=cache_key, **RETRIED, **CACHED)
@errors_as_states
def extract(run: SyncRun, step: Step) -> None:
    """Unpack a tarball as it arrives, and verify it."""
    run.transfer(step)


@task(task_run_name="catalog", **RETRIED, **UNCACHED)
def catalog(run: SyncRun) -> None:
    """Write the loaders' indexes and the Parquet catalogs."""
    run.catalog()


@task(task_run_name="publish", retries=0, **UNCACHED)
def publish(run: SyncRun) -> None:
    """Move the verified version into place, all or nothing."""
    run.publish()


def for_step(step: Step) -> Task[..., Any]:
    """The step's task. A cached result counts only while the step's files are intact on disk."""
    chosen: Task[..., Any] = {"pull": pull, "join": join, "extract": extract}[step.verb]
    return chosen if step.is_intact else _refreshing(chosen)


@cache
def _refreshing(cached: Task[..., Any]) -> Task[..., Any]:
    return cached.with_options(refresh_cache=True)
