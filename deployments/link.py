"""A node's line to the server, kept by one thread so that staging never waits for it.

Prefect's own runner would also take an entrypoint and pull steps from the server, and run them.
"""

import json
import logging
import threading
import time
from collections.abc import Sequence

from stagein.deployments.definitions import node_deployment
from stagein.errors import UsageError
from stagein.fleet.config import Config
from stagein.fleet.order import SWITCHES, Action, Order, order_from
from stagein.fleet.status import Standing
from stagein.flows.fleet_server import FLEET_TAG, Run, Server, ServerError

log = logging.getLogger(__name__)

POLL_SECONDS = 3.0
_CANCEL_POLL_SECONDS = 0.5
_VERIFY_SECONDS = 15.0
_OWN_TAG = "stagein-own"  # of the runs that a node starts itself


class Link:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._server = Server()
        self._deployments: dict[Action, str] = {}
        self._verify_at = self._poll_at = 0.0
        self._is_new = True
        self._trouble: str | None = None
        self._standings: list[Standing] = []
        self._posted: list[Standing] | None = None
        self._waiting: list[Run] = []
        self._endings: dict[str, tuple[str, str]] = {}
        self._current: str | None = None
        self._cancelled: str | None = None
        self._wake, self._tried = threading.Event(), threading.Event()

    def start(self, patience: float) -> None:
        """Waits that long for the first contact, so that the first run shows on the server."""
        threading.Thread(target=self._keep, name="link", daemon=True).start()
        self._tried.wait(patience)

    def tell(self, standings: Sequence[Standing]) -> None:
        self._standings = list(standings)
        self._wake.set()

    def take(self) -> tuple[Order, str] | None:
        """The oldest run that someone asked for, and its id."""
        while waiting := self._waiting:
            run = waiting.pop(0)
            actions = {id_: action for action, id_ in self._deployments.items()}
            try:
                if run.deployment_id in actions and self._server.claim(run.id):
                    order = order_from(self._config, actions[run.deployment_id], run.parameters)
                    self._current = run.id
                    return order, run.id
            except UsageError as error:
                log.warning("Refused a run: %s", error)
                self.end(run.id, "FAILED", str(error))
            except ServerError:  # the claim may have gone through, and nobody would run it
                self.end(run.id, "SCHEDULED", "The node lost the server, and will try again.")
                break
        return None

    def announce(self, order: Order) -> str | None:
        """The id of a new run for the node's own order; None if the server is out of reach."""
        deployment = self._deployments.get(order.action)
        if self._trouble or not deployment:
            return None
        try:
            run = self._server.create_run(deployment, order.parameters, _OWN_TAG, claimed=True)
        except ServerError:
            self._verify_at = 0
            return None
        self._current = run.id
        return run.id

    def is_cancelled(self, run_id: str) -> bool:
        return self._cancelled == run_id

    def end(self, run_id: str, state: str, message: str) -> None:
        """For when the flow could not say so itself: the server hears it as soon as it can."""
        self._current = None
        self._endings[run_id] = (state, message)
        self._wake.set()

    def flush(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self._endings and not self._trouble and time.monotonic() < deadline:
            time.sleep(0.05)

    def _keep(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._exchange()
            except Exception as error:  # whatever a server answers, the node goes on
                if not self._trouble:
                    log.warning("%s Staging goes on, and the node registers when it can.", error)
                self._trouble, self._verify_at, self._waiting = str(error), 0, []
            else:
                self._trouble = None
            self._tried.set()
            watching = self._current and not self._trouble
            self._wake.wait(_CANCEL_POLL_SECONDS if watching else POLL_SECONDS / 3)

    def _exchange(self) -> None:
        if time.monotonic() >= self._verify_at:
            self._register()
            self._verify_at = time.monotonic() + _VERIFY_SECONDS
        if current := self._current:
            run = self._server.runs([current]).get(current)
            if run and run.state in ("CANCELLING", "CANCELLED"):
                self._cancelled = current
        if (standings := self._standings) != self._posted:
            self._server.post_standings(self._config.node, standings)
            self._posted = standings
        for run_id, (state, message) in list(self._endings.items()):
            self._server.end(run_id, state, message)
            del self._endings[run_id]
        if time.monotonic() >= self._poll_at:
            self._waiting = self._merged(self._server.due_runs(list(self._deployments.values())))
            self._poll_at = time.monotonic() + POLL_SECONDS

    def _register(self) -> None:
        """Again if the server has lost its database, or someone has deleted a deployment."""
        if self._deployments and self._server.knows(list(self._deployments.values())):
            if self._trouble:
                log.info("The Prefect server is back.")
            return
        deployments = {
            action: self._server.register(action, node_deployment(self._config, action))
            for action in SWITCHES
        }
        if self._is_new:
            for run in self._server.begun_runs(list(deployments.values())):
                self._server.end(run.id, "CRASHED", "The node was restarted during this run.")
        self._deployments, self._posted, self._is_new = deployments, None, False
        node = self._config.node
        log.info("Registered stage/%s and audit/%s at %s.", node, node, self._server.url)

    def _merged(self, runs: list[Run]) -> list[Run]:
        """Of runs that ask for the same, the newest stands for all. A fleet command waits for
        its own run, and cancels it itself."""
        kept: dict[str, Run] = {}
        for run in runs:
            same = json.dumps([run.deployment_id, run.parameters], sort_keys=True)
            key = run.id if FLEET_TAG in run.tags else same
            if older := kept.get(key):
                self._server.end(older.id, "CANCELLED", "A later run asks for the same.")
            kept[key] = run
        return list(kept.values())
