"""Runs a flow so that no trouble with its server can fail the work, or hold it up for long.

Prefect's engine blocks for minutes on a dead server, before the flow's body and after it. So it
gets a thread of its own, which can be left behind.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Generic, TypeVar
from uuid import UUID

from prefect import Flow, settings
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler

from stagein.errors import Cancelled
from stagein.flows.call import FlowCall, ServerUnusable
from stagein.flows.embedded import Embedded
from stagein.flows.report import has_lost_server, warn_of_lost_server
from stagein.flows.server import explain, impatient_client
from stagein.paths import printable
from stagein.tasks.work import Ending, ending, submitted_runs

R = TypeVar("R")
_BEGIN_SECONDS = 15.0
_FLUSH_SECONDS = 120.0
_HURRIED_FLUSH_SECONDS = 1.5
_TICK_SECONDS = 0.05


def run_flow(call: FlowCall[R], stop: threading.Event, embedded: Embedded | None = None) -> R:
    """Returns or raises what the body does, once the server has the run's record or is lost."""
    quiet_prefect()
    with _pointed_at(embedded):
        return _Supervised(call, stop, is_embedded=bool(embedded)).result()


class _PlainFlow(Flow[..., Ending]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """They are text already, and Prefect would import FastAPI to find that out."""
        return parameters


class _Supervised(Generic[R]):
    def __init__(self, call: FlowCall[R], stop: threading.Event, is_embedded: bool) -> None:
        self._call, self._stop, self._is_embedded = call, stop, is_embedded
        self._outcome: Future[R] = Future()  # cancelled if the body is too late to begin
        self._flow_run_id: UUID | None = None
        self._engine = _in_background(self._run_engine)

    def result(self) -> R:
        try:
            self._await_beginning()
            wait([self._outcome])
        except BaseException as error:
            if not isinstance(error, Exception):
                self._stop.set()
            if not self._outcome.cancel():
                wait([self._outcome])
            raise
        self._await_record()
        return self._outcome.result()

    def _run_engine(self) -> None:
        task_runs: list[UUID] = []
        submitted_runs.set(task_runs)

        def body(dest: str, node: str, source: str) -> Ending:
            return ending(self._run_body())

        call = self._call
        dest, node, source = map(printable, (str(call.dest), call.node, call.source))
        _PlainFlow(
            body,
            name=call.name,
            flow_run_name=lambda: f"{printable(call.dest.name)} on {node}",
            retries=0,
            validate_parameters=False,
            persist_result=False,
            result_storage=settings.get_current_settings().results.local_storage_path,
        )(dest, node, source, return_state=True)
        for worker in (EventsWorker, APILogWorker):
            worker.drain_all()
        if self._is_embedded and self._flow_run_id:
            _await_task_runs(self._flow_run_id, len(task_runs))

    def _run_body(self) -> BaseException | None:
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        self._flow_run_id = context.flow_run.id
        if not self._outcome.set_running_or_notify_cancel():
            return Cancelled("The server answered too late, so this ran without it.")
        try:
            result = self._call.body()
        except BaseException as error:
            self._outcome.set_exception(error)
            return error
        self._outcome.set_result(result)
        return self._call.failure(result)

    def _await_beginning(self) -> None:
        deadline = time.monotonic() + _BEGIN_SECONDS
        while not self._flow_run_id:
            is_over = self._engine.done() or self._stop.is_set() or time.monotonic() > deadline
            if is_over and self._outcome.cancel():
                if self._stop.is_set():
                    raise Cancelled
                error = self._engine.exception() if self._engine.done() else None
                raise ServerUnusable(explain(error) if error else "it does not answer")
            time.sleep(_TICK_SECONDS)

    def _await_record(self) -> None:
        """Waits while the server answers: many task runs take a while to send."""
        assert self._flow_run_id
        deadline = time.monotonic() + _FLUSH_SECONDS
        probe = _in_background(self._probe)
        while not self._engine.done() and not probe.done() and time.monotonic() < deadline:
            if self._stop.is_set() or has_lost_server(self._flow_run_id):
                wait([self._engine], _HURRIED_FLUSH_SECONDS)
                return
            wait([self._engine], _TICK_SECONDS)
        if not self._engine.done() or self._engine.exception():
            warn_of_lost_server(self._flow_run_id)

    def _probe(self) -> None:
        """Ends with the engine, or when the server fails to answer."""
        while not wait([self._engine], 0.5).done:
            with impatient_client() as client:
                client.hello()


def _in_background(action: Callable[[], None]) -> Future[None]:
    """Unlike a pool's threads, this one does not keep the process from ending."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            action()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


def _await_task_runs(flow_run_id: UUID, count: int) -> None:
    """The server records task runs from a queue in its memory, and ours is about to end."""
    flow_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    ended = TaskRunFilter.model_validate({"state": {"type": {"any_": list(TERMINAL_STATES)}}})
    filters = {
        "flow_runs": flow_run.model_dump(mode="json"),
        "task_runs": ended.model_dump(mode="json"),
    }
    deadline = time.monotonic() + _FLUSH_SECONDS
    with impatient_client() as client:
        while client.request("POST", "/task_runs/count", json=filters).json() < count:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(2 * _TICK_SECONDS)


@contextmanager
def _pointed_at(embedded: Embedded | None) -> Iterator[None]:
    updates: dict[Any, Any] = {
        settings.PREFECT_CLIENT_MAX_RETRIES: 2,
        settings.PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,  # it costs two requests
    }
    if embedded:
        updates |= {
            settings.PREFECT_API_URL: f"{embedded.url}/api",
            settings.PREFECT_API_AUTH_STRING: embedded.auth,
        }
    with settings.temporary_settings(updates):
        yield


def _is_not_prefects(record: logging.LogRecord) -> bool:
    return not record.name.startswith(("prefect", "EventsWorker", "APILogWorker", "websockets"))


def quiet_prefect() -> None:
    """A command reports for itself. Prefect's own lines still reach the UI."""
    if settings.get_current_settings().debug_mode:
        return
    logging.raiseExceptions = False  # or each batch of logs that cannot be sent is printed
    logging.getLogger("prefect._internal").setLevel(logging.CRITICAL)
    logging.getLogger("prefect._internal.concurrency").disabled = True  # it has its own level
    for handler in logging.getLogger().handlers:
        if isinstance(handler, PrefectConsoleHandler):
            handler.addFilter(_is_not_prefects)
