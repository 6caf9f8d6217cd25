"""A node's deployments: `stage/NODE`, `audit/NODE`, `rollback/NODE` and `remove/NODE`."""

from typing import Any

from prefect.client.schemas.actions import DeploymentScheduleCreate

from stagein import __version__
from stagein.fleet.client import NODE_TAG, SHARE_TAG
from stagein.fleet.config import Config, Dataset
from stagein.fleet.request import Action
from stagein.flows.node import NODE_FLOWS


def node_deployment(
    config: Config,
    action: Action,
    paused: bool,
    parameters: dict[str, Any],
    schedules: list[dict[str, Any]],
) -> dict[str, Any]:
    """The arguments of Prefect's `create_deployment`. Its form lists the config's data sets."""
    flow = NODE_FLOWS[action]
    schema = flow.parameters.model_dump_for_openapi()
    schema["additionalProperties"] = False
    schema["properties"]["datasets"]["items"]["enum"] = list(config.datasets)
    schema.pop("required")
    purpose = str(flow.description).partition("\n")[0]
    listing = "".join(map(_listed, config.datasets.values()))
    return {
        "name": config.node,
        "version": __version__,
        "description": f"{purpose} The data sets of `{config.node}`:\n{listing}",
        "tags": [NODE_TAG, SHARE_TAG] if config.share else [NODE_TAG],
        # Only shown: a node runs its own code. Without one, the UI calls a deployment deprecated.
        "entrypoint": f"{flow.fn.__module__}:{flow.fn.__name__}",
        "paused": paused,
        "schedules": [DeploymentScheduleCreate(**entry) for entry in schedules],
        "parameters": parameters,
        "enforce_parameter_schema": True,
        "parameter_openapi_schema": schema,
    }


def _listed(dataset: Dataset) -> str:
    schedule = dataset.schedule
    when = f"synced at `{schedule.cron}` ({schedule.zone})" if schedule else "no schedule"
    return f"\n- `{dataset.name}`: {'on demand, ' * dataset.on_demand}{when}"
