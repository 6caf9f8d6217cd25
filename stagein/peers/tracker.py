"""Who tells a run which peers to follow. A node supplies the tracker; nothing here knows how."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from stagein.destination.receipt import Origin

# dead: out of reach, or it refuses the token. stale: it neither has this version nor fetches it.
Fault = Literal["dead", "stale", "slow", "rotted"]


@dataclass(frozen=True)
class Wanted:
    """What a run fetches, or what a receipt holds. It has no secret and no path."""

    version: str  # of the manifest; a receipt's own version is known only at the end
    part: str = ""  # names the selection, and is empty for the whole manifest

    @classmethod
    def of(cls, origin: Origin) -> Self:
        part = [origin.only, origin.exclude, origin.split]
        version = _digest([origin.created, origin.manifest_digest])
        return cls(version, _digest(part) if any(part) else "")


class Swarm(Protocol):
    """One run's place among the nodes that have or fetch a version. Calls never overlap."""

    def parents(self) -> Sequence[str]:
        """The URLs of the peers to follow, best first, or none if the run may use the origin.

        It waits until one of the two holds, and raises nothing but Cancelled. It is called again
        when every parent is full or has failed, and every few seconds while one keeps the run
        waiting, but never after it has given the origin.
        """

    def report(self, url: str, fault: Fault) -> None:
        """Notes a peer that failed, which `parents` must not give this run again."""

    def leave(self, is_complete: bool) -> None:
        """Ends the fetching. If it is complete, this node can serve all that it wanted."""


class Tracker(Protocol):
    def join(self, wanted: Wanted, size: int, is_repair: bool) -> Swarm:
        """Called once a run has `size` bytes to fetch, and can be followed. A repair cannot be."""


_current: ContextVar[Tracker | None] = ContextVar("tracker", default=None)
current_tracker = _current.get


@contextmanager
def tracker_scope(tracker: Tracker | None) -> Iterator[None]:
    """Makes the syncs and repairs inside ask `tracker` for peers."""
    token = _current.set(tracker)
    try:
        yield
    finally:
        _current.reset(token)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
