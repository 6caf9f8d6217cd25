"""When a node syncs by itself: at its start, to retry, after a job, and by its schedules.

While the server answers, it is the server that makes the scheduled runs. A data set is due or it
is not, so however long the node was busy or away, there is no backlog.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from stagein.destination.readiness import is_version
from stagein.fleet.config import Config
from stagein.fleet.request import FLAGS, RunRequest
from stagein.fleet.status import AUDIT_HELD, HELD, DatasetResult, DatasetStatus
from stagein.node.jobs import is_in_use
from stagein.node.schedules import States, Trigger, is_paused, triggers_of, with_config
from stagein.node.synced import fingerprint
from stagein.runtime.retry import backoff

FIRST_RETRY_SECONDS = 10.0
LAST_RETRY_SECONDS = 900.0
_SERVER_LATE_SECONDS = 30.0  # within which a server that has frozen is noticed


@dataclass
class _Entry:
    is_behind: bool = False
    waits_for_jobs: bool = False
    retry_at: float = math.inf
    delays: Iterator[float] = field(
        default_factory=lambda: backoff(FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS)
    )


class Scheduler:
    """Decides what is due, from the schedules and from the results of earlier runs."""

    def __init__(
        self,
        config: Config,
        statuses: Iterable[DatasetStatus],
        now: float,
        is_absent: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._config, self._states, self._is_absent = config, States(), is_absent
        self.triggers: list[Trigger] = []
        self._next_at: list[float] = []
        self._waiting_audits: dict[str, frozenset[str]] = {}  # with their flags
        self._entries = {one.dataset: _Entry(self._may_be_behind(one)) for one in statuses}
        self._begun_at: dict[tuple[object, ...], float] = {}
        self.follow({action: with_config(config, action, None) for action in FLAGS}, now)

    def follow(self, states: States, now: float) -> None:
        """Takes on the schedules as the server has them."""
        if states != self._states:
            self._plan(states, now)

    def reconfigure(self, config: Config, statuses: Iterable[DatasetStatus], now: float) -> None:
        """Takes on a changed config. A data set that is new or has changed is behind."""
        before, entries, self._config = self._config.datasets, {}, config
        for status in statuses:
            name = status.dataset
            if name not in before:
                entries[name] = _Entry(self._may_be_behind(status))
            elif fingerprint(before[name]) != fingerprint(config.datasets[name]):
                entries[name] = _Entry(is_behind=not status.absent)
            else:
                entries[name] = self._entries[name]
                entries[name].is_behind |= before[name].on_demand and not status.ready
        self._entries = entries
        self._waiting_audits = {n: f for n, f in self._waiting_audits.items() if n in entries}
        self._plan({a: with_config(config, a, seen) for a, seen in self._states.items()}, now)

    def _plan(self, states: States, now: float) -> None:
        """A schedule that has not changed keeps its time, which may have come already."""
        known = list(zip(self.triggers, self._next_at, strict=True))
        self._states, self.triggers = states, list(triggers_of(self._config, states))
        self._next_at = [
            next((at for same, at in known if same == trigger), None)
            or trigger.schedule.next_after(now, self._seed(trigger.request))
            for trigger in self.triggers
        ]

    def due(self, now: float, is_connected: bool = False) -> RunRequest | None:
        here = [name for name in self._entries if not self._is_absent(name)]
        if names := tuple(filter(self._is_catching_up, here)):
            return RunRequest("stage", names)
        if names := tuple(name for name in here if self._is_resuming(name, now)):
            return RunRequest("stage", names, is_resumed=True)
        for number, trigger in enumerate(self.triggers):
            if (at := self._next_at[number]) <= now:
                is_servers = is_connected and trigger.is_on_server
                if self._is_done(trigger.request, at) or (
                    is_servers and now > at + _SERVER_LATE_SECONDS
                ):
                    self._next_at[number] = trigger.schedule.next_after(
                        now, self._seed(trigger.request)
                    )
                elif not is_servers:
                    return trigger.request
        for name, flags in self._waiting_audits.items():
            if not is_in_use(self._config.datasets[name]):
                return RunRequest("audit", (name,), flags)
        return None

    def start_time(self, request: RunRequest, scheduled_at: float) -> float | None:
        """When to start a run of the server's schedule, with this node's jitter.

        None if that schedule is paused or gone, or if the node has done the same since.
        """
        for trigger in self.triggers:
            if trigger.request == request:
                at = scheduled_at + trigger.schedule.jitter_at(scheduled_at, self._seed(request))
                return None if self._is_done(request, at) else at
        return None

    def record(self, request: RunRequest, result: DatasetResult, began: float, now: float) -> None:
        """Notes a result, whoever asked for the run. It covers what was due when that `began`."""
        self._begun_at[request.action, request.flags, result.dataset] = began
        before = self._entries[result.dataset]
        if request.action == "audit" and result.held:
            self._waiting_audits[result.dataset] = request.flags
        elif request.action == "audit" or result.removed:
            self._waiting_audits.pop(result.dataset, None)
        if result.removed or (request.action == "rollback" and not result.error):
            self._entries[result.dataset] = _Entry()
        elif result.stopped and request.stages and not request.is_resumed:
            before.is_behind = False  # a retry, or an update that waits for a job, still stands
        elif request.stages:
            entry = self._entries[result.dataset] = _Entry(waits_for_jobs=result.held)
            if result.is_transient:
                entry.retry_at, entry.delays = now + next(before.delays), before.delays

    def catch_up(self, names: Iterable[str]) -> None:
        """Adds these data sets to the sync at the start, unless they are absent."""
        self._entries |= {name: _Entry(is_behind=not self._is_absent(name)) for name in names}

    def leave_alone(self, names: Iterable[str]) -> None:
        """Takes these data sets out of the sync at the start."""
        self._entries |= {name: _Entry() for name in names}

    def waits_for_jobs(self, name: str) -> bool:
        return self._entries[name].waits_for_jobs

    def waiting_work(self, name: str) -> str | None:
        """What waits for the jobs that hold it, as a status's activity."""
        if name in self._entries and self.waits_for_jobs(name):
            return HELD
        return AUDIT_HELD if name in self._waiting_audits else None

    def _is_catching_up(self, name: str) -> bool:
        return self._entries[name].is_behind and not is_paused(self._states, name)

    def _is_resuming(self, name: str, now: float) -> bool:
        entry = self._entries[name]
        if entry.waits_for_jobs:
            return not is_in_use(self._config.datasets[name])
        return entry.retry_at <= now and not is_paused(self._states, name)

    def _is_done(self, request: RunRequest, since: float) -> bool:
        keys = (
            (request.action, request.flags, name)
            for name in request.datasets
            if not self._is_absent(name)
        )
        return all(self._begun_at.get(key, -math.inf) >= since for key in keys)

    def _seed(self, request: RunRequest) -> str:
        return f"{self._config.node}/{request.datasets[0]}"

    def _may_be_behind(self, status: DatasetStatus) -> bool:
        """Whether to sync it at the start. A work area is an update that is not published yet."""
        dataset = self._config.datasets[status.dataset]
        expect = dataset.job.options.expect
        return not status.absent and (
            not status.ready
            or status.failing_since is not None
            or dataset.schedule is not None
            or status.source != dataset.job.shown_source
            or (expect is not None and not is_version(expect, status.version or ""))
            or dataset.job.destination.work.exists()
        )
