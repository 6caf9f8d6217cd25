"""What a node should stage next, of its own accord.

A data set is due or it is not, so however long the node was busy or away, there is no backlog.
"""

import math
from dataclasses import dataclass

from stagein.destination.hold import is_held
from stagein.fleet.config import Config, Dataset
from stagein.fleet.order import Order
from stagein.fleet.status import Attempt, Standing

FIRST_RETRY_SECONDS = 10.0
LAST_RETRY_SECONDS = 900.0


@dataclass
class _Entry:
    scheduled_at: float = math.inf
    retry_at: float = math.inf
    retry_after: float = FIRST_RETRY_SECONDS
    waits_for_jobs: bool = False


class Agenda:
    def __init__(self, config: Config, standings: list[Standing], now: float) -> None:
        self._config = config
        self._entries = {
            standing.dataset: _Entry(now if self._may_be_behind(standing) else math.inf)
            for standing in standings
        }

    def due(self, now: float) -> Order | None:
        datasets = []
        for name, dataset in self._config.datasets.items():
            entry = self._entries[name]
            if entry.waits_for_jobs and not _is_held(dataset):
                datasets.append(dataset.with_force(False))  # what was fetched is kept
            elif entry.scheduled_at <= now:
                datasets.append(dataset)
            elif entry.retry_at <= now:
                datasets.append(dataset.with_force(False))
        return Order("stage", tuple(datasets)) if datasets else None

    def record(self, attempt: Attempt, now: float) -> None:
        """Of any sync, whoever asked for it."""
        name = attempt.dataset
        before, schedule = self._entries[name], self._config.datasets[name].schedule
        entry = self._entries[name] = _Entry(waits_for_jobs=attempt.held)
        if schedule:
            entry.scheduled_at = schedule.next_after(now, f"{self._config.node}/{name}")
        if attempt.may_pass:
            entry.retry_at = now + before.retry_after
            entry.retry_after = min(2 * before.retry_after, LAST_RETRY_SECONDS)

    def waits_for_jobs(self, name: str) -> bool:
        return self._entries[name].waits_for_jobs

    def _may_be_behind(self, standing: Standing) -> bool:
        """A work area is an update that was cut off, or that waits for a job."""
        dataset = self._config.datasets[standing.dataset]
        return (
            not standing.ready
            or dataset.schedule is not None
            or standing.source != dataset.job.shown_source
            or dataset.job.destination.work.exists()
        )


def _is_held(dataset: Dataset) -> bool:
    try:
        return is_held(dataset.job.destination)
    except OSError:
        return False  # the sync that follows says what is wrong
