"""How a command runs a flow: on the user's server, on an embedded one, or else without.

Prefect takes seconds to import, so it is imported only once it is known to be needed.
"""

import logging
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from stagein.errors import Cancelled
from stagein.flows.call import FlowCall, ServerUnusable
from stagein.flows.configured import configured_server, import_prefect
from stagein.flows.embedded import await_start, embedded_server
from stagein.progress import Progress
from stagein.sources import redact

if TYPE_CHECKING:
    from stagein.audit import AuditJob, AuditResult
    from stagein.staging.job import Job
    from stagein.staging.run import SyncResult

R = TypeVar("R")
_log = logging.getLogger(__name__)


def sync_with_prefect(
    job: "Job",
    *,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    dask_address: str | None = None,
) -> "SyncResult":
    """Runs the flow "stage". `flow_run_id` is None if no server was needed, or none would do."""
    from stagein.flows.crew import open_run_with_crew
    from stagein.flows.head_start import head_start
    from stagein.staging.executor import ThreadExecutor

    progress, stop = progress or Progress(), stop or threading.Event()

    def body() -> "SyncResult":
        from stagein.flows.stage import take_over_in_flow

        return take_over_in_flow(job, early, progress, stop)

    root, node = job.destination.root, job.options.node
    call = FlowCall("stage", root, node, job.shown_source, body, lambda done: done.error)
    if dask_address is not None:
        # Connecting uses Prefect, which two threads must not import at once.
        import_prefect()
        from stagein.flows.supervise import quiet_prefect

        quiet_prefect()
    if job.options.replace:
        configured_server()  # a bad setting must show before the old files are deleted
    with head_start(open_run_with_crew(job, progress, stop, dask_address), stop) as early:
        with suppress(Cancelled):  # before there was a flow run; the result counts what was done
            if url := configured_server():
                result = _on_configured(url, call, stop)
            else:
                result = None if early.run_and_crew()[0].is_idle else _on_embedded(call, stop)
            if result:
                return result
        run, crew = early.run_and_crew()
        return run.complete(ThreadExecutor(crew))


def audit_with_prefect(
    job: "AuditJob", *, progress: Progress | None = None, stop: threading.Event | None = None
) -> "AuditResult":
    """Runs the flow "audit"."""
    from stagein.audit.run import audit, open_audit

    progress, stop = progress or Progress(), stop or threading.Event()

    def body() -> "AuditResult":
        from stagein.flows.audit import audit_in_flow

        return audit_in_flow(job, progress=progress, stop=stop)

    call = FlowCall("audit", job.destination.root, job.node, "", body, lambda done: done.error)
    if url := configured_server():
        result = _on_configured(url, call, stop)
    else:
        with open_audit(job, progress, stop):  # no server is started only to report bad input
            pass
        progress.start("start Prefect")
        result = _on_embedded(call, stop)
    return result or audit(job, progress, stop)


def _on_configured(url: str, call: FlowCall[R], stop: threading.Event) -> R | None:
    from stagein.flows.supervise import run_flow

    try:
        return run_flow(call, stop)
    except ServerUnusable as why:
        shown = redact(url)
        _log.warning("Cannot use the Prefect server at %s: %s. Going on without it.", shown, why)
        return None


def _on_embedded(call: FlowCall[R], stop: threading.Event) -> R | None:
    try:
        with embedded_server(stop) as server:
            _log.info("Starting an embedded Prefect server. `stagein ui` shows its runs.")
            import_prefect()  # while the server starts
            from stagein.flows.supervise import run_flow

            await_start(server, stop)
            return run_flow(call, stop, server)
    except ServerUnusable as why:
        _log.warning("Cannot use the embedded Prefect server: %s. Going on without it.", why)
        return None
