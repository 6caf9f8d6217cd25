"""Serves the fleet commands as `fleet-sync/fleet`, `fleet-audit/fleet` and `fleet-status/fleet`."""

import os
from pathlib import Path
from typing import cast

from prefect import serve
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from stagein.fleet.client import FLEET_TAG, FleetClient
from stagein.fleet.rollout import REPORT_VARIABLE
from stagein.flows.fleet import fleet_audit, fleet_status, fleet_sync


def serve_fleet(report: Path | None) -> None:
    """Until SIGTERM or Ctrl-C."""
    FleetClient().nodes()  # so that a server out of reach is one clear error
    if report:
        os.environ[REPORT_VARIABLE] = str(report.absolute())
    by_module = EntrypointType.MODULE_PATH
    deployments = [
        cast(
            RunnerDeployment,
            flow.to_deployment("fleet", tags=[FLEET_TAG], entrypoint_type=by_module),
        )
        for flow in (fleet_sync, fleet_audit, fleet_status)
    ]
    serve(*deployments, pause_on_shutdown=False, print_starting_message=False, query_seconds=3)
