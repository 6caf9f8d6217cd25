"""What a data set's runs on this node add up to. It outlasts a restart."""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from stagein.fleet.request import RunRequest
from stagein.fleet.status import DatasetResult

OUTCOMES = ("succeeded", "failed", "held", "stopped")


def outcome_of(result: DatasetResult) -> str:
    if result.stopped:
        return "stopped"
    return "failed" if result.error else "held" if result.held else "succeeded"


@dataclass(frozen=True)
class Totals:
    last_success: int | None = None  # of a sync, in seconds since 1970
    bytes_from_origin: int = 0
    bytes_from_peers: int = 0
    retries: int = 0
    runs: dict[str, int] = field(default_factory=dict)  # by outcome

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        return cls(**{one.name: saved[one.name] for one in fields(cls) if one.name in saved})

    def after(self, request: RunRequest, result: DatasetResult) -> Self:
        if result.skipped or (result.removed and request.stages):  # no run was about it
            return self
        outcome = outcome_of(result)
        has_synced = request.stages and outcome == "succeeded"
        from_origin = result.bytes_fetched - result.bytes_from_peers
        return replace(
            self,
            last_success=int(time.time()) if has_synced else self.last_success,
            bytes_from_origin=self.bytes_from_origin + max(0, from_origin),
            bytes_from_peers=self.bytes_from_peers + result.bytes_from_peers,
            retries=self.retries + result.retries,
            runs=self.runs | {outcome: self.runs.get(outcome, 0) + 1},
        )
