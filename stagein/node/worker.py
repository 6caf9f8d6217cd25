"""Each run has a process of its own, so that a node outlives whatever a run does, can end it at
any instant, and holds no memory between runs.

The node sends the request and a run's id, and the `NodeView` whenever that changes. The worker
sends an `Update` before and after each data set. Any other message stops it, and so does the node's
death.
"""

import copy
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from uuid import UUID

from prefect.exceptions import Pause

from stagein.errors import Cancelled
from stagein.fleet.client import FleetClient
from stagein.fleet.config import Config
from stagein.fleet.execution import NodeRun, NodeView, Update
from stagein.fleet.offers import Offers
from stagein.fleet.request import RunRequest
from stagein.flows.launch.embedded import ServerUnusable
from stagein.flows.launch.supervise import quiet_prefect, run_flow
from stagein.flows.node import NODE_FLOWS
from stagein.orchestration.flows import unless_typed
from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.ownership import own_this_process
from stagein.runtime.threads import spawn

STOP_WITHIN_SECONDS = 2.0
_FLOW_START_SECONDS = 60.0


class WorkerProcess:
    def __init__(
        self,
        config: Config,
        request: RunRequest,
        run_id: UUID | None,
        share_url: str | None,
        view: NodeView,
    ) -> None:
        self._view = view
        self._pipe, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                start_new_session=True,
            )
        with suppress(OSError):  # not as arguments, since URLs may hold secrets
            self._pipe.send((config, request, run_id, share_url, view))

    def next_update(self, timeout: float) -> Update | None:
        """Raises EOFError once the worker has ended."""
        try:
            if self._pipe.poll(timeout):
                update: Update = self._pipe.recv()
                return update
        except OSError:
            raise EOFError from None
        return None

    def tell(self, view: NodeView) -> None:
        if view != self._view:
            self._view = view
            with suppress(OSError):
                self._pipe.send(view)

    def ask_to_stop(self, is_paused: bool) -> None:
        with suppress(OSError):
            self._pipe.send(is_paused)

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()


def _work(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    config, request, run_id, share_url, view = pipe.recv()
    stop = threading.Event()

    def stop_when_told() -> None:
        with suppress(EOFError, OSError):
            while isinstance(message := pipe.recv(), NodeView):
                run.view = message
            run.is_paused |= message
        stop.set()
        time.sleep(STOP_WITHIN_SECONDS)
        os.killpg(0, signal.SIGKILL)  # its own session; its children end when it does

    def send(update: Update) -> None:
        with suppress(OSError):
            pipe.send(update)

    # A run that the server does not know of began while that was out of reach.
    offers = Offers(FleetClient(), config.node, share_url) if share_url and run_id else None
    run = NodeRun(config, request, send, offers, view)
    spawn(stop_when_told)
    logger = logging.getLogger("stagein")
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    # The node warns of a lost server, once. This would say it again.
    logging.getLogger("stagein.orchestration.reporting").disabled = True
    quiet_prefect()
    run.make_current()
    flow = copy.copy(NODE_FLOWS[request.action])
    flow.flow_run_name = lambda: unless_typed(f"{request.title} on {config.node}")
    with cancel_scope(stop), suppress(Cancelled, Pause):
        try:
            if run_id:
                run_flow(
                    flow, request.parameters, flow_run_id=run_id, start_within=_FLOW_START_SECONDS
                )
                return
        except ServerUnusable as why:
            logger.warning("The flow could not start (%s), so this runs without Prefect.", why)
        flow.fn(**request.parameters)


if __name__ == "__main__":
    own_this_process()
    _work(Connection(int(sys.argv[1])))
    os._exit(0)
