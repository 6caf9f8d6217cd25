"""Runs a library call's flow in a child process, so that Prefect never enters the caller's.

Importing Prefect replaces the root logger's handlers and closes all others, and a flow run draws
from `random` and leaves threads and sockets behind. Little of that could be undone afterwards.

The child gets the caller's settings and cancellation, and sends back its log and progress.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from stagein.errors import Cancelled, StageinError
from stagein.progress import Bar, current_progress, progress_scope
from stagein.runtime.cancellation import POLL_SECONDS, cancel_scope
from stagein.runtime.processes import Processes, tell_parent
from stagein.runtime.threads import repeating, result_of

R = TypeVar("R")
_STOP_SECONDS = 4.0  # for the child to end its run when it is told to, before it is killed


class _Inheritance(NamedTuple):
    """What the caller has set in its memory, where a child would not find it."""

    prefect_variables: dict[str, str]
    fsspec_options: dict[str, Any]


class _News(NamedTuple):
    records: list[logging.LogRecord]
    phase: Bar
    retries: int


def call_in_child(function: Callable[[], R]) -> R:
    """Returns or raises what `function` does. Raises NotStarted if no process could take it."""
    progress, is_unwanted = current_progress(), threading.Event()
    retries_before = progress.retries

    def answer(news: _News) -> bool:
        for record in news.records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        shown, _ = progress.snapshot()
        if (shown.title, shown.total) != (news.phase.title, news.phase.total):
            progress.start(news.phase.title, news.phase.total)
            shown.done = 0
        progress.advance(news.phase.done - shown.done)
        progress.count_retry(retries_before + news.retries - progress.retries)
        return not is_unwanted.is_set()

    with closing(Processes(1)) as child:
        outcome: Future[R] = child.submit(_serve, function, _inheritance(), answer=answer)
        try:
            return result_of(outcome)
        except ChildProcessError as error:
            raise StageinError(
                f"The run was cut off: {error.strerror}. Call it again to resume."
            ) from None
        except BaseException as error:
            is_unwanted.set()
            if wait([outcome], _STOP_SECONDS).done and isinstance(error, Cancelled):
                return outcome.result()  # which tells how far it came
            raise


def _inheritance() -> _Inheritance:
    variables: dict[str, str] = {}
    if "prefect.context" in sys.modules:
        from prefect.settings import get_current_settings

        variables = get_current_settings().to_environment_variables(exclude_unset=True)
    return _Inheritance(variables, getattr(sys.modules.get("fsspec.config"), "conf", {}))


def _serve(function: Callable[[], R], inheritance: _Inheritance) -> R:
    """The child's side of `call_in_child`."""
    os.environ.update(inheritance.prefect_variables)
    if inheritance.fsspec_options:
        from fsspec.config import conf

        conf.update(inheritance.fsspec_options)
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("stagein")
    logger.addHandler(QueueHandler(records))
    logger.setLevel(logging.INFO)
    logger.propagate = False

    def report() -> None:
        logged = [records.get() for _ in range(records.qsize())]
        if not tell_parent(_News(logged, progress.snapshot()[0], progress.retries)):
            stop.set()

    with cancel_scope() as stop, progress_scope() as progress:
        try:
            with repeating(report, POLL_SECONDS):
                return function()
        finally:
            report()
