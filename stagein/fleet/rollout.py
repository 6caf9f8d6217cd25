"""Asks the nodes, a set number at a time, and gathers what they say."""

import difflib
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, get_run_logger, states
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from stagein.errors import Cancelled, NotReady, UsageError
from stagein.fleet.client import FLEET_TAG, FleetClient, KnownNode, ServerError
from stagein.fleet.overview import SKIPPED, NodeReport, Overview, judge
from stagein.fleet.report import as_markdown, conclusion, write_html
from stagein.fleet.request import (
    AT_A_TIME,
    FLAGS,
    GUARDED,
    OFFLINE_AFTER_SECONDS,
    POLL_SECONDS,
    Action,
    FleetRequest,
)
from stagein.fleet.status import READY, DatasetStatus
from stagein.orchestration.flows import run_parameters, unless_typed
from stagein.runtime.cancellation import sleep
from stagein.units import format_duration

log = logging.getLogger(__name__)

# Where the HTML report goes is said by whoever serves the flows, and never by a parameter.
REPORT_VARIABLE = "STAGEIN_FLEET_REPORT"
_POLL_SECONDS = 1.0
_STATUS_SECONDS = 10.0  # for a node to post its status after its run has ended
_SERVER_PATIENCE_SECONDS = 60.0


def _choose(server: FleetClient, request: FleetRequest) -> list[KnownNode]:
    known = server.nodes()
    if not known:
        raise UsageError(f"No node has registered at {server.url}. Start one with `stagein node`.")
    for name in request.nodes:
        if name not in known:
            hint = _hint(name, known)
            raise UsageError(f"No node is named {name!r}.{hint} `stagein fleet status` lists them.")
    nodes = [node for name, node in known.items() if name in request.nodes or not request.nodes]
    for name in request.datasets:
        if not any(name in node.datasets for node in nodes):
            raise UsageError(
                f"None of these nodes has a data set {name!r}. `stagein fleet status` lists them."
            )
    return [node for node in nodes if _datasets(node, request)]


def _to_roll_back(
    server: FleetClient, request: FleetRequest, nodes: list[KnownNode]
) -> list[KnownNode]:
    """After an update that reached only some nodes, the others must stay where they are."""
    posted = server.statuses([node.name for node in nodes])
    held = {
        node.name: [one for one in posted[node.name] if one.dataset in request.datasets]
        for node in nodes
    }
    if wanted := request.from_version:
        versions = {name: [one.version or "" for one in held[name]] for name in held}
        nodes = [n for n in nodes if any(one.startswith(wanted) for one in versions[n.name])]
        if not nodes:
            raise UsageError(f"None of these nodes holds {wanted}. See `stagein fleet status`.")
    elif not request.nodes:
        reports = [NodeReport(name, READY, None, 0, None, held[name]) for name in held]
        if differing := Overview("status", 0, reports).split_datasets:
            raise UsageError(
                f"The nodes hold different versions of {differing[0]}, so some may be right. "
                "Give the one to leave with --from VERSION. `stagein fleet status` lists them."
            )
        nodes = [node for node in nodes if not all(one.absent for one in held[node.name])] or nodes
    return nodes


def _hint(name: str, names: Iterable[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))


def roll_out(request: FleetRequest, say: Callable[[str], None] = log.info) -> Overview:
    """Carries out a fleet request, and returns how each node stands afterwards."""
    server = FleetClient()
    nodes = _choose(server, request)
    if request.action == "rollback":
        nodes = _to_roll_back(server, request, nodes)
    rollout = _Rollout(server, request, nodes, say)
    try:
        rollout.run()
    except Cancelled:
        raise Cancelled("Stopped, and the nodes' runs are cancelled.") from None
    finally:
        rollout.cancel_active()
    return rollout.overview()


def fleet_run_name() -> str:
    given = run_parameters()
    verb = "dry run" if given.get("dry_run") else "repair" if given.get("repair") else None
    verb = verb or str(flow_run.flow_name).removeprefix("fleet-")
    datasets = ", ".join(given.get("datasets") or ["all data sets"])
    return unless_typed(
        f"fleet {verb} of {datasets} on {', '.join(given.get('nodes') or ['all nodes'])}"
    )


