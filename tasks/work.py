"""What every task is given, and how its outcome becomes a state."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast
from uuid import UUID

from prefect import Task, states, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import TaskRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from stagein.errors import Cancelled, StageinError
from stagein.paths import printable
from stagein.sources import redact
from stagein.staging.executor import RETRY_DELAYS, back_off

T = TypeVar("T")
_LONGEST_NAME = 300  # a path may be ten times that, which no list of runs can show
Ending = State[Any] | None
# Set by whoever needs to know when the server has recorded them all.
submitted_runs: ContextVar[list[UUID]] = ContextVar("submitted_runs")


class Work(Generic[T]):
    """A task's one parameter. It is no dataclass, so Prefect does not look inside, where there
    are secrets and long lists. What comes of it stays here too, and not in Prefect's results."""

    def __init__(
        self, title: str, action: Callable[[], T], stop: threading.Event, cache_key: str = ""
    ) -> None:
        self.title, self.cache_key = title, cache_key
        self._action, self._stop = action, stop
        self._delays = iter(RETRY_DELAYS)
        self.value: T
        self.error: Exception | None = None

    def attempt(self) -> Ending:
        """Returns a failure, since Prefect would log a raised one with its traceback and causes."""
        try:
            if isinstance(self.error, StageinError):
                # Prefect's own pause between tries cannot be cut short by Cancel.
                back_off(self.title, self.error, next(self._delays), self._stop)
            self.value, self.error = self._action(), None
        except Exception as error:
            self.error = Cancelled() if self._stop.is_set() else error
        return ending(self.error)


def ending(error: BaseException | None) -> Ending:
    """The state in which a task or a flow ends; None for Completed."""
    if error is None:
        return None
    if isinstance(error, Cancelled):
        return states.Cancelled(message=str(error))
    message = str(error) if isinstance(error, StageinError) else redact(repr(error))
    return states.Failed(message=printable(message))


def current_work() -> Work[Any]:
    context = TaskRunContext.get()
    assert context
    work: Work[Any] = context.parameters["work"]
    return work


def title_of_work() -> str:
    title, half = current_work().title, _LONGEST_NAME // 2
    return title if len(title) <= _LONGEST_NAME else f"{title[:half]}…{title[-half:]}"


WorkTask = Task[[Work[Any]], Ending]


@task(task_run_name=title_of_work, retries=0, cache_policy=NO_CACHE, persist_result=False)
def run_once(work: Work[Any]) -> Ending:
    return work.attempt()


def run_all(
    assignments: Iterable[tuple[WorkTask, Work[Any]]], width: int, stop: threading.Event
) -> list[StageinError]:
    """Runs `width` tasks at a time in the current flow run, and returns the errors that remain.

    No task is running when it returns or raises.
    """
    works: list[Work[Any]] = []
    running: set[Future[Any]] = set()
    runner: ThreadPoolTaskRunner[Any]
    with ThreadPoolTaskRunner(max_workers=width) as runner:
        try:
            for each, work in assignments:
                if len(running) == width:  # a long queue would take long to cancel
                    running = _still_running(running, FIRST_COMPLETED)
                if stop.is_set() and works:  # the first always runs, and reports the stop
                    break
                future: Any = runner.submit(cast("Any", each), {"work": work})
                works.append(work)
                running.add(future.wrapped_future)
                submitted_runs.get([]).append(future.task_run_id)
            _still_running(running, ALL_COMPLETED)
        except BaseException:  # Cancel arrives here, in the flow's thread alone
            stop.set()
            raise
    errors = []
    for work in works:
        if isinstance(work.error, StageinError):
            errors.append(work.error)
        elif work.error:
            raise work.error
    return errors


def _still_running(running: set[Future[Any]], until: str) -> set[Future[Any]]:
    done, left = wait(running, return_when=until)
    for future in done:
        future.result()
    return left
