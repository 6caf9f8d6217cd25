"""Tells the Prefect server that a data set has failed, is damaged or is ready.

Prefect's own `emit_event` keeps nothing across a restart, and holds up the process's end while the
server is down. Here events wait in a file, the latest of each kind for each data set.
"""

import logging
import threading
import time
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from stagein.deployments.automation import DATASET_LABEL, EVENT_PREFIX, KIND_LABEL, NODE_LABEL
from stagein.node.monitoring.facts import Facts
from stagein.node.state import StateFile
from stagein.orchestration.client import explain, quick_client, status_of
from stagein.paths import printable, shortened
from stagein.sources import scrub
from stagein.units import counted, format_size

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_LONGEST_MESSAGE = 1000
_FAILED, _DAMAGED, _READY = "failed", "damaged", "ready"


class Events:
    """Any thread notes what happened, and one thread calls `send`."""

    def __init__(self, node: str) -> None:
        self._node, self._saved, self._lock = node, StateFile(f"events-{node}"), threading.Lock()
        self._told: dict[str, str] = dict(self._saved.content.get("told", {}))  # by data set
        self._unsent: list[dict[str, Any]] = list(self._saved.content.get("unsent", []))
        self._send_at, self._has_warned = 0.0, False

    def note_failure(self, facts: Facts, error: str) -> None:
        self._add(_FAILED, facts, error, self._told.get(facts.dataset.name, ""))

    def note_state(self, facts: Facts) -> None:
        """Damaged and ready are told once, until the state or the version changes."""
        status, told = facts.status, self._told.get(facts.dataset.name, "")
        if facts.damaged_files:
            kind, first = _DAMAGED, status.problems[0]
            message = f"{first['path']}: {first['problem']}"
            if more := facts.damaged_files - 1:
                message += f", and {counted(more, 'more file')}"
        elif status.ready and not facts.is_failing:
            kind, size = _READY, format_size(status.size or 0)
            message = f"version {status.version}, {counted(status.files or 0, 'file')}, {size}"
        else:  # so that being ready again is news
            if told.startswith(_READY):
                with self._lock:
                    self._save(status.dataset, "")
            return
        if told != (state := f"{kind} {status.version}"):
            self._add(kind, facts, message, state)

    def send(self) -> None:
        if not (events := self._unsent) or time.monotonic() < self._send_at:
            return
        try:
            with quick_client() as client:
                client.request("POST", "/events", json=events)
        except Exception as error:  # whatever a server answers, the node goes on
            self._send_at = time.monotonic() + _RETRY_SECONDS
            if status_of(error) and not self._has_warned:  # of a lost server the node warns anyway
                self._has_warned = True
                log.warning("The Prefect server takes no events: %s.", explain(error))
            return
        with self._lock:
            self._unsent = [event for event in self._unsent if event not in events]
            self._saved.save({"told": self._told, "unsent": self._unsent})

    def _add(self, kind: str, facts: Facts, message: str, state: str) -> None:
        name = facts.dataset.name
        resource = {
            "prefect.resource.id": f"{EVENT_PREFIX}{self._node}/{name}",
            "prefect.resource.name": f"{name} on {self._node}",
            NODE_LABEL: self._node,
            DATASET_LABEL: name,
            KIND_LABEL: kind,
        }
        event = {
            "id": str(uuid4()),
            "occurred": datetime.now(UTC).isoformat(),
            "event": EVENT_PREFIX + kind,
            "resource": resource,
            "payload": {
                "message": shortened(printable(scrub(message)), _LONGEST_MESSAGE),
                "version": facts.status.version,
                "flow_run_id": facts.status.last_run_id if kind == _FAILED else None,
            },
        }
        with self._lock:
            self._unsent = [*(old for old in self._unsent if old["resource"] != resource), event]
            self._save(name, state)

    def _save(self, dataset: str, state: str) -> None:
        self._told = self._told | {dataset: state}
        self._saved.save({"told": self._told, "unsent": self._unsent})
