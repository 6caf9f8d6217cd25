"""Keeps two live nodes from having one name. A node's deployments say which process has it."""

import fcntl
from contextlib import suppress
from typing import Any

from stagein.errors import UsageError
from stagein.fleet.client import FleetClient
from stagein.fleet.request import OFFLINE_AFTER_SECONDS, POLL_SECONDS
from stagein.node.state import StateFile
from stagein.runtime.cancellation import poll

VARIABLE = "stagein_process"  # among a deployment's job variables
_DEAD_AFTER_SECONDS = 2 * POLL_SECONDS + 2


class NameTaken(UsageError):
    pass


class NameClaim:
    """This process's claim to a node's name. Of two live processes, the earlier keeps it."""

    def __init__(self, node: str, server: str, client: FleetClient) -> None:
        self._node, self._client = node, client
        self._saved = StateFile(f"process-{node}-{server}")
        self._mark: float | None = None  # when it first registered, by the server's clock
        self._is_heir = False  # of the process in that file, which has then surely ended
        with suppress(OSError):
            self._saved.file.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._saved.file.with_suffix(".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_heir = True

    def take(self, holder: object) -> dict[str, Any]:
        """The job variables to register with. Raises NameTaken if `holder` lives and came first."""
        is_own = holder is not None and holder == self._mark
        is_later = self._mark and isinstance(holder, float) and holder > self._mark
        has_ended = (
            self._is_heir and holder is not None and holder == self._saved.content.get("mark")
        )
        is_lost = holder is None and self._mark  # the server has lost it, and with it any rival
        if not (is_own or is_later or has_ended or is_lost):
            self._require_silence()
        self._mark = self._mark or self._client.clock
        if self._is_heir:
            self._saved.save({"mark": self._mark})
        return {VARIABLE: self._mark}

    def is_contested(self, holder: object) -> bool:
        return holder not in (None, self._mark)

    def _require_silence(self) -> None:
        """Watches whether anything asks for this name's runs, while this process does not."""
        first, is_large = None, self._client.is_large_fleet()
        dead_after = OFFLINE_AFTER_SECONDS if is_large else _DEAD_AFTER_SECONDS
        for _ in poll(1.0):
            node = self._client.nodes([self._node]).get(self._node)
            if not node or node.silent_for > dead_after:
                return
            first = first or self._client.clock + 2  # a last request is recorded a moment later
            if node.last_seen > first:
                raise NameTaken(
                    f"Another node named {self._node} is running at {self._client.url}. "
                    "Stop that one, or give this one its own name with --node."
                )
