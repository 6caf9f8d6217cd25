"""What is asked of a node, and of a fleet. All that a server asks goes through `parse_request`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stagein.errors import UsageError
from stagein.fleet.config import Config

AT_A_TIME = 8
POLL_SECONDS = 7.0  # how often a node asks for runs, so that one starts within 10 s
OFFLINE_AFTER_SECONDS = 30.0
Action = Literal["stage", "audit"]
FLAGS: Mapping[Action, Mapping[str, str]] = {
    "stage": {
        "force": "Stage again, cached or not.",
        "dry_run": "Show what would be fetched, and change nothing.",
    },
    "audit": {
        "sha256": "Recompute the manifest's own hashes. Slower on large files.",
        "repair": "Fetch again what is damaged.",
    },
}


@dataclass(frozen=True)
class RunRequest:
    action: Action
    datasets: tuple[str, ...]  # in the config's order
    flags: frozenset[str] = frozenset()  # those that are on
    is_resumed: bool = False  # it goes on from a run that failed, or that waited for a job

    @property
    def parameters(self) -> dict[str, object]:
        flags = {flag: flag in self.flags for flag in FLAGS[self.action]}
        return {"datasets": list(self.datasets), **flags}

    @property
    def title(self) -> str:
        verb: str = "repair" if "repair" in self.flags else self.action
        verb = "dry run of" if "dry_run" in self.flags else verb
        return f"{verb} {', '.join(self.datasets)}"

    @property
    def stages(self) -> bool:
        return self.action == "stage" and "dry_run" not in self.flags


def parse_request(config: Config, action: Action, parameters: Mapping[str, object]) -> RunRequest:
    """The parameters choose among the config's data sets and turn flags on, and no more."""
    flags = {key: value for key, value in parameters.items() if key != "datasets"}
    for key, value in flags.items():
        if key not in FLAGS[action]:
            known = ", ".join(["datasets", *FLAGS[action]])
            raise UsageError(f"{action} has no parameter {key!r}. It takes {known}.")
        if not isinstance(value, bool | None):
            raise UsageError(f"The parameter {key} must be true or false.")
    chosen = parameters.get("datasets")
    if chosen in (None, []):
        chosen = list(config.datasets)
    if not isinstance(chosen, list):
        raise UsageError("The parameter datasets must be a list of names.")
    for name in chosen:
        if not isinstance(name, str) or name not in config.datasets:
            raise UsageError(
                f"{config.node} has no data set {name!r}. Choose from {', '.join(config.datasets)}."
            )
    on = frozenset(key for key, value in flags.items() if value)
    return RunRequest(action, tuple(name for name in config.datasets if name in chosen), on)


@dataclass(frozen=True)
class FleetRequest:
    action: Action | None  # None only reads the statuses
    nodes: Sequence[str] = ()  # none means all
    datasets: Sequence[str] = ()
    flags: Mapping[str, bool] = field(default_factory=dict)
    at_a_time: int | None = None  # by default AT_A_TIME, besides the nodes that sync from peers
    timeout: float | None = None  # for one node
    offline_after: float = OFFLINE_AFTER_SECONDS
