"""Runs a flow for a command: on the user's server, on an embedded one, or else without Prefect.

Prefect takes seconds to import, so it is imported only once it is known to be needed.
"""

import importlib
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, cast

from stagein.errors import StageinError, result_or_raise
from stagein.launch.embedded import ServerUnusable, await_start, embedded_server
from stagein.launch.settings import configured_server, may_have_server
from stagein.progress import Progress, current_progress, progress_scope
from stagein.runtime.cancellation import cancel_scope
from stagein.sources import redact

if TYPE_CHECKING:
    from stagein.audit import AuditJob, AuditResult
    from stagein.staging.job import Job
    from stagein.staging.sync import SyncResult

R = TypeVar("R")
_log = logging.getLogger(__name__)


def sync_with_prefect(
    job: "Job",
    *,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    dask_address: str | None = None,
) -> "SyncResult":
    """Runs the flow `stage`. `flow_run_id` is None if no server was needed, or none would do."""
    from stagein.staging.sync import result_if_up_to_date, sync

    job = job.on_dask(dask_address)

    def precheck() -> "SyncResult | None":
        try:
            result = result_if_up_to_date(job)
        except StageinError as error:
            if error.is_transient and error.max_wait and job.options.retry_for:
                return None  # the task `plan` waits for the source
            raise
        if not result and job.options.dask is not None:
            configured_server()  # only then can Prefect be imported
            from stagein.launch.supervise import quiet_prefect
            from stagein.staging.dask import dask_client

            unquiet = quiet_prefect()
            with dask_client(job.options.dask):
                pass
            unquiet()
        return result

    with cancel_scope(stop), progress_scope(progress):
        return _launch("stage", job.keywords, precheck, lambda: sync(job))


def audit_with_prefect(
    job: "AuditJob", *, progress: Progress | None = None, stop: threading.Event | None = None
) -> "AuditResult":
    """Runs the flow `audit`."""
    from stagein.audit.sequence import audit, require_auditable

    with cancel_scope(stop), progress_scope(progress):
        return _launch("audit", job.keywords, lambda: require_auditable(job), lambda: audit(job))


def _launch(
    name: str,
    parameters: dict[str, Any],
    precheck: Callable[[], R | None],
    directly: Callable[[], R],
) -> R:
    """No server is started only to report bad input, or what `precheck` can return by itself."""
    if not (may_have_server() and configured_server()) and (result := precheck()):
        return result
    url = configured_server()
    try:
        with ExitStack() as stack:
            if server := None if url else stack.enter_context(embedded_server()):
                _log.info("Starting an embedded Prefect server. `stagein ui` shows its runs.")
                current_progress().start("start Prefect")
            from stagein.launch.supervise import run_flow

            flow = getattr(importlib.import_module(f"stagein.flows.{name}"), name)
            if server:
                await_start(server)
            return cast("R", result_or_raise(run_flow, flow, parameters, embedded=server))
    except ServerUnusable as why:
        which = f"Prefect server at {redact(url)}" if url else "embedded Prefect server"
        _log.warning("Cannot use the %s: %s. Going on without it.", which, why)
    return directly()
