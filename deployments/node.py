"""A node: does one order at a time, from the server or its own agenda, and says how it stands."""

import logging
import math
import threading
import time
from contextlib import closing
from dataclasses import replace

from stagein.deployments.link import Link
from stagein.deployments.worker import STOP_WITHIN_SECONDS, Worker
from stagein.fleet.agenda import Agenda
from stagein.fleet.config import Config
from stagein.fleet.order import Order
from stagein.fleet.status import HELD, Attempt, look_at
from stagein.flows.configured import configured_server
from stagein.flows.node_work import Step, verdict

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_FIRST_CONTACT_SECONDS = 20.0  # for a slow server; one that is down fails at once
_LOOK_EVERY_SECONDS = 15.0
# How long a flow may wait for the server before its first data set, and after its last.
_FLOW_START_SECONDS = 60.0
_FLOW_END_SECONDS = 30.0


class Node:
    def __init__(self, config: Config, stop: threading.Event) -> None:
        self._config, self._stop = config, stop
        self._standings = {name: look_at(dataset) for name, dataset in config.datasets.items()}
        self._agenda = Agenda(config, list(self._standings.values()), time.time())
        self._link = Link(config) if configured_server() else None
        self._look_at = time.monotonic() + _LOOK_EVERY_SECONDS

    def serve(self) -> None:
        """Until `stop` is set."""
        link = self._link
        if link:
            self._tell()
            link.start(_FIRST_CONTACT_SECONDS)
        else:
            log.warning("PREFECT_API_URL is not set, so this node only follows its schedules.")
        while not self._stop.is_set():
            if link and (asked := link.take()):
                self._run(*asked)
            elif order := self._agenda.due(time.time()):
                self._run(order, link.announce(order) if link else None)
            else:
                self._look_if_due()
                self._stop.wait(_TICK_SECONDS)
        if link:
            link.flush(1.0)

    def _run(self, order: Order, run_id: str | None) -> None:
        done = self._supervise(order, run_id)
        left = [dataset for dataset in order.datasets if dataset.name not in done]
        if left and run_id and not self._is_stopped(run_id):
            log.warning("The flow broke off, so the rest is done without Prefect.")
            done |= self._supervise(replace(order, datasets=tuple(left)), None, run_id)
        stopped = self._is_stopped(run_id)
        for dataset in order.datasets:
            if dataset.name not in done:
                error = "Stopped." if stopped else "Its process died. See the node's log."
                attempt = done[dataset.name] = Attempt(
                    dataset.name, error=error, may_pass=not stopped, stopped=stopped
                )
                self._note(order, Step(look_at(dataset).after(attempt), attempt))
        if self._link and run_id:
            self._link.end(run_id, *verdict(list(done.values())))

    def _supervise(
        self, order: Order, flow_run_id: str | None, run_id: str | None = None
    ) -> dict[str, Attempt]:
        """`run_id` is a run whose Cancel counts though the worker is not its flow."""
        done: dict[str, Attempt] = {}
        deadline = time.monotonic() + _FLOW_START_SECONDS if flow_run_id else math.inf
        stop_by = math.inf
        with closing(Worker(self._config, order, flow_run_id)) as worker:
            while time.monotonic() < min(deadline, stop_by):
                if stop_by == math.inf and self._is_stopped(flow_run_id or run_id):
                    worker.ask_to_stop()
                    stop_by = time.monotonic() + STOP_WITHIN_SECONDS
                try:
                    step = worker.next_step(_TICK_SECONDS)
                except EOFError:
                    break
                if step:
                    self._note(order, step)
                    if step.attempt:
                        done[step.attempt.dataset] = step.attempt
                    all_done = len(done) == len(order.datasets)
                    deadline = time.monotonic() + _FLOW_END_SECONDS if all_done else math.inf
        return done

    def _is_stopped(self, run_id: str | None) -> bool:
        cancelled = self._link and run_id and self._link.is_cancelled(run_id)
        return self._stop.is_set() or bool(cancelled)

    def _note(self, order: Order, step: Step) -> None:
        standing, attempt = step
        if attempt and attempt.error:
            log.warning("%s: %s", attempt.dataset, attempt.error)
        elif attempt:
            log.info("%s: %s", attempt.dataset, attempt.summary)
        if attempt and order.stages:
            self._agenda.record(attempt, time.time())
        self._standings[standing.dataset] = standing
        self._tell()

    def _look_if_due(self) -> None:
        """Files may go missing between runs. Looking takes at most 1% of the time."""
        started = time.monotonic()
        if self._link and started >= self._look_at:
            for name, dataset in self._config.datasets.items():
                self._standings[name] = look_at(dataset).keeping_news_of(self._standings[name])
            self._tell()
            took = time.monotonic() - started
            self._look_at = time.monotonic() + max(_LOOK_EVERY_SECONDS, 100 * took)

    def _tell(self) -> None:
        if self._link:
            self._link.tell(
                [
                    replace(standing, activity=HELD)
                    if self._agenda.waits_for_jobs(name)
                    else standing
                    for name, standing in self._standings.items()
                ]
            )
