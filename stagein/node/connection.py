"""A node's connection to the server, kept by one thread so that staging never waits for it.

Prefect's own runner would also take an entrypoint and pull steps from the server, and run them.
"""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import State, states
from prefect.client.schemas.objects import FlowRun

from stagein.deployments.node import node_deployment
from stagein.errors import UsageError
from stagein.fleet.client import FLEET_TAG, PAGE, FleetClient, ServerError
from stagein.fleet.config import Config
from stagein.fleet.request import (
    FLAGS,
    GUARDED,
    HEARTBEAT_SECONDS,
    POLL_SECONDS,
    Action,
    RunRequest,
    parse_request,
)
from stagein.fleet.status import UNKNOWN, DatasetStatus
from stagein.node.name import VARIABLE, NameClaim, NameTaken
from stagein.node.scheduler import Scheduler
from stagein.node.schedules import DeploymentState, States, with_config
from stagein.node.state import StateFile
from stagein.orchestration.client import pause_between_looks
from stagein.runtime.cancellation import detached, poll
from stagein.runtime.threads import spawn

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# For a while after its start and after each run, a node asks more often: more is likely to come.
ALERT_FOR_SECONDS = 30.0
_ALERT_POLL_SECONDS = 3.0
_ALERT_REFRESH_SECONDS = 10.0
_REFRESH_SECONDS = 60.0
_REPOST_SECONDS = 60.0  # for a status of which only the time has changed
_OWN_TAG = "stagein-own"  # of the runs that a node starts itself


