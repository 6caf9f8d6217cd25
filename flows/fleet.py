"""The fleet commands as flows, to be run from the Prefect UI."""

import os
import threading
from pathlib import Path
from typing import Annotated, Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed
from pydantic import Field

from stagein.errors import StageinError
from stagein.fleet.report import as_markdown, as_text, write_html
from stagein.fleet.request import AT_A_TIME, Request
from stagein.flows.fleet_rollout import roll_out

# Where the HTML report goes is said by whoever serves these flows, and never by a parameter.
REPORT_VARIABLE = "STAGEIN_FLEET_REPORT"

Names = Annotated[list[str], Field(description="None chosen means all.")]
AtATime = Annotated[int, Field(ge=1, description="How many nodes work at once.")]


@flow(name="fleet-sync", persist_result=False)
def fleet_sync(
    nodes: Names = [],  # noqa: B006 - the UI's form starts from these defaults
    datasets: Names = [],  # noqa: B006
    force: bool = False,
    dry_run: bool = False,
    at_a_time: AtATime = AT_A_TIME,
) -> State[Any]:
    """Bring all or chosen nodes up to date."""
    switches = {"force": force, "dry_run": dry_run}
    return _reach(Request("stage", nodes, datasets, switches, at_a_time))


@flow(name="fleet-audit", persist_result=False)
def fleet_audit(
    nodes: Names = [],  # noqa: B006
    datasets: Names = [],  # noqa: B006
    sha256: bool = False,
    repair: bool = False,
    at_a_time: AtATime = AT_A_TIME,
) -> State[Any]:
    """Read every byte again on all or chosen nodes."""
    switches = {"sha256": sha256, "repair": repair}
    return _reach(Request("audit", nodes, datasets, switches, at_a_time))


@flow(name="fleet-status", persist_result=False)
def fleet_status(nodes: Names = [], datasets: Names = []) -> State[Any]:  # noqa: B006
    """Show which nodes are ready, and which versions they hold."""
    return _reach(Request(None, nodes, datasets))


def _reach(request: Request) -> State[Any]:
    log = get_run_logger()
    try:
        overview = roll_out(request, threading.Event(), log.info)
        log.info("%s", as_text(overview))
        create_markdown_artifact(as_markdown(overview), "stagein-fleet", "The fleet, by data set.")
        if report := os.environ.get(REPORT_VARIABLE):
            write_html(overview, Path(report))
    except StageinError as error:
        return Failed(message=str(error))
    if overview.error:
        return Failed(message=str(overview.error))
    return Completed(message=f"{overview.headline}.")
