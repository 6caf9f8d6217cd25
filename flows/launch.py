"""How a command runs a flow: on the user's server, on an embedded one, or else without.

Prefect takes seconds to import, so it is imported only once it is known to be needed.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from stagein.flows.call import FlowCall, ServerUnusable
from stagein.flows.configured import configured_server
from stagein.flows.crew import crew_for
from stagein.flows.embedded import embedded_server
from stagein.progress import Progress
from stagein.sources import redact
from stagein.staging.executor import ThreadExecutor
from stagein.staging.job import Job
from stagein.staging.run import SyncResult, open_run

R = TypeVar("R")
_log = logging.getLogger(__name__)


def sync_with_prefect(
    job: Job,
    *,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    dask_address: str | None = None,
) -> SyncResult:
    """Runs the flow "stage". `flow_run_id` is None if no server was needed, or none would do."""
    progress, stop = progress or Progress(), stop or threading.Event()

    def call_of(body: Callable[[], SyncResult]) -> FlowCall[SyncResult]:
        root, node = job.destination.root, job.options.node
        shown = {"source": job.shown_source, "dest": str(root), "node": node}
        return FlowCall("stage", f"{root.name} on {node}", shown, body, lambda done: done.error)

    def whole() -> SyncResult:
        from stagein.flows.stage import stage_in_flow

        return stage_in_flow(job, progress=progress, stop=stop, dask_address=dask_address)

    def rest() -> SyncResult:
        from stagein.flows.stage import complete_in_flow

        return complete_in_flow(run, crew)

    url = configured_server()
    if url and (result := _on_configured(url, call_of(whole), stop)):
        return result
    with open_run(job, progress, stop) as run, crew_for(run, dask_address) as crew:
        if not url and not run.is_idle and (result := _on_embedded(call_of(rest), progress, stop)):
            return result
        return run.complete(ThreadExecutor(crew))


def _on_configured(url: str, call: FlowCall[R], stop: threading.Event) -> R | None:
    from stagein.flows.supervise import run_flow

    try:
        return run_flow(call, stop)
    except ServerUnusable as why:
        _log.warning("Cannot use the Prefect server at %s: %s. Going on without.", redact(url), why)
        return None


def _on_embedded(call: FlowCall[R], progress: Progress, stop: threading.Event) -> R | None:
    progress.start("start Prefect")
    with ExitStack() as stack:
        try:
            try:
                server = stack.enter_context(embedded_server(stop))
            except OSError as error:
                raise ServerUnusable(f"{error}; set STAGEIN_HOME to a local folder") from None
            from stagein.flows.supervise import run_flow  # while the server starts

            return run_flow(call, stop, server)
        except ServerUnusable as why:
            _log.warning("Cannot use the embedded Prefect server: %s. Going on without.", why)
            return None
