"""A node: does one run at a time, from the server or its own scheduler, and reports its status."""

import logging
import math
import time
from contextlib import closing, suppress
from dataclasses import replace
from uuid import UUID

from stagein.errors import Cancelled
from stagein.fleet.config import Config
from stagein.fleet.execution import Update, final_state
from stagein.fleet.request import RunRequest
from stagein.fleet.status import HELD, DatasetResult, read_status
from stagein.node.connection import ServerConnection
from stagein.node.scheduler import Scheduler
from stagein.node.worker import STOP_WITHIN_SECONDS, WorkerProcess
from stagein.runtime.cancellation import is_cancelled, sleep

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_FIRST_CONTACT_SECONDS = 20.0  # for a slow server; one that is down fails at once
_CHECK_EVERY_SECONDS = 15.0


class Node:
    def __init__(self, config: Config, has_server: bool) -> None:
        self._config = config
        self._statuses = {name: read_status(dataset) for name, dataset in config.datasets.items()}
        self._scheduler = Scheduler(config, self._statuses.values(), time.time())
        self._server = ServerConnection(config) if has_server else None
        self._check_at = time.monotonic() + _CHECK_EVERY_SECONDS

    def serve(self) -> None:
        """Runs until it is cancelled."""
        if server := self._server:
            self._report()
            server.start(_FIRST_CONTACT_SECONDS)
        else:
            log.warning("PREFECT_API_URL is not set, so this node only follows its schedules.")
        with suppress(Cancelled):
            while True:
                sleep(0 if self._run_next() else _TICK_SECONDS)
                self._check_if_due()
        if server:
            server.flush(1.0)

    def _run_next(self) -> bool:
        server, scheduler = self._server, self._scheduler

        def start_time(request: RunRequest, scheduled_at: float) -> float | None:
            assert server
            scheduler.follow(server.states, time.time())
            return scheduler.start_time(request, scheduled_at)

        if server:
            if taken := server.take(start_time):
                self._run(*taken)
                return True
            scheduler.follow(server.states, time.time())
        if request := scheduler.due(time.time(), is_connected=bool(server and server.is_up)):
            self._run(request, server.announce(request) if server else None)
        return bool(request)

    def _run(self, request: RunRequest, run_id: UUID | None) -> None:
        results: dict[str, DatasetResult] = {}
        stop_by = math.inf
        with closing(WorkerProcess(self._config, request, run_id)) as worker, suppress(EOFError):
            while time.monotonic() < stop_by:
                if stop_by == math.inf and self._is_stopped(run_id):
                    worker.ask_to_stop()
                    stop_by = time.monotonic() + STOP_WITHIN_SECONDS
                if update := worker.next_update(_TICK_SECONDS):
                    self._note(request, update)
                    if update.result:
                        results[update.result.dataset] = update.result
        stopped = self._is_stopped(run_id)
        for name in request.datasets:
            if name not in results:
                error = "Stopped." if stopped else "Its process died. See the node's log."
                result = DatasetResult(name, error=error, is_transient=not stopped, stopped=stopped)
                results[name] = result
                self._note(
                    request, Update(read_status(self._config.datasets[name]).after(result), result)
                )
        if self._server and run_id:
            self._server.end(run_id, final_state(list(results.values())))

    def _is_stopped(self, run_id: UUID | None) -> bool:
        return is_cancelled() or bool(self._server and run_id and self._server.is_cancelled(run_id))

    def _note(self, request: RunRequest, update: Update) -> None:
        status, result = update
        if result:
            level = logging.WARNING if result.error else logging.INFO
            log.log(level, "%s: %s", result.dataset, result.error or result.summary)
            self._scheduler.record(request, result, time.time())
        self._statuses[status.dataset] = status
        self._report()

    def _check_if_due(self) -> None:
        """Files may go missing between runs. Checking takes at most 1% of the time."""
        started = time.monotonic()
        if self._server and started >= self._check_at:
            for name, dataset in self._config.datasets.items():
                self._statuses[name] = read_status(dataset).with_last_run_of(self._statuses[name])
            self._report()
            took = time.monotonic() - started
            self._check_at = time.monotonic() + max(_CHECK_EVERY_SECONDS, 100 * took)

    def _report(self) -> None:
        if self._server:
            self._server.report(
                [
                    replace(status, activity=HELD)
                    if self._scheduler.waits_for_jobs(name)
                    else status
                    for name, status in self._statuses.items()
                ]
            )