class ServerConnection:
    """Registers the node, posts its status, and brings it runs, schedules and interruptions."""

    def __init__(self, config: Config) -> None:
        self._config, self._client = config, FleetClient()
        server = hashlib.sha256(self._client.url.encode()).hexdigest()[:8]
        self._saved = StateFile(f"schedules-{config.node}-{server}")
        seen = self._saved.content
        self.states: States = {name: with_config(config, name, seen.get(name)) for name in FLAGS}
        self._name = NameClaim(config.node, server, self._client)
        self.refusal: NameTaken | None = None  # after which it asks the server nothing more
        self.is_up, self.registrations = False, 0
        self.paused_at_start: set[str] = set()  # data sets whose run waits for Resume
        self._ids: dict[Action, UUID] = {}
        self._registered = config
        self._refresh_at = self._poll_at = self._repost_at = self._valid_until = 0.0
        self._watch_at = self._alert_since = self._current_since = self._heartbeat_at = 0.0
        self._has_warned = self._is_large_fleet = False
        self._statuses: list[DatasetStatus] = []
        self._posted: list[DatasetStatus] | None = None
        self._waiting: list[FlowRun] = []
        self._endings: dict[UUID, State[Any]] = {}
        self._current: UUID | None = None
        self.interruption: State[Any] | None = None  # of the current run, by Cancel or Pause
        self._wake, self._tried = threading.Event(), threading.Event()

    def start(self, timeout: float) -> None:
        """Waits that long for the first contact, so that the first run shows on the server."""
        with detached():  # it reports the last run after the node is told to stop
            spawn(self._keep)
        for _ in poll(0.05, timeout):
            if self._tried.is_set():
                return

    def reconfigure(self, config: Config) -> None:
        """Follows a changed config at once, and registers it when the server answers."""
        self._config = config
        self.states = {name: with_config(config, name, self.states[name]) for name in FLAGS}
        self._wake.set()

    def report(self, statuses: Sequence[DatasetStatus], valid_until: float) -> None:
        """Has these posted. Past that time they are posted as unknown: the disk may hang."""
        self._statuses, self._valid_until = list(statuses), valid_until
        self._wake.set()

    def take(self, scheduler: Callable[[], Scheduler]) -> tuple[RunRequest, UUID] | None:
        """Claims the oldest run that is due. The scheduler judges those that a schedule made."""
        while waiting := self._waiting:
            run = waiting.pop(0)
            action = next(
                (name for name, id_ in self._ids.items() if id_ == run.deployment_id), None
            )
            try:
                request = action and parse_request(self._config, action, run.parameters)
                if request and self._is_due(run, request, scheduler) and self._client.claim(run.id):
                    self._watch(run.id)
                    if run.auto_scheduled:
                        request = replace(request, stages_absent=False)
                    if run.start_time:  # it was paused, and what it fetched must count
                        request = replace(request, flags=request.flags - {"force"}, is_resumed=True)
                    return request, run.id
            except UsageError as error:
                log.warning("Refused a run: %s", error)
                self.end(run.id, states.Failed(message=str(error)))
            except ServerError:  # the claim may have gone through, and nobody would run it
                self.end(
                    run.id, states.Scheduled(message="The node lost the server, and will retry.")
                )
                break
        return None

    def announce(self, request: RunRequest) -> UUID | None:
        """Makes a run for the node's own request. None if the server is out of reach."""
        self._current = self.interruption = None
        with suppress(ServerError):
            if self.is_up:
                deployment, parameters = self._ids[request.action], request.parameters
                self._watch(self._client.create_run(deployment, parameters, _OWN_TAG, claimed=True))
        return self._current

    def end(self, run_id: UUID, state: State[Any] | None) -> None:
        """Lets go of a run, and gives it `state` as soon as possible, unless it has ended."""
        self._current, self._alert_since = None, time.monotonic()
        self._poll_at = min(self._poll_at, self._alert_since + _ALERT_POLL_SECONDS)
        if state:
            self._endings[run_id] = state
        self._wake.set()

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._endings and self.is_up and time.monotonic() < deadline:
            time.sleep(0.05)

    def _watch(self, run_id: UUID) -> None:
        self._current, self.interruption = run_id, None
        self._current_since = self._watch_at = time.monotonic()

    def _is_alert(self) -> bool:
        return not self._current and time.monotonic() < self._alert_since + ALERT_FOR_SECONDS

    def _is_due(
        self,
        run: FlowRun,
        request: RunRequest,
        scheduler: Callable[[], Scheduler],
    ) -> bool:
        if run.auto_scheduled and request.action in GUARDED:
            raise UsageError(f"A node takes no {request.action} from a schedule. Delete that.")
        if run.start_time or not (run.auto_scheduled and run.expected_start_time):
            return True
        at = scheduler().start_time(request, run.expected_start_time.timestamp())
        if at is None:
            why = "Its schedule is paused or gone, its data is absent, or this has just been done."
            self.end(run.id, states.Cancelled(message=why))
        elif at > self._client.clock + POLL_SECONDS:  # or the UI would call it late
            later = datetime.fromtimestamp(at, UTC)
            self.end(run.id, states.Scheduled(scheduled_time=later, message="This node's jitter."))
        return at is not None and at <= self._client.clock + 1

    def _keep(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._exchange()
            except NameTaken as error:
                self.is_up, self.refusal = False, error
                self._tried.set()
                return
            except Exception as error:  # whatever a server answers, the node goes on
                if not self._has_warned:
                    log.warning("%s Staging goes on, and the node registers when it can.", error)
                self.is_up, self._has_warned, self._refresh_at, self._waiting = False, True, 0, []
            else:
                if self._has_warned:
                    log.info("The Prefect server is back.")
                self.is_up, self._has_warned = True, False
            self._tried.set()
            self._wake.wait(_TICK_SECONDS if self.is_up else _ALERT_POLL_SECONDS)

    def _exchange(self) -> None:
        if time.monotonic() >= self._refresh_at or self._registered is not self._config:
            self._refresh()
        if (current := self._current) and (asked := time.monotonic()) >= self._watch_at:
            state = self._client.state_of(current)
            age, took = asked - self._current_since, time.monotonic() - asked
            self._watch_at = asked + pause_between_looks(age, took, _TICK_SECONDS, POLL_SECONDS)
            if (
                state
                and (state.is_cancelling() or state.is_cancelled() or state.is_paused())
                and current == self._current
            ):
                self.interruption = state
        statuses = self._statuses
        if time.monotonic() > self._valid_until:
            statuses = [replace(status, state=UNKNOWN) for status in statuses]
        if statuses != self._posted or time.monotonic() > self._repost_at:
            self._client.post_statuses(self._config.node, statuses)
            self._posted, self._repost_at = statuses, time.monotonic() + _REPOST_SECONDS
        for run_id, state in list(self._endings.items()):
            self._client.force_state(run_id, state)
            del self._endings[run_id]
        if time.monotonic() >= min(self._poll_at, self._heartbeat_at):
            self._poll()

    def _poll(self) -> None:
        """Asks for the runs that are due. In a large fleet it mostly asks only if there are any."""
        asked, waiting = time.monotonic(), []
        may_count = self._is_large_fleet and asked < self._heartbeat_at - _ALERT_POLL_SECONDS
        if not may_count or self._client.has_due_runs(list(self._ids.values())):
            waiting, self._heartbeat_at = self._due_runs(), asked + HEARTBEAT_SECONDS
        took = time.monotonic() - asked
        if not self._current and any(run.auto_scheduled for run in waiting):
            self._refresh()  # it may have been paused or resumed just now
        pause = _ALERT_POLL_SECONDS if self._is_alert() else POLL_SECONDS
        pause = pause_between_looks(0, took, pause, pause)  # longer if the server is busy
        self._waiting, self._poll_at = waiting, asked + pause - _TICK_SECONDS / 2

    def _refresh(self) -> None:
        """Reads the schedules. Registers at the start, and if the server has lost the node."""
        config = self._config
        found = self._client.deployments_of(config.node)
        seen: States = {
            action: DeploymentState(
                paused=deployment.paused,
                parameters=deployment.parameters,
                schedules=[
                    entry.model_dump(
                        mode="json", include={"slug", "schedule", "active", "parameters"}
                    )
                    for entry in sorted(deployment.schedules, key=lambda entry: entry.id)
                ],
            )
            for action, deployment in found.items()
        }
        holder = (found["stage"].job_variables or {}).get(VARIABLE) if "stage" in found else None
        ids = {action: one.id for action, one in found.items()}
        is_known = self._ids and self._ids == ids and self._registered is config
        if not is_known or self._name.is_contested(holder):
            seen = {name: with_config(config, name, (self.states | seen)[name]) for name in FLAGS}
            self._register(config, seen, self._name.take(holder))
        self._saved.save(seen)
        self._is_large_fleet = self._client.is_large_fleet()
        pause = _ALERT_REFRESH_SECONDS if self._is_alert() else _REFRESH_SECONDS
        self.states, self._refresh_at = seen, time.monotonic() + pause

    def _register(self, config: Config, wanted: States, variables: dict[str, Any]) -> None:
        client = self._client
        ids = {
            name: client.register(
                name, node_deployment(config, name, **wanted[name]) | {"job_variables": variables}
            )
            for name in FLAGS
        }
        if not self._ids:
            client.crash_unfinished(list(ids.values()), "The node was restarted during this run.")
            for run in client.paused_runs(ids["stage"]):
                with suppress(UsageError):
                    self.paused_at_start |= {
                        *parse_request(config, "stage", run.parameters).datasets
                    }
        self._ids, self._posted, self._alert_since = ids, None, time.monotonic()
        self._registered, self._heartbeat_at = config, 0
        self.registrations += 1
        log.info("Registered stage/%s and audit/%s at %s.", config.node, config.node, client.url)

    def _due_runs(self) -> list[FlowRun]:
        """The runs that are due. Of those that ask for the same, all but the newest are cancelled.

        A fleet command waits for its own run, and cancels it itself.
        """
        while True:
            runs, kept = self._client.due_runs(list(self._ids.values())), dict[object, FlowRun]()
            for run in runs:
                same = (
                    run.deployment_id,
                    run.auto_scheduled,
                    json.dumps(run.parameters, sort_keys=True),
                )
                key = run.id if FLEET_TAG in run.tags or run.start_time else same
                if older := kept.get(key):
                    superseded: State[Any] = states.Cancelled(
                        message="A later run asks for the same."
                    )
                    self._client.force_state(older.id, superseded)
                kept[key] = run
            if len(runs) < PAGE or len(kept) == len(runs):
                return list(kept.values())
