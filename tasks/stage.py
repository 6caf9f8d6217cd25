"""The tasks of a sync: one for each step, then catalog and publish."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from prefect import task
from prefect.settings import get_current_settings

from stagein.errors import StageinError
from stagein.staging.executor import RETRY_DELAYS, Crew, is_worth_retrying
from stagein.staging.run import Run
from stagein.tasks.work import (
    Ending,
    Work,
    WorkTask,
    current_work,
    run_all,
    run_once,
    title_of_work,
)

T = TypeVar("T")


def _may_succeed_later(*_: Any, **__: Any) -> bool:
    error = current_work().error
    return error is not None and is_worth_retrying(error)


@task(
    name="item",
    task_run_name=title_of_work,
    retries=len(RETRY_DELAYS),
    retry_delay_seconds=0,  # Work.attempt pauses
    retry_condition_fn=_may_succeed_later,
    cache_key_fn=lambda _, parameters: f"stagein-{parameters['work'].cache_key}",
    refresh_cache=False,
    persist_result=True,
    result_serializer="json",
    # Named, so that a look-up never depends on the server or on its default storage.
    result_storage=get_current_settings().results.local_storage_path,
)
def intact_item(work: Work[Any]) -> Ending:
    return work.attempt()


# Only the disk can say that a stored result still holds.
missing_item = intact_item.with_options(refresh_cache=True)


class TaskExecutor:
    """Executes a run as tasks of the current flow run."""

    def __init__(self, run: Run, crew: Crew) -> None:
        self._stop, self._crew = run.stop, crew

    def run_steps(self, run: Run) -> list[StageinError]:
        assignments: list[tuple[WorkTask, Work[Any]]] = [
            (
                intact_item if step.is_intact else missing_item,
                Work(step.title, partial(self._crew.run, step), run.stop, step.cache_key),
            )
            for step in run.steps
        ]
        return run_all(assignments, self._crew.width, run.stop)

    def call(self, name: str, action: Callable[[], T]) -> T:
        work = Work(name, action, self._stop)
        for error in run_all([(run_once.with_options(name=name), work)], 1, self._stop):
            raise error
        return work.value
