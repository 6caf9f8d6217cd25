"""The Prefect server, as nodes and fleet commands use it: few calls, and none that hangs."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any, TypeVar, cast
from uuid import UUID

import httpx
from prefect import State, states
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate, DeploymentUpdate
from prefect.client.schemas.objects import Artifact, FlowRun
from prefect.client.schemas.responses import DeploymentResponse, SetStateStatus
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import PrefectException
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings

from stagein.errors import SourceUnavailable, UsageError
from stagein.fleet.report import node_artifact
from stagein.fleet.request import FLAGS, LARGE_FLEET, Action
from stagein.fleet.status import DatasetStatus, from_artifact
from stagein.orchestration.client import explain, retry_busy, status_of
from stagein.sources import redact

T = TypeVar("T")
NODE_TAG = "stagein-node"
FLEET_TAG = "stagein-fleet"
SHARE_TAG = "stagein-share"  # of the deployments of a node that feeds others
OFFER_TAG = "stagein-peer"
PAGE = 200  # the most that the server gives at once
_STATUS_KEY = "stagein-node-"


class ServerError(SourceUnavailable):
    pass


@dataclass(frozen=True)
class KnownNode:
    name: str
    deployment_ids: dict[Action, UUID]
    datasets: Sequence[str]
    last_seen: float
    silent_for: float  # by the server's clock
    shares: bool


class FleetClient:
    def __init__(self) -> None:
        if not (url := get_current_settings().api.url):
            raise UsageError(
                "No Prefect server is set. Set PREFECT_API_URL to its address, "
                "such as http://prefect:4200/api."
            )
        self.url, self._clock_ahead = redact(url), 0.0
        http = {
            "timeout": httpx.Timeout(20, connect=3),
            # A server closes an idle connection after 5 s, and a request on its way is then reset.
            "limits": httpx.Limits(keepalive_expiry=2),
            "event_hooks": {"response": [self._read_clock]},
        }
        self._prefect = get_client(sync_client=True, httpx_settings=http)
        # The server compresses at gzip's slowest level, on the one core that answers all nodes.
        self._prefect._client.headers["Accept-Encoding"] = "identity"
        # Made once: `temporary_settings` takes several times as long as a request.
        self._settings = get_current_settings().copy_with_update({PREFECT_CLIENT_MAX_RETRIES: 0})
        self._actions: dict[UUID, str] = {}  # by the id of their flow
        self._status_id: UUID | None = None

    @property
    def clock(self) -> float:
        """The server's time, to a second."""
        return time.time() + self._clock_ahead

    def close(self) -> None:
        self._prefect._client.close()

    def register(self, flow: str, deployment: Mapping[str, Any]) -> UUID:
        flow_id = self._call(self._prefect.create_flow_from_name, flow)
        return self._call(self._prefect.create_deployment, flow_id, **deployment)

    def deployments_of(self, node: str) -> dict[Action, DeploymentResponse]:
        return self._deployments(name={"any_": [node]}).get(node, {})

    def nodes(self, names: Sequence[str] = ()) -> dict[str, KnownNode]:
        """Those with these names, or else all."""
        by_node = self._deployments(name={"any_": names}) if names else self._deployments()
        return {name: self._node(name, found) for name, found in by_node.items()}

    def is_large_fleet(self) -> bool:
        """Whether its nodes show that they live only every HEARTBEAT_SECONDS."""
        nodes = {"flows": {"name": {"any_": ["stage"]}}}
        tagged = {"deployments": {"tags": {"all_": [NODE_TAG]}}}
        return self._count("deployments", nodes | tagged) > LARGE_FLEET

    def forget(self, node: KnownNode) -> None:
        for deployment_id in node.deployment_ids.values():
            self._call(self._prefect.delete_deployment, deployment_id)
        for artifact in self._artifacts(key={"any_": [_key(node.name)]}):
            self._call(self._prefect.delete_artifact, artifact.id)
        self.withdraw_offers(node.name)

    def withdraw_offers(self, node: str) -> None:
        wanted = {"variables": {"tags": {"all_": [offer_tag(node)]}}}
        while found := self.variables("POST", "filter", wanted):
            for variable in found:
                self.variables("DELETE", variable["id"], unless=404)

    def variables(self, method: str, path: str, body: object = None, unless: int = 0) -> Any:
        """Calls the API of variables, which Prefect's client cannot filter. None for `unless`."""

        def call() -> Any:
            try:
                route: Any = method, f"/variables/{path}"
                response = self._prefect.request(*route, json=body)
            except httpx.HTTPStatusError as error:
                if error.response.status_code == unless:
                    return None
                raise
            return response.json() if response.content else None

        return self._call(call)

    def due_runs(self, deployment_ids: list[UUID]) -> list[FlowRun]:
        """The runs that are due, oldest first. Asking is also how a node shows that it lives."""
        ask = self._prefect.get_scheduled_flow_runs_for_deployments
        return cast("list[FlowRun]", self._call(ask, deployment_ids, self._due_by(), PAGE))

    def has_due_runs(self, deployment_ids: Sequence[UUID]) -> bool:
        """Cheaper than `due_runs`, and no sign of life."""
        due = {
            "deployment_id": {"any_": list(map(str, deployment_ids))},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "next_scheduled_start_time": {"before_": self._due_by().isoformat()},
        }
        return self._count("flow_runs", {"flow_runs": due}) > 0

    def runs(self, run_ids: Sequence[UUID]) -> dict[UUID, FlowRun]:
        """These runs by id, less any that was deleted."""
        return {run.id: run for run in self._runs(id={"any_": run_ids})}

    def state_of(self, run_id: UUID) -> State[Any] | None:
        return next((run.state for run in self.runs([run_id]).values()), None)

    def create_run(
        self, deployment_id: UUID, parameters: Mapping[str, object], tag: str, claimed: bool = False
    ) -> UUID:
        state: State[Any] = states.Pending() if claimed else states.Scheduled()
        state.state_details.scheduled_time = None  # the server's clock decides
        create = self._prefect.create_flow_run_from_deployment
        return self._call(create, deployment_id, parameters=parameters, state=state, tags=[tag]).id

    def claim(self, run_id: UUID) -> bool:
        """Takes a run for this node. False if it was cancelled, deleted or taken meanwhile."""
        if self.state_of(run_id) is None:
            return False
        answer = self._call(self._prefect.set_flow_run_state, run_id, states.Pending())
        return answer.status == SetStateStatus.ACCEPT

    def force_state(self, run_id: UUID, state: State[Any]) -> None:
        """Sets the run's state, unless it has ended already."""
        if (present := self.state_of(run_id)) and not present.is_final():
            self._call(self._prefect.set_flow_run_state, run_id, state, force=True)

    def paused_runs(self, deployment_id: UUID) -> list[FlowRun]:
        paused = {"type": {"any_": ["PAUSED"]}}
        return list(self._runs(deployment_id={"any_": [deployment_id]}, state=paused))

    def crash_unfinished(self, deployment_ids: Sequence[UUID], message: str) -> None:
        begun = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
        for run in list(self._runs(deployment_id={"any_": deployment_ids}, state=begun)):
            self.force_state(run.id, states.Crashed(message=message))

    def set_form(self, deployment: str, schema: dict[str, Any]) -> None:
        found = self._call(self._prefect.read_deployment_by_name, deployment)
        if (found.parameter_openapi_schema or {}).get("properties") != schema["properties"]:
            update = DeploymentUpdate(parameter_openapi_schema=schema)
            self._call(self._prefect.update_deployment, found.id, update)

    def post_statuses(self, node: str, statuses: Sequence[DatasetStatus]) -> None:
        """Writes the node's one artifact, in place."""
        description, data = node_artifact(node, statuses)
        update = ArtifactUpdate(data=data, description=description)
        if known := self._status_id:
            self._status_id = None
            with suppress(ServerError):  # it may have been deleted
                self._call(self._prefect.update_artifact, known, update)
                self._status_id = known
                return None
        for artifact in self._artifacts(key={"any_": [_key(node)]}):
            self._status_id = artifact.id
            return self._call(self._prefect.update_artifact, artifact.id, update)
        new = ArtifactCreate(data=data, description=description, type="markdown", key=_key(node))
        self._status_id = self._call(self._prefect.create_artifact, new).id
        return None

    def statuses(self, nodes: Sequence[str]) -> dict[str, list[DatasetStatus]]:
        key = {"any_": [_key(nodes[0])]} if len(nodes) == 1 else {"like_": _STATUS_KEY}
        wanted = filters.ArtifactCollectionFilter.model_validate({"key": key})
        found = self._pages(
            self._prefect.read_latest_artifacts, artifact_filter=wanted, sort="KEY_ASC"
        )
        tables = {artifact.key: artifact.data for artifact in found}
        return {node: from_artifact(tables.get(_key(node))) for node in nodes}

    def _due_by(self) -> datetime:
        return datetime.fromtimestamp(self.clock + 1, UTC)

    def _count(self, kind: str, where: Mapping[str, object]) -> int:
        route: Any = "POST", f"/{kind}/count"
        return self._call(lambda: int(self._prefect.request(*route, json=where).json()))

    def _deployments(self, **where: object) -> dict[str, dict[Action, DeploymentResponse]]:
        wanted = filters.DeploymentFilter.model_validate({"tags": {"all_": [NODE_TAG]}, **where})
        by_node: dict[str, dict[Action, DeploymentResponse]] = {}
        for found in self._pages(
            self._prefect.read_deployments, deployment_filter=wanted, sort="NAME_ASC"
        ):
            if found.flow_id not in self._actions:
                self._actions[found.flow_id] = self._call(
                    self._prefect.read_flow, found.flow_id
                ).name
            if (action := self._actions[found.flow_id]) in FLAGS:
                by_node.setdefault(found.name, {})[cast("Action", action)] = found
        return by_node

    def _node(self, name: str, found: Mapping[Action, DeploymentResponse]) -> KnownNode:
        polled = (one.last_polled or one.created for one in found.values())
        seen = max(at.timestamp() for at in polled if at)
        deployment = found.get("stage") or next(iter(found.values()))
        form = (deployment.parameter_openapi_schema or {}).get("properties", {})
        datasets = form.get("datasets", {}).get("items", {}).get("enum", [])
        ids = {action: one.id for action, one in found.items()}
        shares = any(SHARE_TAG in one.tags for one in found.values())
        return KnownNode(name, ids, datasets, seen, self.clock - seen, shares)

    def _runs(self, **where: object) -> Iterator[FlowRun]:
        wanted = filters.FlowRunFilter.model_validate(where)
        return self._pages(self._prefect.read_flow_runs, flow_run_filter=wanted)

    def _artifacts(self, **where: object) -> list[Artifact]:
        wanted = filters.ArtifactFilter.model_validate(where)
        return list(
            self._pages(self._prefect.read_artifacts, artifact_filter=wanted, sort="CREATED_DESC")
        )

    def _pages(self, read: Callable[..., list[T]], **query: object) -> Iterator[T]:
        for offset in count(0, PAGE):
            yield from (page := self._call(read, **query, offset=offset, limit=PAGE))
            if len(page) < PAGE:
                return

    def _call(self, method: Callable[..., T], *args: object, **kwargs: object) -> T:
        """Calls the server. Callers retry in their own time: Prefect's back-off takes minutes."""
        try:
            with SettingsContext(profile=get_settings_context().profile, settings=self._settings):
                return retry_busy(method, *args, **kwargs)
        except (
            httpx.HTTPError,
            httpx.InvalidURL,
            PrefectException,
            OSError,
            ValueError,
            RuntimeError,
        ) as error:
            trouble = "cannot be used" if status_of(error) else "is out of reach"
            raise ServerError(
                f"The Prefect server at {self.url} {trouble}: {explain(error)}."
            ) from None

    def _read_clock(self, response: httpx.Response) -> None:
        if date := response.headers.get("date"):
            self._clock_ahead = parsedate_to_datetime(date).timestamp() - time.time()


def offer_tag(node: str) -> str:
    return f"{OFFER_TAG}:{node}"


def _key(node: str) -> str:
    """The key of a node's artifact. The digest keeps gpu.1 apart from GPU-1."""
    slug = re.sub("[^a-z0-9]", "-", node.lower())
    return f"{_STATUS_KEY}{slug}-{hashlib.sha256(node.encode()).hexdigest()[:6]}"