def show_in_flow_run(overview: Overview) -> State[Any]:
    """Logs the table, posts it as an artifact, and returns the state that the run ends in."""
    get_run_logger().info("%s", conclusion(overview))
    create_markdown_artifact(as_markdown(overview), "stagein-fleet", overview.headline)
    if report := os.environ.get(REPORT_VARIABLE):
        write_html(overview, Path(report))
    # A dry run is for data that is not ready, so only a node that gave no answer fails it.
    if overview.error and (not overview.is_dry_run or any(one.error for one in overview.nodes)):
        raise NotReady(str(overview.error).replace(":\n  ", ": ", 1).replace("\n  ", "; "))
    return states.Completed(message=f"{'Dry run: ' * overview.is_dry_run}{overview.headline}.")


def forget(request: FleetRequest) -> list[str]:
    """Removes nodes from the server. One that still runs registers again."""
    server = FleetClient()
    nodes = _choose(server, request)
    for node in nodes:
        server.forget(node)
    return [node.name for node in nodes]


class _Rollout:
    def __init__(
        self,
        server: FleetClient,
        request: FleetRequest,
        nodes: list[KnownNode],
        say: Callable[[str], None],
    ) -> None:
        self._server, self._request, self._say = server, request, say
        self._nodes = {node.name: node for node in nodes}
        self._posted = server.statuses(list(self._nodes))
        self._offline_after = request.offline_after
        if request.offline_after < OFFLINE_AFTER_SECONDS and server.is_large_fleet():
            self._offline_after = OFFLINE_AFTER_SECONDS
        self._queue = list(self._nodes)
        self._active: dict[str, tuple[UUID, float]] = {}  # the run's id, and its deadline
        self._reports: dict[str, NodeReport] = {}
        self._heard_at = self._refreshed_at = time.monotonic()
        self._back_at = -math.inf  # when the server last failed
        self._canaries = sorted(self._nodes, key=self._unfitness)[: request.canary]
        if self._canaries:
            say(f"First, as canaries: {', '.join(self._canaries)}")

    def _unfitness(self, name: str) -> tuple[bool, int]:
        """A canary proves most if it is online, and stages many of the data sets."""
        node, request = self._nodes[name], self._request
        absent = {one.dataset for one in self._posted[name] if one.absent and not request.datasets}
        return self._is_offline(node), -len(set(_datasets(node, request)) - absent)

    def run(self) -> None:
        while True:
            try:
                self._follow()
                self._begin()
                self._heard_at = time.monotonic()
            except ServerError:
                self._back_at = time.monotonic()
                if self._back_at - self._heard_at > _SERVER_PATIENCE_SECONDS:
                    raise
            if not (self._queue or self._active):
                return
            sleep(_POLL_SECONDS)

    def cancel_active(self) -> None:
        with suppress(ServerError):
            for run_id, _ in self._active.values():
                self._server.force_state(
                    run_id, states.Cancelled(message="The fleet command was stopped.")
                )

    def overview(self) -> Overview:
        action = self._request.action
        return Overview(
            "sync" if action == "stage" else action or "status",
            time.time(),
            [self._reports[name] for name in self._nodes],
            self._request.flags.get("dry_run", False),
        )

    def _begin(self) -> None:
        request = self._request
        limited = sum(self._is_limited(self._nodes[name]) for name in self._active)
        for node in [self._nodes[name] for name in self._admitted()]:
            if self._is_limited(node) and limited >= (request.at_a_time or AT_A_TIME):
                continue
            if self._is_offline(node):
                if request.action:
                    self._crash_runs_of(node)
                self._report(node, offline=True)
            elif request.action is None:
                self._report(node)
            else:
                self._ask(node, request.action)
            limited += node.name in self._active and self._is_limited(node)
            self._queue.remove(node.name)

    def _admitted(self) -> list[str]:
        """Those of the queue that may begin. If a canary is not ready, the others never do."""
        if any(name not in self._reports for name in self._canaries):
            return [name for name in self._queue if name in self._canaries]
        if failed := [name for name in self._canaries if self._reports[name].state != READY]:
            why = f"It was not asked, since the canary {failed[0]} is not ready."
            for name in self._queue:
                node = self._nodes[name]
                shown = self._shown(node, self._posted[name])
                self._reports[name] = NodeReport(name, SKIPPED, why, node.last_seen, None, shown)
            self._queue = []
        return list(self._queue)

    def _is_limited(self, node: KnownNode) -> bool:
        """Nodes that share all sync at once, unless told otherwise: only one uses the origin."""
        request = self._request
        return bool(request.at_a_time) or not (node.shares and request.action == "stage")

    def _ask(self, node: KnownNode, action: Action) -> None:
        if action not in node.deployment_ids:
            self._report(node, error=f"It has no {action}/{node.name}. Restart it.")
            return
        request = self._request
        # Naming none, a sync leaves alone what is absent.
        names = _datasets(node, request) if request.datasets or action != "stage" else []
        flags = {flag: is_on for flag, is_on in request.flags.items() if flag in FLAGS[action]}
        parameters: dict[str, object] = {"datasets": names, **flags}
        if action in GUARDED:
            parameters["confirm"] = node.name
        try:
            run_id = self._server.create_run(node.deployment_ids[action], parameters, FLEET_TAG)
        except ServerError as error:
            self._server.nodes()  # raises if the trouble is the server's, and not this node's
            self._report(node, error=f"Its run could not be made. {error}")
        else:
            deadline = time.monotonic() + (self._request.timeout or math.inf)
            self._active[node.name] = (run_id, deadline)

    def _follow(self) -> None:
        if time.monotonic() - self._refreshed_at >= POLL_SECONDS:
            known = self._server.nodes()
            self._nodes = {name: known.get(name, node) for name, node in self._nodes.items()}
            self._refreshed_at = time.monotonic()
        runs = self._server.runs([id_ for id_, _ in self._active.values()]) if self._active else {}
        for name, (run_id, deadline) in list(self._active.items()):
            node, run = self._nodes[name], runs.get(run_id)
            if run is None or run.state is None:
                self._report(node, error="Its run was deleted.")
            elif run.state.is_final():
                if not self._report_run(node, run_id, run.state):
                    continue
            elif self._is_offline(node):
                self._server.force_state(run_id, states.Cancelled(message="The node is offline."))
                self._crash_runs_of(node)
                self._report(node, run_id, offline=True)
            elif time.monotonic() > deadline:
                error = f"It did not finish in {format_duration(self._request.timeout or 0)}."
                self._server.force_state(run_id, states.Cancelled(message=error))
                self._report(node, run_id, error=error)
            else:
                continue
            del self._active[name]

    def _is_offline(self, node: KnownNode) -> bool:
        """Whether it has been silent for too long, not counting an outage of the server."""
        return min(node.silent_for, time.monotonic() - self._back_at) > self._offline_after

    def _crash_runs_of(self, node: KnownNode) -> None:
        """Ends an offline node's runs, which would else show as running until it returns."""
        deployments = list(node.deployment_ids.values())
        self._server.crash_unfinished(deployments, "The node went offline during this run.")

    def _report_run(self, node: KnownNode, run_id: UUID, state: State[Any]) -> bool:
        """Reports a run that has ended. False while the node has yet to post its status."""
        statuses = self._server.statuses([node.name])[node.name]
        chosen = _datasets(node, self._request)
        is_stale = any(one.dataset in chosen and one.last_run_id != str(run_id) for one in statuses)
        if is_stale and self._server.clock < state.timestamp.timestamp() + _STATUS_SECONDS:
            return False
        error = state.message or f"Its run: {state.type.value.lower()}."
        self._report(node, run_id, statuses, error=None if state.is_completed() else error)
        return True

    def _report(
        self,
        node: KnownNode,
        run_id: UUID | None = None,
        statuses: Sequence[DatasetStatus] = (),
        *,
        offline: bool = False,
        error: str | None = None,
    ) -> None:
        if run_id and not statuses:  # it may have changed what the node holds
            statuses = self._server.statuses([node.name])[node.name]
        shown = self._shown(node, statuses or self._posted[node.name])
        state = judge(shown, offline=offline, failed=error is not None, asked=self._request.action)
        if offline:
            error = f"The server has not heard from it for {format_duration(node.silent_for)}."
        self._reports[node.name] = NodeReport(
            node.name, state, error, node.last_seen, str(run_id) if run_id else None, shown
        )
        if self._request.action:
            self._say(f"{node.name}: {state} ({len(self._reports)} of {len(self._nodes)})")

    def _shown(self, node: KnownNode, statuses: Sequence[DatasetStatus]) -> list[DatasetStatus]:
        told = {status.dataset: status for status in statuses}
        return [told.get(name, DatasetStatus(name)) for name in _datasets(node, self._request)]


def _datasets(node: KnownNode, request: FleetRequest) -> list[str]:
    return [name for name in node.datasets if name in request.datasets or not request.datasets]
