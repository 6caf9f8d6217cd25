"""The fleet commands as flows, to be run from the Prefect UI."""

from collections.abc import Sequence
from typing import Annotated, Any

from prefect import State, flow, get_run_logger
from pydantic import Field

from stagein.fleet.request import AT_A_TIME, FleetRequest
from stagein.fleet.rollout import fleet_run_name, roll_out, show_in_flow_run
from stagein.orchestration.tasks import errors_as_states

Nodes = Annotated[Sequence[str], Field(description="Which nodes. None chosen means all.")]
Datasets = Annotated[Sequence[str], Field(description="Which data sets. None chosen means all.")]
AtATime = Annotated[int, Field(ge=1, description="How many nodes work at once.")]
SyncsAtATime = Annotated[
    int | None,
    Field(
        ge=1,
        description=f"How many nodes work at once. By default {AT_A_TIME}, and all that share.",
    ),
]
Canaries = Annotated[
    int, Field(ge=0, description="How many nodes go first. The rest follow only if they are ready.")
]


@flow(name="fleet-sync", flow_run_name=fleet_run_name, persist_result=False)
@errors_as_states
def fleet_sync(
    nodes: Nodes = (),
    datasets: Datasets = (),
    force: bool = False,
    dry_run: bool = False,
    at_a_time: SyncsAtATime = None,
    canary: Canaries = 0,
) -> State[Any]:
    """Bring all or chosen nodes up to date.

    Args:
        force: Stage again, cached or not. It does not undo a rollback.
        dry_run: Show what would be fetched, and change nothing.
    """
    flags = {"force": force, "dry_run": dry_run}
    request = FleetRequest("stage", nodes, datasets, flags, at_a_time, canary=canary)
    return show_in_flow_run(roll_out(request, get_run_logger().info))


@flow(name="fleet-audit", flow_run_name=fleet_run_name, persist_result=False)
@errors_as_states
def fleet_audit(
    nodes: Nodes = (),
    datasets: Datasets = (),
    sha256: bool = False,
    repair: bool = False,
    at_a_time: AtATime = AT_A_TIME,
    while_held: bool = False,
) -> State[Any]:
    """Read every byte again on all or chosen nodes.

    Args:
        sha256: Recompute the manifest's own hashes. Slower on large files.
        repair: Fetch again what is damaged.
        while_held: Do not wait for the jobs that hold the data.
    """
    flags = {"sha256": sha256, "repair": repair, "while_held": while_held}
    request = FleetRequest("audit", nodes, datasets, flags, at_a_time)
    return show_in_flow_run(roll_out(request, get_run_logger().info))


@flow(name="fleet-status", flow_run_name=fleet_run_name, persist_result=False)
@errors_as_states
def fleet_status(nodes: Nodes = (), datasets: Datasets = ()) -> State[Any]:
    """Show which nodes are ready, and which versions they hold."""
    return show_in_flow_run(roll_out(FleetRequest(None, nodes, datasets)))
