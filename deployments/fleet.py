"""Serves the fleet commands as `fleet-sync/fleet`, `fleet-audit/fleet` and `fleet-status/fleet`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import cast

from prefect import serve
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from stagein.fleet.client import FLEET_TAG, FleetClient, ServerError
from stagein.fleet.rollout import REPORT_VARIABLE
from stagein.flows.fleet import fleet_audit, fleet_status, fleet_sync
from stagein.runtime.threads import repeating

_FLOWS = (fleet_sync, fleet_audit, fleet_status)
_REFRESH_SECONDS = 10.0


def serve_fleet(report: Path | None) -> None:
    """Runs until SIGTERM or Ctrl-C."""
    client = FleetClient()
    client.nodes()  # so that a server out of reach is one clear error
    if report:
        os.environ[REPORT_VARIABLE] = str(report.absolute())
    deployments = [
        flow.to_deployment(
            "fleet",
            tags=[FLEET_TAG],
            entrypoint_type=EntrypointType.MODULE_PATH,
            enforce_parameter_schema=False,  # a node may be newer than the form's lists
        )
        for flow in _FLOWS
    ]
    with repeating(lambda: _offer_choices(client), _REFRESH_SECONDS, join=False):
        served = cast("list[RunnerDeployment]", deployments)
        serve(*served, pause_on_shutdown=False, print_starting_message=False, query_seconds=3)


def _offer_choices(client: FleetClient) -> None:
    """Puts the nodes and data sets that there are now into the forms' lists."""
    with suppress(ServerError):
        nodes = client.nodes()
        datasets = sorted({name for node in nodes.values() for name in node.datasets})
        for flow in _FLOWS if nodes else ():
            schema = flow.parameters.model_copy(deep=True).model_dump_for_openapi()
            schema["properties"]["nodes"]["items"]["enum"] = list(nodes)
            schema["properties"]["datasets"]["items"]["enum"] = datasets
            client.set_form(f"{flow.name}/fleet", schema)
