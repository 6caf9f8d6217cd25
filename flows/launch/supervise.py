"""Runs a flow so that no trouble with its server can fail the work, or hold it up for long.

Prefect's engine blocks for minutes on a dead server, before the flow's body and after it. So it
gets a thread of its own, which can be left behind.
"""

import copy
import logging
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from uuid import UUID

from prefect import Flow, State, flow_engine, settings
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Pause
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler

from stagein.errors import Cancelled
from stagein.flows.launch.embedded import Embedded, ServerUnusable
from stagein.orchestration.client import explain, quick_client, server_answers
from stagein.orchestration.reporting import has_lost_server, warn_of_lost_server
from stagein.orchestration.tasks import started_task_runs, state_for
from stagein.runtime.cancellation import cancel_scope, current_scope, is_cancelled, poll
from stagein.runtime.threads import spawn

_FLUSH_SECONDS = 120.0
_HURRIED_FLUSH_SECONDS = 1.5
_TICK_SECONDS = 0.05


def run_flow(
    flow: Flow[..., Any],
    parameters: dict[str, Any],
    *,
    embedded: Embedded | None = None,
    flow_run_id: UUID | None = None,
    start_within: float = 15.0,
) -> Any:
    """Returns or raises what the flow's body does, once the server has the run or is lost.

    `flow_run_id` names a run that the server has made already. Raises ServerUnusable if the body
    could not begin.
    """
    quiet_prefect()
    updates: dict[Any, Any] = {
        settings.PREFECT_CLIENT_MAX_RETRIES: 2,
        settings.PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,  # it costs two requests
    }
    if embedded:
        updates[settings.PREFECT_API_URL] = f"{embedded.url}/api"
        updates[settings.PREFECT_API_AUTH_STRING] = embedded.auth
    with settings.temporary_settings(updates), cancel_scope(current_scope()) as cancel:
        run = _SupervisedRun(flow, parameters, flow_run_id, is_embedded=bool(embedded))
        try:
            run.await_start(start_within)
            wait([run.outcome])
        except BaseException as error:
            if not isinstance(error, Exception):  # such as Ctrl-C
                cancel.set()
            if not run.outcome.cancel():
                wait([run.outcome])
            raise
        run.await_record()
        return run.outcome.result()


class _SupervisedRun:
    """A flow run whose engine is in another thread, and whose body's outcome comes at once."""

    def __init__(
        self,
        flow: Flow[..., Any],
        parameters: dict[str, Any],
        run_id: UUID | None,
        is_embedded: bool,
    ) -> None:
        self.outcome: Future[Any] = Future()  # cancelled if the body is too late to begin
        self._flow, self._is_embedded = flow, is_embedded
        self._id: UUID | None = None
        self._engine = spawn(lambda: self._run_engine(parameters, run_id))

    def await_start(self, seconds: float) -> None:
        for _ in poll(_TICK_SECONDS, seconds):
            if self._id or self._engine.done():
                break
        if not self._id and self.outcome.cancel():
            error = self._engine.exception() if self._engine.done() else None
            raise ServerUnusable(explain(error) if error else "it does not answer")

    def await_record(self) -> None:
        """Waits until the server has all of the run, for as long as it answers."""
        assert self._id
        deadline = time.monotonic() + _FLUSH_SECONDS
        probe = spawn(self._probe)
        while not self._engine.done() and not probe.done() and time.monotonic() < deadline:
            if is_cancelled() or has_lost_server(self._id):
                wait([self._engine], _HURRIED_FLUSH_SECONDS)
                return
            wait([self._engine], _TICK_SECONDS)
        if not self._engine.done() or self._engine.exception():
            warn_of_lost_server(self._id)

    def _run_engine(self, parameters: dict[str, Any], run_id: UUID | None) -> None:
        started_task_runs.set(task_runs := set[UUID]())
        flow, flow_run = copy.copy(self._flow), None
        flow.fn = wraps(flow.fn)(partial(self._body))
        flow.should_validate_parameters = False  # the caller has
        if run_id:
            with quick_client() as client:
                flow_run = client.read_flow_run(run_id)
            flow_run.parameters = {}  # the caller has taken all that it trusts
        flow_engine.run_flow(flow, flow_run, parameters, return_type="state")
        for worker in (EventsWorker, APILogWorker):
            worker.drain_all()
        if self._is_embedded and self._id and task_runs:
            _await_task_runs(self._id, len(task_runs))

    def _body(self, *args: Any, **kwargs: Any) -> Any:
        if self._id:  # once only, whatever retries the server has set
            return self._returned
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        self._returned: Any = state_for(
            Cancelled("The server answered too late, so this ran without it.")
        )
        may_begin = self.outcome.set_running_or_notify_cancel()
        self._id = context.flow_run.id
        if may_begin:
            try:
                self._returned = self._flow.fn(*args, **kwargs)
            except Pause:
                self.outcome.set_exception(Cancelled("Paused. Run the same command to resume."))
                raise
            except BaseException as error:
                self._returned = state_for(error)
            if isinstance(self._returned, State) and isinstance(self._returned.data, BaseException):
                self.outcome.set_exception(self._returned.data)
            else:
                self.outcome.set_result(self._returned)
        return self._returned

    def _probe(self) -> None:
        """Ends with the engine, or when the server fails to answer."""
        while not wait([self._engine], 0.5).done and server_answers():
            pass


def _await_task_runs(flow_run_id: UUID, count: int) -> None:
    """Waits until the server has stored them: its queue is in memory, and it is about to end."""
    query: dict[str, Any] = {
        "flow_run_filter": FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}}),
        "task_run_filter": TaskRunFilter.model_validate(
            {"state": {"type": {"any_": TERMINAL_STATES}}}
        ),
    }
    with quick_client() as client, suppress(Cancelled):
        tries = poll(2 * _TICK_SECONDS, _FLUSH_SECONDS)
        if not any(client.read_task_runs(**query, offset=count - 1, limit=1) for _ in tries):
            raise TimeoutError


def _is_not_prefects(record: logging.LogRecord) -> bool:
    return not record.name.startswith(("prefect", "EventsWorker", "APILogWorker", "websockets"))


def quiet_prefect() -> None:
    """Keeps Prefect's lines off the terminal. They reach the UI."""
    if not settings.get_current_settings().debug_mode:
        logging.raiseExceptions = False  # or each batch of logs that cannot be sent is printed
        logging.getLogger("prefect._internal").setLevel(logging.CRITICAL)
        logging.getLogger("prefect._internal.concurrency").disabled = True  # it has its own level
        for handler in logging.getLogger().handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(_is_not_prefects)
