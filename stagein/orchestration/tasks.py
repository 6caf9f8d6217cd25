"""What the tasks have in common: their options, the states they end in, and their submission."""

from collections.abc import Callable, Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar, cast
from uuid import UUID

from prefect import State, Task, states
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.settings import get_current_settings
from prefect.task_runners import ThreadPoolTaskRunner

from stagein.errors import Cancelled, StageinError
from stagein.paths import printable
from stagein.runtime.cancellation import cancel_scope, is_cancelled
from stagein.sources import scrub

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
# Set by whoever needs to know when the server has recorded them all.
started_task_runs: ContextVar[set[UUID]] = ContextVar("started_task_runs")


def _note_start(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> None:
    started_task_runs.get(set()).add(task_run.id)


_COMMON: dict[str, Any] = {
    "on_running": [_note_start],
    # Named, so that a look-up never depends on the server or on its default storage.
    "result_storage": get_current_settings().results.local_storage_path,
}
UNCACHED: dict[str, Any] = _COMMON | {"cache_policy": NO_CACHE, "persist_result": False}
CACHED: dict[str, Any] = _COMMON | {
    "refresh_cache": False,
    "persist_result": True,
    "result_serializer": "json",
}


class Parallel(Protocol):
    width: int  # how many of its steps run at once


def state_for(error: BaseException) -> State[Any]:
    """Failed or Cancelled, with the message that the command prints."""
    message = printable(str(error) if isinstance(error, StageinError) else scrub(repr(error)))
    ending = states.Cancelled if isinstance(error, Cancelled) else states.Failed
    return ending(message=message, data=error)


def errors_as_states(function: Callable[P, R]) -> Callable[P, R]:
    """Ends a flow or a submitted task by `state_for`. Its caller still gets the error raised.

    Prefect would put words of its own before the message, and log a traceback.
    """

    @wraps(function)
    def ending_in_a_state(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except StageinError as error:
            return cast("R", state_for(error))

    return ending_in_a_state


def run_all(
    task_for: Callable[[S], Task[..., Any]], run: Parallel, steps: Iterable[S]
) -> list[StageinError]:
    """Submits each step to its task, waits for them all, and returns the errors.

    It has its own task runner: the tasks share this process's lock and connections, whatever
    runner the calling flow has. None is still running when it returns or raises.
    """
    running: dict[Future[Any], object] = {}  # each with Prefect's own, which must outlive it
    errors: list[BaseException] = []

    def collect(when: str) -> None:
        done = wait(running, return_when=when).done
        for future in [each for each in running if each in done]:
            del running[future]
            if failure := future.exception():
                errors.append(failure)
            elif not (state := future.result()).is_completed():
                errors.append(getattr(state.data, "result", None) or state.data)  # in a record

    runner: ThreadPoolTaskRunner[Any]
    with cancel_scope() as abort, ThreadPoolTaskRunner(max_workers=run.width) as runner:
        try:
            for step in steps:
                if len(running) == run.width:  # a long queue would take long to cancel
                    collect(FIRST_COMPLETED)
                if is_cancelled():
                    break
                task: Any = runner.submit(cast("Any", task_for(step)), {"run": run, "step": step})
                running[task.wrapped_future] = task
            collect(ALL_COMPLETED)
        except BaseException:  # a signal arrives here, in the flow's thread alone
            abort.set()
            raise
    for error in errors:
        if not isinstance(error, StageinError):
            raise error
    return cast("list[StageinError]", errors)
