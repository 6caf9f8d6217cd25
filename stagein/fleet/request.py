"""What a fleet command asks of which nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stagein.fleet.order import Action

AT_A_TIME = 8
OFFLINE_AFTER_SECONDS = 30.0


@dataclass(frozen=True)
class Request:
    action: Action | None  # None only looks
    nodes: Sequence[str] = ()  # none means all
    datasets: Sequence[str] = ()
    switches: Mapping[str, bool] = field(default_factory=dict)
    at_a_time: int = AT_A_TIME
    timeout: float | None = None  # for one node
    offline_after: float = OFFLINE_AFTER_SECONDS
