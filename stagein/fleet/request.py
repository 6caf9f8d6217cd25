"""What is asked of a node, and of a fleet. All that a server asks goes through `parse_request`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stagein.errors import UsageError
from stagein.fleet.config import Config

AT_A_TIME = 8
POLL_SECONDS = 7.0  # how often a node asks for runs, so that one starts within 10 s
OFFLINE_AFTER_SECONDS = 30.0
# To note that a node lives costs the server several times as much as to count the node's runs.
LARGE_FLEET = 50
HEARTBEAT_SECONDS = 3 * POLL_SECONDS  # in a fleet of more nodes than that
Action = Literal["stage", "audit", "rollback", "remove"]
FLAGS: Mapping[Action, Mapping[str, str]] = {
    "stage": {
        "force": "Stage again, cached or not. It does not undo a rollback.",
        "dry_run": "Show what would be fetched, and change nothing.",
    },
    "audit": {
        "sha256": "Recompute the manifest's own hashes. Slower on large files.",
        "repair": "Fetch again what is damaged.",
        "while_held": "Do not wait for the jobs that hold the data.",
    },
    "rollback": {},
    "remove": {"dry_run": "Show what would be deleted, and change nothing."},
}
# These take data away. They have no default data sets and no schedule, and must be confirmed.
GUARDED: tuple[Action, ...] = ("rollback", "remove")


@dataclass(frozen=True)
class RunRequest:
    action: Action
    datasets: tuple[str, ...]  # in the config's order
    flags: frozenset[str] = frozenset()  # those that are on
    is_resumed: bool = False  # it goes on from a run that failed, or that waited for a job
    # Only if a person or a job has named them. A schedule leaves absent data sets alone.
    stages_absent: bool = field(default=False, compare=False)

    @property
    def parameters(self) -> dict[str, object]:
        flags = {flag: flag in self.flags for flag in FLAGS[self.action]}
        return {"datasets": list(self.datasets), **flags}

    @property
    def title(self) -> str:
        verb: str = "repair" if "repair" in self.flags else self.action
        if "dry_run" in self.flags:
            verb = "dry run of" + " remove" * (self.action == "remove")
        return f"{verb} {', '.join(self.datasets)}"

    @property
    def stages(self) -> bool:
        return self.action == "stage" and "dry_run" not in self.flags


def parse_request(config: Config, action: Action, parameters: Mapping[str, object]) -> RunRequest:
    """The parameters choose among the config's data sets and turn flags on, and no more."""
    others = ["datasets", *["confirm"] * (action in GUARDED)]
    flags = {key: value for key, value in parameters.items() if key not in others}
    for key, value in flags.items():
        if key not in FLAGS[action]:
            known = ", ".join([*others, *FLAGS[action]])
            raise UsageError(f"{action} has no parameter {key!r}. It takes {known}.")
        if not isinstance(value, bool | None):
            raise UsageError(f"The parameter {key} must be true or false.")
    chosen = parameters.get("datasets")
    if not (is_named := chosen not in (None, [])):
        if action in GUARDED:
            raise UsageError(f"Choose the data sets for {action}. None chosen never means all.")
        chosen = list(config.datasets)
    if not isinstance(chosen, list):
        raise UsageError("The parameter datasets must be a list of names.")
    for name in chosen:
        if not isinstance(name, str) or name not in config.datasets:
            raise UsageError(
                f"{config.node} has no data set {name!r}. Choose from {', '.join(config.datasets)}."
            )
    on = frozenset(key for key, value in flags.items() if value)
    if action in GUARDED and "dry_run" not in on and parameters.get("confirm") != config.node:
        raise UsageError(
            f"Nothing was changed. To go on with {action}, type {config.node} as confirm."
        )
    names = tuple(name for name in config.datasets if name in chosen)
    return RunRequest(action, names, on, stages_absent=is_named)


def default_parameters(config: Config, action: Action) -> dict[str, object]:
    """What a deployment's form starts with. It names no data set that staging would bring in."""
    has_on_demand = any(dataset.on_demand for dataset in config.datasets.values())
    names_none = action in GUARDED or (action == "stage" and has_on_demand)
    return RunRequest(action, () if names_none else tuple(config.datasets)).parameters


@dataclass(frozen=True)
class FleetRequest:
    action: Action | None  # None only reads the statuses
    nodes: Sequence[str] = ()  # none means all
    datasets: Sequence[str] = ()
    flags: Mapping[str, bool] = field(default_factory=dict)
    at_a_time: int | None = None  # by default AT_A_TIME, besides the nodes that sync from peers
    timeout: float | None = None  # for one node
    offline_after: float = OFFLINE_AFTER_SECONDS
    canary: int = 0  # how many nodes go first, and must be ready for the others to follow
    from_version: str | None = None  # only the nodes that hold it
