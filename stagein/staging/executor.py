"""How steps are executed: the one thing in which the flow and --no-prefect differ."""

import logging
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from stagein import machine
from stagein.errors import Cancelled, StageinError
from stagein.staging.steps import Step

if TYPE_CHECKING:
    from stagein.staging.run import Run

T = TypeVar("T")
# An item is tried again only after each of its ranges has been, so these are few and long.
RETRY_DELAYS = (2.0, 8.0)
RETRY_JITTER = 0.5
_log = logging.getLogger(__name__)


def parallel_steps() -> int:
    return max(8, machine.cores())


def is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, StageinError) and error.may_pass


def back_off(title: str, error: StageinError, delay: float, stop: threading.Event) -> None:
    """The pause before another try. Raises Cancelled as soon as the run is stopped."""
    _log.warning("%s failed, and will be tried again: %s", title, error)
    if stop.wait(delay * random.uniform(1 - RETRY_JITTER, 1 + RETRY_JITTER)):
        raise Cancelled


@dataclass(frozen=True)
class Crew:
    """Who carries out steps, and how many at once: this process, or a cluster."""

    run: Callable[[Step], None]
    width: int

    @classmethod
    def local(cls, run: "Run") -> "Crew":
        return cls(run.worker.run, parallel_steps())


class Executor(Protocol):
    def run_steps(self, run: "Run") -> list[StageinError]:
        """Has a worker run each of `run.steps`, with retries. Returns the errors that remain.

        No step may still be running when it returns or raises.
        """

    def call(self, name: str, action: Callable[[], T]) -> T:
        """Runs "catalog" or "publish", in this process."""


class ThreadExecutor:
    def __init__(self, crew: Crew | None = None) -> None:
        self._crew = crew

    def run_steps(self, run: "Run") -> list[StageinError]:
        crew = self._crew or Crew.local(run)
        steps = [step for step in run.steps if not step.is_intact]
        with ThreadPoolExecutor(crew.width, thread_name_prefix="step") as pool:
            try:
                errors = pool.map(partial(_with_retries, crew, run.stop), steps)
                return [error for error in errors if error]
            except BaseException:
                run.stop.set()
                raise

    def call(self, name: str, action: Callable[[], T]) -> T:
        return action()


def _with_retries(crew: Crew, stop: threading.Event, step: Step) -> StageinError | None:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            crew.run(step)
        except StageinError as error:
            delay = next(delays, None)
            if delay is None or not is_worth_retrying(error):
                return error
            try:
                back_off(step.title, error, delay, stop)
            except Cancelled as cancelled:
                return cancelled
        else:
            return None
