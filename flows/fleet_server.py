"""The Prefect server, as nodes and fleet commands use it: few calls, and none that hangs."""

import hashlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from stagein.errors import SourceUnavailable, UsageError
from stagein.fleet.status import Standing, from_table, to_table
from stagein.sources import redact

NODE_TAG = "stagein-node"
FLEET_TAG = "stagein-fleet"
_STANDINGS_KEY = "stagein-node-"
_FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
_BUSY_PAUSES = (0.2, 0.5, 1.0)
_PAGE = 200
_HTTP = {
    "timeout": httpx.Timeout(20, connect=3),
    # A server closes an idle connection after 5 s, and a request on its way is then reset.
    "limits": httpx.Limits(keepalive_expiry=2),
}


class ServerError(SourceUnavailable):
    pass


@dataclass(frozen=True)
class Run:
    """All that is taken from a flow run: no entrypoint, pull step or job variable."""

    id: str
    deployment_id: str
    parameters: Mapping[str, object]
    tags: Sequence[str]
    state: str
    message: str

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL


@dataclass(frozen=True)
class KnownNode:
    name: str
    deployment_ids: dict[str, str]  # by flow
    datasets: Sequence[str]
    last_seen: float
    silent_for: float  # by the server's clock


class Server:
    def __init__(self) -> None:
        if not (url := get_current_settings().api.url):
            raise UsageError(
                "No Prefect server is set. Set PREFECT_API_URL to its address, "
                "such as http://prefect:4200/api."
            )
        self.url = redact(url)
        self._client = get_client(sync_client=True, httpx_settings=dict(_HTTP))
        self._clock = time.time()

    def register(self, flow: str, deployment: Mapping[str, object]) -> str:
        flow_id = self._call("POST", "/flows/", {"name": flow})["id"]
        return str(self._call("POST", "/deployments/", {**deployment, "flow_id": flow_id})["id"])

    def knows(self, deployment_ids: Sequence[str]) -> bool:
        wanted = {"deployments": {"id": {"any_": deployment_ids}}}
        return bool(self._call("POST", "/deployments/count", wanted) == len(deployment_ids))

    def nodes(self) -> dict[str, KnownNode]:
        wanted = {"deployments": {"tags": {"all_": [NODE_TAG]}}, "sort": "NAME_ASC"}
        by_name: dict[str, list[Any]] = {}
        for deployment in self._pages("/deployments/filter", wanted):
            by_name.setdefault(deployment["name"], []).append(deployment)
        return {name: self._node(name, deployments) for name, deployments in by_name.items()}

    def forget(self, node: KnownNode) -> None:
        for deployment_id in node.deployment_ids.values():
            self._call("DELETE", f"/deployments/{deployment_id}")
        for artifact in self._standings_artifacts(node.name):
            self._call("DELETE", f"/artifacts/{artifact['id']}")

    def due_runs(self, deployment_ids: Sequence[str]) -> list[Run]:
        """Oldest first. Asking is also how a node shows that it lives."""
        now = datetime.fromtimestamp(self._clock + 1, UTC).isoformat()
        asked = {"deployment_ids": deployment_ids, "scheduled_before": now}
        return list(map(_run, self._call("POST", "/deployments/get_scheduled_flow_runs", asked)))

    def begun_runs(self, deployment_ids: Sequence[str]) -> list[Run]:
        wanted = {
            "deployments": {"id": {"any_": deployment_ids}},
            "flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}},
        }
        return list(map(_run, self._pages("/flow_runs/filter", wanted)))

    def runs(self, run_ids: Sequence[str]) -> dict[str, Run]:
        """A run that was deleted is left out."""
        found = self._pages("/flow_runs/filter", {"flow_runs": {"id": {"any_": run_ids}}})
        return {run["id"]: _run(run) for run in found}

    def create_run(
        self, deployment_id: str, parameters: Mapping[str, object], tag: str, claimed: bool = False
    ) -> Run:
        state = {"type": "PENDING" if claimed else "SCHEDULED"}
        run = {"parameters": parameters, "tags": [tag], "state": state}
        return _run(self._call("POST", f"/deployments/{deployment_id}/create_flow_run", run))

    def claim(self, run_id: str) -> bool:
        """False if it was cancelled or taken meanwhile."""
        proposed = {"state": {"type": "PENDING"}}
        answer = self._call("POST", f"/flow_runs/{run_id}/set_state", proposed)
        return bool(answer["status"] == "ACCEPT")

    def end(self, run_id: str, state: str, message: str) -> None:
        """Forces the state, unless the run has ended already."""
        run = self.runs([run_id]).get(run_id)
        if run and not run.has_ended:
            forced = {"state": {"type": state, "message": redact(message)}, "force": True}
            self._call("POST", f"/flow_runs/{run_id}/set_state", forced)

    def post_standings(self, node: str, standings: Sequence[Standing]) -> None:
        """One table artifact for each node, changed in place."""
        content = {"data": to_table(standings), "description": f"What `{node}` holds."}
        if artifacts := self._standings_artifacts(node):
            self._call("PATCH", f"/artifacts/{artifacts[0]['id']}", content)
        else:
            self._call("POST", "/artifacts/", {**content, "type": "table", "key": _key(node)})

    def standings(self, nodes: Sequence[str]) -> dict[str, list[Standing]]:
        wanted = {"artifacts": {"key": {"like_": _STANDINGS_KEY}}, "sort": "KEY_ASC"}
        found = self._pages("/artifacts/latest/filter", wanted)
        tables = {artifact["key"]: artifact["data"] for artifact in found}
        return {node: from_table(tables.get(_key(node))) for node in nodes}

    def standings_after(self, run_id: str) -> list[Standing]:
        """From a run's summary, if it got as far."""
        wanted = {"flow_run_id": {"any_": [run_id]}, "type": {"any_": ["table"]}}
        tables = self._pages("/artifacts/filter", {"artifacts": wanted})
        return next(filter(None, (from_table(table["data"]) for table in tables)), [])

    def _standings_artifacts(self, node: str) -> list[Any]:
        wanted = {"artifacts": {"key": {"any_": [_key(node)]}}, "sort": "CREATED_DESC"}
        return list(self._pages("/artifacts/filter", wanted))

    def _node(self, name: str, deployments: list[Any]) -> KnownNode:
        ids = {found["labels"].get("stagein.flow"): found["id"] for found in deployments}
        times = (found["last_polled"] or found["created"] for found in deployments)
        seen = max(datetime.fromisoformat(text).timestamp() for text in times)
        datasets = str(deployments[0]["labels"].get("stagein.datasets", "")).split()
        return KnownNode(name, ids, datasets, seen, self._clock - seen)

    def _pages(self, path: str, wanted: Mapping[str, object]) -> Iterator[Any]:
        offset = 0
        while True:
            page = self._call("POST", path, {**wanted, "offset": offset, "limit": _PAGE})
            yield from page
            if len(page) < _PAGE:
                return
            offset += _PAGE

    def _call(self, method: Any, path: Any, body: object = None) -> Any:
        # Callers ask again in their own time; the client's back-off would take minutes.
        with self._errors(), temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            response = self._request(method, path, body)
            date = response.headers.get("date")
            self._clock = parsedate_to_datetime(date).timestamp() if date else time.time()
            return response.json() if response.content else None

    def _request(self, method: Any, path: Any, body: object) -> httpx.Response:
        """503 is how the server says that its database was busy, and that it did nothing."""
        for seconds in _BUSY_PAUSES:
            try:
                return self._client.request(method, path, json=body)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    raise
            time.sleep(seconds)
        return self._client.request(method, path, json=body)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        subject = f"The Prefect server at {self.url}"
        try:
            yield
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            if status in (401, 403):
                advice = "Set PREFECT_API_AUTH_STRING to its user:password."
                raise ServerError(f"{subject} denies access. {advice}") from None
            if status == 404:
                advice = "Check that PREFECT_API_URL ends in /api."
                raise ServerError(f"{subject} answers 404. {advice}") from None
            said = redact(error.response.text[:200])
            raise ServerError(f"{subject} answers {status}: {said}. See its log.") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
            cause = redact(str(error)) or type(error).__name__
            advice = "Check PREFECT_API_URL, and that the server runs."
            raise ServerError(f"{subject} is out of reach ({cause}). {advice}") from None


def _run(run: Any) -> Run:
    state = run["state"] or {}
    return Run(
        id=run["id"],
        deployment_id=run["deployment_id"],
        parameters=run["parameters"],
        tags=run["tags"],
        state=state.get("type", "PENDING"),
        message=state.get("message") or "",
    )


def _key(node: str) -> str:
    """A key has only a-z, 0-9 and -, so the digest keeps gpu.1 apart from GPU-1."""
    slug = re.sub("[^a-z0-9]", "-", node.lower())
    return f"{_STANDINGS_KEY}{slug}-{hashlib.sha256(node.encode()).hexdigest()[:6]}"
