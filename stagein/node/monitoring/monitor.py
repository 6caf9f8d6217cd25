"""Takes what the node's loop knows, and keeps the metrics and events up to date with it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial

from stagein.fleet.config import Config
from stagein.fleet.request import RunRequest
from stagein.fleet.status import DatasetResult, DatasetStatus
from stagein.node.monitoring.events import Events
from stagein.node.monitoring.facts import Facts
from stagein.node.monitoring.folders import FolderWatch
from stagein.node.monitoring.metrics import Disk, Snapshot, serving_metrics
from stagein.node.monitoring.totals import Totals, outcome_of
from stagein.node.schedules import Trigger
from stagein.node.state import StateFile
from stagein.runtime.threads import repeating

log = logging.getLogger(__name__)

# Longer than the loop waits for a server that has frozen, and than a check of millions of files.
LOOP_STUCK_SECONDS = 300.0
DISK_STUCK_SECONDS = 900.0
_TICK_SECONDS = 1.0


class Monitor:
    """`check` has the node look at a data set's files. Callers of `observe` take turns."""

    def __init__(self, config: Config, has_server: bool, check: Callable[[str], object]) -> None:
        self._node, self._check = config.node, check
        self._events = Events(config.node) if has_server else None
        self._saved = StateFile(f"totals-{config.node}")
        self._facts: dict[str, Facts] = {}  # replaced whole, since other threads read it
        self._triggers: Sequence[Trigger] = ()
        self._watches: dict[str, FolderWatch] = {}
        self._disks: dict[str, Disk] = {}
        self._beat_at = self._looked_at = time.monotonic()

    @contextmanager
    def running(self, address: str | None) -> Iterator[None]:
        """Sends events, and serves the metrics if given HOST:PORT. It may be entered again."""
        with ExitStack() as stack:
            if address:
                port = stack.enter_context(serving_metrics(address, self._snapshot, self._is_alive))
                log.info("Metrics are at http://%s:%d/metrics.", address.rpartition(":")[0], port)
                stack.enter_context(repeating(self._look_at_disks, _TICK_SECONDS, join=False))
            if self._events:
                stack.enter_context(repeating(self._events.send, _TICK_SECONDS, join=False))
            yield

    def beat(self) -> None:
        """The loop calls this at each turn."""
        self._beat_at = time.monotonic()

    def observe(
        self, config: Config, statuses: Mapping[str, DatasetStatus], triggers: Sequence[Trigger]
    ) -> None:
        known = self._facts if triggers == self._triggers else {}
        self._triggers, all_facts = triggers, {}
        for name, dataset in config.datasets.items():
            facts = Facts(dataset, statuses[name], Totals.of(self._saved.content.get(name, {})))
            is_same = name in known and known[name].last_success == facts.last_success
            due_at = known[name].sync_due_at if is_same else self._sync_due_at(facts)
            all_facts[name] = replace(facts, sync_due_at=due_at)
            if self._events:
                self._events.note_state(facts)
        self._facts = all_facts

    def record(self, request: RunRequest, result: DatasetResult, status: DatasetStatus) -> None:
        """Notes what came of a run, with the status after it. `observe` must follow."""
        if not (before := self._facts.get(result.dataset)):
            return
        facts = Facts(before.dataset, status, before.totals.after(request, result))
        self._saved.save(self._saved.content | {result.dataset: asdict(facts.totals)})
        only_found_damage = (
            request.action == "audit" and "repair" not in request.flags and facts.damaged_files
        )
        is_news = "dry_run" not in request.flags and not only_found_damage
        if self._events and is_news and outcome_of(result) == "failed":
            self._events.note_failure(facts, str(result.error))

    def _sync_due_at(self, facts: Facts) -> float | None:
        if (since := facts.last_success) is None:
            return None
        times = [
            trigger.schedule.next_after(since, f"{self._node}/{trigger.request.datasets[0]}")
            for trigger in self._triggers
            if trigger.request.stages and facts.dataset.name in trigger.request.datasets
        ]
        return min(filter(math.isfinite, times), default=None)

    def _look_at_disks(self) -> None:
        watches, disks = {}, {}
        for name, facts in self._facts.items():
            destination, watch = facts.dataset.job.destination, self._watches.get(name)
            if not watch or watch.destination != destination:
                watch = FolderWatch(destination, partial(self._check, name))
            watches[name] = watch
            with suppress(OSError):
                disks[name] = Disk.holding(destination.root)
        self._watches, self._disks = watches, disks
        for watch in watches.values():
            watch.look()
            self._looked_at = time.monotonic()

    def _is_alive(self) -> bool:
        return time.monotonic() - self._beat_at < LOOP_STUCK_SECONDS

    def _snapshot(self) -> Snapshot:
        is_healthy = self._is_alive() and time.monotonic() - self._looked_at < DISK_STUCK_SECONDS
        return Snapshot(self._node, is_healthy, list(self._facts.values()), self._disks)
