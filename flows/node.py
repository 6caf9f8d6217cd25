"""The flows behind a node's deployments. They take only names from the node's config."""

from collections.abc import Sequence
from typing import Any

from prefect import Flow, State, flow

from stagein.fleet.execution import current_node_run
from stagein.flows.audit import audit_in_flow
from stagein.flows.stage import stage_in_flow
from stagein.orchestration.flows import FLOW_OPTIONS


@flow(name="stage", **FLOW_OPTIONS)
def stage_node(datasets: Sequence[str], force: bool = False, dry_run: bool = False) -> State[Any]:
    """Stage data sets, or bring them up to date. One that fails does not stop the next.

    Args:
        datasets: Which data sets. None chosen means all but the absent ones.
        force: Stage again, cached or not. It does not undo a rollback.
        dry_run: Show what would be fetched, and change nothing.
    """
    node = current_node_run()
    for name in datasets:
        if dry_run:
            node.preview(name, force)
        else:
            node.stage(name, force, stage_in_flow)
    return node.conclude()


@flow(name="audit", **FLOW_OPTIONS)
def audit_node(
    datasets: Sequence[str], sha256: bool = False, repair: bool = False, while_held: bool = False
) -> State[Any]:
    """Read every byte of data sets again. One that fails does not stop the next.

    Args:
        datasets: Which data sets. None chosen means all.
        sha256: Recompute the manifest's own hashes. Slower on large files.
        repair: Fetch again what is damaged.
        while_held: Do not wait for the jobs that hold the data.
    """
    node = current_node_run()
    for name in datasets:
        node.audit(name, sha256, repair, while_held, audit_in_flow)
    return node.conclude()


@flow(name="rollback", **FLOW_OPTIONS)
def rollback_node(datasets: Sequence[str], confirm: str = "") -> State[Any]:
    """Bring back the version that `keep_previous` has kept.

    Args:
        datasets: Which data sets. Choose at least one.
        confirm: Type the node's name.
    """
    node = current_node_run()
    for name in datasets:
        node.roll_back(name)
    return node.conclude()


@flow(name="remove", **FLOW_OPTIONS)
def remove_node(datasets: Sequence[str], confirm: str = "", dry_run: bool = False) -> State[Any]:
    """Delete data sets. They stay away until a sync names them.

    Args:
        datasets: Which data sets. Choose at least one.
        confirm: Type the node's name.
        dry_run: Show what would be deleted, and change nothing.
    """
    node = current_node_run()
    for name in datasets:
        node.remove(name, dry_run)
    return node.conclude()


NODE_FLOWS: dict[str, Flow[..., Any]] = {
    one.name: one for one in (stage_node, audit_node, rollback_node, remove_node)
}
