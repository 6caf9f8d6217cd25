"""What a flow run shows in the UI besides its tasks: logs, progress and artifacts.

Nothing here holds up the data. One thread talks to the server, and may fail or hang.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar
from uuid import UUID

from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.logging.handlers import APILogHandler

from stagein.auditing import AuditJob
from stagein.errors import StageinError
from stagein.orchestration.artifacts import report_artifact, sync_summary
from stagein.orchestration.client import (
    ANSWER_SECONDS,
    explain,
    pause_between_looks,
    quick_client,
    retry_busy,
)
from stagein.paths import printable
from stagein.progress import current_progress, progress_scope
from stagein.reports.markup import markdown_code
from stagein.reports.model import Report
from stagein.runtime.cancellation import cancel_scope, current_scope, is_cancelled
from stagein.runtime.threads import spawn
from stagein.sources import scrub
from stagein.staging.job import Job
from stagein.staging.sync import SyncResult
from stagein.units import format_size


class Result(Protocol):
    @property
    def error(self) -> StageinError | None: ...


R = TypeVar("R", bound=Result)
_LOOK_EVERY_SECONDS = (1.0, 7.0)  # at first, and in a long run
_MISSES_TO_GIVE_UP = 3
_CLOSE_POLL_SECONDS = 1.0
_is_lost: dict[UUID, bool] = {}  # has the runs that were warned of
# Of the engine's lines about a task: its state says the same, and they name no file.
_ENGINE_LINES = ("Finished in state", "Task run failed with", "Running hook", "Hook ")
_reporting_to: ContextVar[logging.Handler | None] = ContextVar("reporting_to", default=None)
_changing_loggers, _restore_loggers = threading.Lock(), ExitStack()
_log = logging.getLogger(__name__)


def has_lost_server(flow_run_id: UUID) -> bool:
    return _is_lost.get(flow_run_id, False)


def warn_of_lost_server(flow_run_id: UUID) -> None:
    """Notes that the server is lost, and says so once for each flow run."""
    has_warned, _is_lost[flow_run_id] = flow_run_id in _is_lost, True
    if has_warned:
        return
    _log.warning(
        "The Prefect server stopped answering. The work goes on, but its record of flow run "
        "%s will be incomplete.",
        flow_run_id,
    )


class RunReporter:
    """Keeps a flow run's progress bar, obeys Cancel and Pause, and posts the report at the end."""

    def __init__(
        self,
        flow_run_id: UUID,
        subject: str,
        summarize: Callable[[Any], Report],
        cancel: threading.Event,
    ) -> None:
        self.flow_run_id = flow_run_id
        self._subject, self._summarize, self._cancel = subject, summarize, cancel
        self._progress, self._ended = current_progress(), threading.Event()
        self._summary: tuple[Report, bool] | None = None
        self._bar: UUID | None = None
        self._percent = 0.0
        self.paused: State[Any] | None = None
        self._misses = 0
        self._thread = spawn(self._keep)

    def conclude(self, result: R) -> R:
        """Makes the run's summary. Returns the result, or raises its error with it attached."""
        self.summarize(result)
        if result.error:
            result.error.result = result
            raise result.error
        return result

    def summarize(self, result: Result) -> None:
        is_complete = getattr(result, "finished", result.error is None)
        self._summary = self._summarize(result), is_complete

    def close(self) -> None:
        self._ended.set()
        deadline = time.monotonic() + ANSWER_SECONDS
        while not wait([self._thread], _CLOSE_POLL_SECONDS).done and not is_cancelled():
            if has_lost_server(self.flow_run_id) or time.monotonic() > deadline:
                warn_of_lost_server(self.flow_run_id)
                return

    def _keep(self) -> None:
        with quick_client() as client:
            began, pause = time.monotonic(), _LOOK_EVERY_SECONDS[0]
            while not self._ended.wait(pause):
                asked, pause = time.monotonic(), _LOOK_EVERY_SECONDS[0]
                with self._missing_at_most(_MISSES_TO_GIVE_UP):
                    self._obey_cancel(client)
                    took = time.monotonic() - asked
                    self._show_progress(client)
                    pause = pause_between_looks(asked - began, took, *_LOOK_EVERY_SECONDS)
            with self._missing_at_most(1):
                self._show_summary(client)

    @contextmanager
    def _missing_at_most(self, misses: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.debug("Prefect: %s", explain(error))
            self._misses += 1
            if self._misses >= misses:
                warn_of_lost_server(self.flow_run_id)
        else:
            self._misses = 0
            if self.flow_run_id in _is_lost:
                _is_lost[self.flow_run_id] = False

    def _obey_cancel(self, client: SyncPrefectClient) -> None:
        """Stops the work on Cancel or Pause, since no runner watches a command's flow run."""
        state = client.read_flow_run(self.flow_run_id).state
        if state and state.is_paused():
            self.paused = state
        if state and (state.is_cancelling() or state.is_cancelled() or self.paused):
            self._cancel.set()

    def _show_progress(self, client: SyncPrefectClient) -> None:
        phase, _ = self._progress.snapshot()
        caption = phase.title
        if phase.total:
            self._percent = min(100.0, max(0.0, 100 * phase.done / phase.total))
            caption += f", {format_size(phase.done)} of {format_size(phase.total)}"
        self._set_bar(client, self._percent, ", ".join(filter(None, (caption, phase.note))))

    def _show_summary(self, client: SyncPrefectClient) -> None:
        if self._summary is None:
            return
        summary, is_complete = self._summary
        if not self.paused:
            retry_busy(
                client.create_artifact, report_artifact(self._subject, summary, self.flow_run_id)
            )
        if self.paused or not is_complete:
            self._set_bar(client, self._percent, "paused" if self.paused else "not finished")
        elif self._subject.startswith("stage"):
            self._set_bar(client, 100.0, "done")
        elif self._bar:  # a full bar beside a report of damage would mislead
            retry_busy(client.delete_artifact, self._bar)

    def _set_bar(self, client: SyncPrefectClient, percent: float, caption: str) -> None:
        description = f"{markdown_code(self._subject)}: {caption}"
        if self._bar:
            retry_busy(
                client.update_artifact,
                self._bar,
                ArtifactUpdate(data=percent, description=description),
            )
        else:
            bar = ArtifactCreate(
                type="progress", data=percent, description=description, flow_run_id=self.flow_run_id
            )
            self._bar = retry_busy(client.create_artifact, bar).id


class _LogsToServer(APILogHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(scrub(record.getMessage()))

    def flush(self) -> None:
        """Whoever runs the flow flushes, and knows how long to wait."""


def _is_telling(record: logging.LogRecord) -> bool:
    return not (_reporting_to.get() and str(record.msg).startswith(_ENGINE_LINES))


@contextmanager
def _logging_to_server() -> Iterator[None]:
    """Sends stagein's lines to the current flow run. The last run to end restores the loggers."""
    logger, tasks_logger = logging.getLogger("stagein"), logging.getLogger("prefect.task_runs")
    token = _reporting_to.set(handler := _LogsToServer())
    handler.addFilter(lambda record: _reporting_to.get() is handler)  # not another run's
    with _changing_loggers:
        if not logger.level:
            logger.setLevel(logging.INFO)
            _restore_loggers.callback(logger.setLevel, logging.NOTSET)
        tasks_logger.addFilter(_is_telling)
        logger.addHandler(handler)
    try:
        yield
    finally:
        _reporting_to.reset(token)
        with _changing_loggers:
            logger.removeHandler(handler)
            if not any(isinstance(other, _LogsToServer) for other in logger.handlers):
                tasks_logger.removeFilter(_is_telling)
                _restore_loggers.close()


@contextmanager
def reporting(
    verb: str, job: Job | AuditJob, summarize: Callable[[Any], Report]
) -> Iterator[RunReporter]:
    """Reports to the current flow run, and cancels the work inside when that run is cancelled."""
    context = FlowRunContext.get()
    if not context or not context.flow_run:
        raise RuntimeError("This must be called in the body of a flow.")
    with _logging_to_server(), cancel_scope(current_scope()) as cancel, progress_scope():
        node = job.options.node if isinstance(job, Job) else job.node
        subject = f"{verb} {job.destination.root.name} on {node}"
        report = RunReporter(context.flow_run.id, subject, summarize, cancel)
        try:
            yield report
        except BaseException as error:
            if not isinstance(error, Exception):  # Pause, SIGTERM or Ctrl-C
                cancel.set()
            if isinstance(error, Pause):
                report.paused = error.state
            elif report.paused:  # any other ending would take the place of the pause
                raise Pause(state=report.paused) from None
            raise
        finally:
            report.close()


@contextmanager
def reporting_sync(job: Job) -> Iterator[RunReporter]:
    """`reporting`, with a summary also for a sync that fails."""
    with reporting("stage", job, partial(sync_summary, job)) as report:
        try:
            yield report
        except StageinError as error:
            report.summarize(error.result or SyncResult(error=error))
            raise
