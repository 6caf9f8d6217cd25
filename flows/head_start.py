"""Gets the data moving while Prefect is imported and its server starts or answers.

That takes seconds. The tasks then take over: each waits for its step's first try, if that has
begun, and has the outcome as its own.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager

from stagein.staging.executor import Crew
from stagein.staging.run import Run
from stagein.staging.steps import Step

# Importing would slow the planning. A plan that takes longer, or waits for a lock, shows in the UI.
_PLAN_SECONDS = 3.0
_MOST_EARLY_LOGS = 100


class _EarlyLogs(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.records) < _MOST_EARLY_LOGS:
            self.records.append(record)


class HeadStart:
    """Made by `head_start`."""

    def __init__(self, opening: AbstractContextManager[tuple[Run, Crew]], stack: ExitStack) -> None:
        self._logs = _EarlyLogs()
        logging.getLogger("stagein").addHandler(self._logs)
        stack.callback(logging.getLogger("stagein").removeHandler, self._logs)
        self._tries: dict[str, Future[None]] = {}
        self._opened = stack.enter_context(ExitStack())
        opener = stack.enter_context(ThreadPoolExecutor(1, "plan"))
        self._planned = opener.submit(self._begin, opening)

    @property
    def logs(self) -> list[logging.LogRecord]:
        return self._logs.records

    @property
    def is_busy(self) -> bool:
        tries = self._tries.copy().values()
        return not (self._planned.done() and all(first.done() for first in tries))

    def await_plan(self, seconds: float) -> None:
        wait([self._planned], seconds)

    def run_and_crew(self) -> tuple[Run, Crew]:
        """Raises what opening the run has raised."""
        return self._planned.result()

    def _begin(self, opening: AbstractContextManager[tuple[Run, Crew]]) -> tuple[Run, Crew]:
        run, crew = self._opened.enter_context(opening)
        pool = self._opened.enter_context(ThreadPoolExecutor(crew.width, "step"))
        run.begin_fetching()
        for step in run.steps:
            if not step.is_intact:
                self._tries[step.cache_key] = pool.submit(crew.run, step)

        def take_over(step: Step) -> None:
            pool.shutdown(wait=False, cancel_futures=True)
            first = self._tries.pop(step.cache_key, None)
            if first and not first.cancelled():
                first.result()
            else:
                crew.run(step)

        return run, Crew(take_over, crew.width)


@contextmanager
def head_start(
    opening: AbstractContextManager[tuple[Run, Crew]], stop: threading.Event
) -> Iterator[HeadStart]:
    """Whatever still runs on the way out is stopped, and waited for."""
    with ExitStack() as stack:
        early = HeadStart(opening, stack)
        try:
            early.await_plan(_PLAN_SECONDS)
            yield early
        finally:
            if early.is_busy:
                stop.set()
