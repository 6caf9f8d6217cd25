"""A node: does one run at a time, from the server or its own scheduler, and reports its status."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from uuid import UUID

from stagein.errors import Cancelled
from stagein.fleet.client import FleetClient
from stagein.fleet.config import Config
from stagein.fleet.execution import Update, final_state
from stagein.fleet.offers import Offers
from stagein.fleet.request import RunRequest
from stagein.fleet.status import HELD, PAUSED, DatasetResult, DatasetStatus, read_status
from stagein.node.connection import ServerConnection
from stagein.node.scheduler import Scheduler
from stagein.node.sharing import OfferKeeper, serving_peers
from stagein.node.state import StateFile
from stagein.node.worker import STOP_WITHIN_SECONDS, WorkerProcess
from stagein.runtime.cancellation import is_cancelled, sleep
from stagein.runtime.threads import repeating, spawn

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_FIRST_CONTACT_SECONDS = 25.0  # for a slow server; one that is down fails at once
_WITHDRAW_SECONDS = 2.0
_CHECK_EVERY_SECONDS = 15.0
_CHECK_OVERDUE_SECONDS = 600.0


class Node:
    """Runs what is due in a worker process, and keeps the status of each data set."""

    def __init__(self, config: Config, has_server: bool) -> None:
        self._config = config
        self._share_url: str | None = None
        self._statuses = {name: read_status(dataset) for name, dataset in config.datasets.items()}
        self._saved, self._lock = StateFile(f"runs-{config.node}"), threading.Lock()
        for name, status in self._statuses.items():
            if last_run := self._saved.content.get(name):
                self._statuses[name] = status.with_last_run_of(DatasetStatus(name, **last_run))
        self._scheduler = Scheduler(config, self._statuses.values(), time.time())
        self._server = ServerConnection(config) if has_server else None
        self._check_at = time.monotonic() + _CHECK_EVERY_SECONDS

    def serve(self) -> None:
        """Runs until it is cancelled. Raises if another node has its name."""
        with suppress(Cancelled), serving_peers(self._config) as self._share_url:
            self._connect()
            with repeating(self._check_if_due, 1.0, join=False), self._offering():
                while True:
                    sleep(0 if self._run_next() else _TICK_SECONDS)
        if self._server:
            self._server.flush(1.0)

    def _connect(self) -> None:
        if server := self._server:
            self._report()
            server.start(_FIRST_CONTACT_SECONDS)
            paused = {name for name, status in self._statuses.items() if status.last_run == PAUSED}
            self._scheduler.leave_alone(server.paused_at_start.copy() if server.is_up else paused)
        else:
            log.warning("PREFECT_API_URL is not set, so this node only follows its schedules.")

    @contextmanager
    def _offering(self) -> Iterator[None]:
        if not (self._server and self._share_url):
            yield
            return
        offers = Offers(FleetClient(), self._config.node, self._share_url)
        keeper = OfferKeeper(self._config, offers, self._server, lambda: dict(self._statuses))
        try:
            with repeating(keeper.keep, 1.0, join=False):
                yield
        finally:
            if self._server.is_up:
                wait([spawn(offers.withdraw_all)], _WITHDRAW_SECONDS)

    def _run_next(self) -> bool:
        """Gives the server and the scheduler one turn each. False if neither had a run."""
        server = self._server
        if server and server.refusal:
            raise server.refusal
        if taken := server and server.take(self._current_scheduler):
            self._run(*taken)
        is_connected = bool(server and server.is_up)
        request = (
            None if is_cancelled() else self._current_scheduler().due(time.time(), is_connected)
        )
        if request:
            self._run(request, server.announce(request) if server else None)
        return bool(taken or request)

    def _current_scheduler(self) -> Scheduler:
        if self._server:
            self._scheduler.follow(self._server.states, time.time())
        return self._scheduler

    def _run(self, request: RunRequest, run_id: UUID | None) -> None:
        results: dict[str, DatasetResult] = {}
        self._began, stop_by, is_paused = time.time(), math.inf, False
        worker = WorkerProcess(self._config, request, run_id, self._share_url)
        with closing(worker), suppress(EOFError):
            while time.monotonic() < stop_by:
                interruption = self._server.interruption if self._server else None
                if stop_by == math.inf and (interruption or is_cancelled()):
                    is_paused = bool(interruption and interruption.is_paused())
                    worker.ask_to_stop(is_paused)
                    stop_by = time.monotonic() + STOP_WITHIN_SECONDS
                if update := worker.next_update(_TICK_SECONDS):
                    self._note(request, run_id, update)
                    if update.result:
                        results[update.result.dataset] = update.result
        is_paused |= any(result.paused for result in results.values())
        stopped = is_paused or stop_by < math.inf
        for name in (name for name in request.datasets if name not in results):
            error = "Stopped." if stopped else "Its process died. See the node's log."
            results[name] = DatasetResult(
                name, error=error, is_transient=not stopped, stopped=stopped
            )
            self._note(
                request, run_id, Update(read_status(self._config.datasets[name]), results[name])
            )
        if self._server and run_id:
            self._server.end(run_id, None if is_paused else final_state(list(results.values())))

    def _note(self, request: RunRequest, run_id: UUID | None, update: Update) -> None:
        status, result = update
        with self._lock:
            status = status.with_last_run_of(self._statuses[status.dataset])
            if result:
                level = logging.WARNING if result.error else logging.INFO
                log.log(level, "%s: %s", result.dataset, result.error or result.summary)
                self._scheduler.record(request, result, self._began, time.time())
                status = status.after(result, request.stages, str(run_id) if run_id else None)
            self._statuses[status.dataset] = status
            self._report()

    def _check_if_due(self) -> None:
        """Files may go missing at any time, also during a run. Looking takes at most 1% of it."""
        started = time.monotonic()
        if self._server and started >= self._check_at:
            for name, dataset in self._config.datasets.items():
                before, found = self._statuses[name], read_status(dataset)
                with self._lock:
                    if self._statuses[name] is before:  # or a run has told of it meanwhile
                        found = replace(found, activity=before.activity)
                        self._statuses[name] = found.with_last_run_of(before)
            took = time.monotonic() - started
            self._check_at = time.monotonic() + max(_CHECK_EVERY_SECONDS, 100 * took)
            with self._lock:
                self._report()

    def _report(self) -> None:
        statuses = self._statuses.items()
        lasting = {
            name: one for name, one in statuses if one.failing_since or one.last_run == PAUSED
        }
        self._saved.save({name: one.last_run_fields for name, one in lasting.items()})
        if self._server:
            waits = self._scheduler.waits_for_jobs
            shown = [replace(one, activity=HELD) if waits(name) else one for name, one in statuses]
            self._server.report(shown, valid_until=self._check_at + _CHECK_OVERDUE_SECONDS)
