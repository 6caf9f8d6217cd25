"""A node's deployments: `stage/NODE` and `audit/NODE`."""

from stagein import __version__
from stagein.fleet.config import Config, Dataset
from stagein.fleet.order import SWITCHES, Action, order_from
from stagein.flows.fleet_server import NODE_TAG

_PURPOSE = {
    "stage": "Stage data sets on `{node}`, or bring them up to date.",
    "audit": "Read every byte of the data sets on `{node}` again.",
}


def node_deployment(config: Config, action: Action) -> dict[str, object]:
    """It has no entrypoint, since a node runs only its own code, and no schedule, since a node
    follows its schedules with or without a server."""
    datasets = {
        "title": "datasets",
        "description": "Which data sets. None chosen means all.",
        "type": "array",
        "items": {"type": "string", "enum": list(config.datasets)},
        "position": 0,
    }
    switches = {
        name: {"title": name, "description": purpose, "type": "boolean", "position": position}
        for position, (name, purpose) in enumerate(SWITCHES[action].items(), 1)
    }
    listing = "".join(map(_listed, config.datasets.values()))
    return {
        "name": config.node,
        "version": __version__,
        "description": f"{_PURPOSE[action].format(node=config.node)}\n{listing}",
        "tags": [NODE_TAG],
        "labels": {"stagein.flow": action, "stagein.datasets": " ".join(config.datasets)},
        "parameters": order_from(config, action, {}).parameters,
        "enforce_parameter_schema": True,
        "parameter_openapi_schema": {
            "title": "Parameters",
            "type": "object",
            "properties": {"datasets": datasets, **switches},
            "additionalProperties": False,
        },
    }


def _listed(dataset: Dataset) -> str:
    schedule = dataset.schedule
    when = f"synced at `{schedule.cron}` ({schedule.zone})" if schedule else "no schedule"
    return f"\n- `{dataset.name}`: {when}"
