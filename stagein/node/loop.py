"""A node: does one run at a time, for a job, the server or its scheduler, and reports."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from uuid import UUID

from stagein.errors import Cancelled, StageinError
from stagein.fleet.client import FleetClient
from stagein.fleet.config import Config
from stagein.fleet.execution import NodeView, Update, final_state
from stagein.fleet.offers import Offers
from stagein.fleet.request import RunRequest
from stagein.fleet.status import NOT_READY, PAUSED, DatasetResult, DatasetStatus, read_status
from stagein.node.connection import ServerConnection
from stagein.node.jobs import JobListener
from stagein.node.monitoring.monitor import Monitor
from stagein.node.reloading import ConfigWatcher
from stagein.node.scheduler import Scheduler
from stagein.node.sharing import OfferKeeper, serving_peers
from stagein.node.state import StateFile
from stagein.node.synced import SyncedConfig
from stagein.node.worker import STOP_WITHIN_SECONDS, WorkerProcess
from stagein.paths import printable
from stagein.runtime.cancellation import is_cancelled, sleep
from stagein.runtime.threads import repeating, spawn
from stagein.sources import scrub

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_FIRST_CONTACT_SECONDS = 25.0  # for a slow server; one that is down fails at once
_WITHDRAW_SECONDS = 2.0
_CHECK_EVERY_SECONDS = 15.0
_CHECK_OVERDUE_SECONDS = 600.0


class Node:
    """Runs what is due in a worker process, and keeps the status of each data set."""

    def __init__(
        self, config: Config, has_server: bool, watcher: ConfigWatcher | None = None
    ) -> None:
        self._config, self._watcher = config, watcher
        self._next_config: Config | None = None  # it is taken on between two runs
        self._config_error: str | None = None
        self._jobs, self._sharing, self._monitoring = JobListener(config), ExitStack(), ExitStack()
        self._share_url: str | None = None
        self._statuses = {name: read_status(dataset) for name, dataset in config.datasets.items()}
        self._saved, self._lock = StateFile(f"runs-{config.node}"), threading.Lock()
        for name, status in self._statuses.items():
            if last_run := self._saved.content.get(name):
                self._statuses[name] = status.with_last_run_of(DatasetStatus(name, **last_run))
        self._scheduler = Scheduler(
            config, self._statuses.values(), time.time(), lambda name: self._statuses[name].absent
        )
        self._synced = SyncedConfig(config.node)
        self._scheduler.catch_up(self._synced.changed_in(config))
        self._server = ServerConnection(config) if has_server else None
        self._check_at = time.monotonic() + _CHECK_EVERY_SECONDS
        self._monitor = Monitor(config, has_server, self._check)
        self._report()

    def serve(self) -> None:
        """Runs until it is cancelled. Raises if another node has its name."""
        with suppress(Cancelled), self._monitoring, self._sharing, self._jobs.listening():
            self._serve_metrics(self._config)
            self._share(self._config)
            self._connect()
            with (
                repeating(self._check_if_due, 1.0, join=False),
                repeating(self._watch_config, 1.0, join=False),
            ):
                while True:
                    self._monitor.beat()
                    self._reconfigure()
                    sleep(0 if self._run_next() else _TICK_SECONDS)
        if self._server:
            self._server.flush(1.0)

    def _connect(self) -> None:
        if server := self._server:
            server.start(_FIRST_CONTACT_SECONDS)
            paused = {name for name, status in self._statuses.items() if status.last_run == PAUSED}
            self._scheduler.leave_alone(server.paused_at_start.copy() if server.is_up else paused)
        else:
            log.warning("PREFECT_API_URL is not set, so this node only follows its schedules.")

    def _serve_metrics(self, config: Config) -> None:
        self._monitoring.close()
        self._monitoring.enter_context(self._monitor.running(config.metrics))

    def _share(self, config: Config) -> None:
        self._sharing.close()
        self._share_url = self._sharing.enter_context(serving_peers(config))
        self._sharing.enter_context(self._offering(config))

    @contextmanager
    def _offering(self, config: Config) -> Iterator[None]:
        if not (self._server and self._share_url):
            yield
            return
        offers = Offers(FleetClient(), config.node, self._share_url)
        keeper = OfferKeeper(config, offers, self._server, lambda: dict(self._statuses))
        try:
            with repeating(keeper.keep, 1.0, join=False):
                yield
        finally:
            if self._server.is_up:
                wait([spawn(offers.withdraw_all)], _WITHDRAW_SECONDS)

    def _watch_config(self) -> None:
        try:
            if self._watcher and (config := self._watcher.changed()):
                with self._lock:
                    self._next_config, self._config_error = config, None
        except StageinError as error:
            self._keep_config(error)

    def _keep_config(self, error: StageinError) -> None:
        with self._lock:
            self._config_error = printable(scrub(str(error)))
            log.warning("The node keeps its last good config. %s", self._config_error)
            self._report()

    def _reconfigure(self) -> None:
        with self._lock:
            config, self._next_config = self._next_config, None
        if config is None:
            return
        # Read first, since it may take long, and the new offers must not meet the old statuses.
        found = {name: read_status(dataset) for name, dataset in config.datasets.items()}
        restarts = [self._serve_metrics] * (config.metrics != self._config.metrics)
        restarts += [self._share] * (_shared_by(config) != _shared_by(self._config))
        try:
            for restart in restarts:
                restart(config)
        except StageinError as error:
            for restart in restarts:
                restart(self._config)
            self._keep_config(error)
            return
        with self._lock:
            self._config, before = config, self._statuses
            self._statuses = {
                n: one.with_last_run_of(before.get(n, one)) for n, one in found.items()
            }
            self._scheduler.reconfigure(config, self._statuses.values(), time.time())
            self._jobs.follow(config)
            if self._server:
                self._server.reconfigure(config)
            self._report()
        log.info("The node follows its changed config.")

    def _wanted_by_jobs(self) -> str | None:
        """The data set that a job has waited for longest, of those that a sync would help."""
        wanted = []
        for name, is_news in self._jobs.asked_for().items():
            if name in self._statuses:
                if is_news:
                    self._check(name)
                if not (self._statuses[name].ready or self._scheduler.waits_for_jobs(name)):
                    wanted.append(name)
        return next(iter(wanted), None)

    def _view(self) -> NodeView:
        removed = frozenset(name for name, one in self._statuses.items() if one.is_removed)
        return NodeView(self._jobs.awaited(), removed)

    def _run_next(self) -> bool:
        """Serves the waiting jobs, then the server and the scheduler once. False if idle."""
        server = self._server
        if server and server.refusal:
            raise server.refusal
        if name := self._wanted_by_jobs():
            wanted = RunRequest("stage", (name,), stages_absent=True)
            self._run(wanted, server.announce(wanted) if server else None)
            if self._wanted_by_jobs():
                return True
        if taken := server and not is_cancelled() and server.take(self._current_scheduler):
            self._run(*taken)
        is_connected = bool(server and server.is_up)
        request = (
            None if is_cancelled() else self._current_scheduler().due(time.time(), is_connected)
        )
        if request:
            self._run(request, server.announce(request) if server else None)
        return bool(name or taken or request)

    def _current_scheduler(self) -> Scheduler:
        if self._server:
            self._scheduler.follow(self._server.states, time.time())
        return self._scheduler

    def _run(self, request: RunRequest, run_id: UUID | None) -> None:
        results: dict[str, DatasetResult] = {}
        self._began, stop_by, is_paused = time.time(), math.inf, False
        worker = WorkerProcess(self._config, request, run_id, self._share_url, self._view())
        may_give_way = request.action == "audit" and "repair" not in request.flags
        has_given_way = False
        with closing(worker), suppress(EOFError):
            while time.monotonic() < stop_by:
                self._monitor.beat()
                interruption = self._server.interruption if self._server else None
                if stop_by == math.inf and (interruption or is_cancelled()):
                    is_paused = bool(interruption and interruption.is_paused())
                    worker.ask_to_stop(is_paused)
                    stop_by = time.monotonic() + STOP_WITHIN_SECONDS
                elif stop_by == math.inf and may_give_way and self._wanted_by_jobs():
                    worker.ask_to_stop(is_paused=False)
                    has_given_way, stop_by = True, time.monotonic() + STOP_WITHIN_SECONDS
                worker.tell(self._view())
                if update := worker.next_update(_TICK_SECONDS):
                    self._note(request, run_id, update)
                    if update.result and update.result.dataset in request.datasets:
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
        for result in results.values() if has_given_way else ():
            if result.stopped:
                log.info("%s: its audit begins again once the job has its data.", result.dataset)
                self._scheduler.record(
                    request, replace(result, held=True), self._began, time.time()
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
                self._monitor.record(request, result, status)
                if request.stages and result.is_synced:
                    self._synced.note(self._config.datasets[result.dataset])
            self._statuses[status.dataset] = status
            self._report()
        has_tried = (
            result and request.stages and not (result.held or result.skipped or result.removed)
        )
        if has_tried and not (status.ready or is_cancelled()):
            self._jobs.refuse(status.dataset, status.error or status.last_run or NOT_READY)

    def _check_if_due(self) -> None:
        """Files may go missing at any time, also during a run. Looking takes at most 1% of it."""
        started = time.monotonic()
        if (self._server or self._config.metrics) and started >= self._check_at:
            for name in self._config.datasets:
                self._check(name)
            took = time.monotonic() - started
            self._check_at = time.monotonic() + max(_CHECK_EVERY_SECONDS, 100 * took)
            with self._lock:
                self._report()

    def _check(self, name: str) -> None:
        with self._lock:
            before, dataset = self._statuses.get(name), self._config.datasets.get(name)
        if before and dataset:
            found = replace(read_status(dataset), activity=before.activity)
            with self._lock:
                if self._statuses.get(name) is before:  # or a run has told of it meanwhile
                    self._statuses[name] = found.with_last_run_of(before)
                    self._report()

    def _report(self) -> None:
        statuses = self._statuses.items()
        lasting = {
            name: one
            for name, one in statuses
            if one.failing_since or one.is_removed or one.last_run == PAUSED
        }
        self._saved.save({name: one.last_run_fields for name, one in lasting.items()})
        waiting, error = self._scheduler.waiting_work, self._config_error
        shown = {
            name: replace(one, activity=one.activity or waiting(name), config_error=error)
            for name, one in statuses
        }
        self._monitor.observe(self._config, shown, self._scheduler.triggers)
        if self._server:
            self._server.report(
                list(shown.values()), valid_until=self._check_at + _CHECK_OVERDUE_SECONDS
            )


def _shared_by(config: Config) -> object:
    """All that the server for peers depends on."""
    folders = {name: dataset.job.destination for name, dataset in config.datasets.items()}
    return config.share and (config.share, folders)
