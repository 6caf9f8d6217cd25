"""One run's work. Whatever a server says must pass through `order_from` to reach a node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from stagein.errors import UsageError
from stagein.fleet.config import Config, Dataset

Action = Literal["stage", "audit"]
SWITCHES: Mapping[Action, Mapping[str, str]] = {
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
class Order:
    action: Action
    datasets: tuple[Dataset, ...]
    switches: frozenset[str] = frozenset()  # those that are on

    @property
    def names(self) -> list[str]:
        return [dataset.name for dataset in self.datasets]

    @property
    def parameters(self) -> dict[str, object]:
        switches = {switch: switch in self.switches for switch in SWITCHES[self.action]}
        return {"datasets": self.names, **switches}

    @property
    def stages(self) -> bool:
        return self.action == "stage" and "dry_run" not in self.switches


def order_from(config: Config, action: Action, parameters: Mapping[str, object]) -> Order:
    """The parameters choose among the config's data sets and turn switches on, and no more."""
    switches = {key: value for key, value in parameters.items() if key != "datasets"}
    for key, value in switches.items():
        if key not in SWITCHES[action]:
            known = ", ".join(["datasets", *SWITCHES[action]])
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
    on = frozenset(key for key, value in switches.items() if value)
    datasets = [dataset for name, dataset in config.datasets.items() if name in chosen]
    if "force" in on:
        datasets = [dataset.with_force(True) for dataset in datasets]
    return Order(action, tuple(datasets), on)
