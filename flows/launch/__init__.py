"""Runs a flow for a command: on the user's server, on an embedded one, or else without Prefect.

Prefect takes seconds to import, so it is imported only once it is known to be needed.
It changes the process that imports it, so that process is always stagein's own.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from stagein.errors import StageinError, result_or_raise
from stagein.flows.launch.embedded import ServerUnusable, await_start, embedded_server
from stagein.flows.launch.settings import configured_server, may_have_server
from stagein.progress import current_progress, progress_scope
from stagein.runtime.ownership import owns_this_process
from stagein.sources import redact
from stagein.sources.urls import protocol_of

if TYPE_CHECKING:
    from stagein.auditing import AuditJob, AuditResult
    from stagein.staging.job import Job
    from stagein.staging.sync import SyncResult

R = TypeVar("R", "SyncResult", "AuditResult")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Launch(Generic[R]):
    flow: str
    parameters: dict[str, Any]
    urls: Sequence[str]  # that it may read
    # No server is started only to report bad input, or what this can return by itself.
    precheck: Callable[[], R | None] | None
    without_prefect: Callable[[], R]


def sync_with_prefect(job: "Job") -> "SyncResult":
    """Runs the flow `stage`. `flow_run_id` is None if no server was needed, or none would do."""
    from stagein.staging.sync import sync

    urls, precheck = [job.source, *job.mirrors], partial(_result_if_idle, job)
    with progress_scope():
        return _launch(_Launch("stage", job.keywords, urls, precheck, partial(sync, job)))


def audit_with_prefect(job: "AuditJob") -> "AuditResult":
    """Runs the flow `audit`."""
    from stagein.auditing.sequence import audit, require_auditable

    urls, precheck = _repair_urls(job), partial(require_auditable, job)
    with progress_scope():
        return _launch(_Launch("audit", job.keywords, urls, precheck, partial(audit, job)))


def _result_if_idle(job: "Job") -> "SyncResult | None":
    from stagein.staging.sync import result_if_up_to_date

    try:
        return result_if_up_to_date(job)
    except StageinError as error:
        if error.is_transient and error.max_wait and job.options.retry_for:
            return None  # the task `plan` waits for the source
        raise


def _repair_urls(job: "AuditJob") -> list[str]:
    from stagein.destination.receipt import read_receipt

    if not (job.repair and (receipt := read_receipt(job.destination))):
        return []
    return [job.source or receipt.origin.source, *(job.options.mirrors if job.options else ())]


def _launch(launch: _Launch[R]) -> R:
    """Runs a command's flow in this process, and a library call's in a child."""
    if launch.precheck and not may_have_server():
        if result := launch.precheck():
            return result
        launch = replace(launch, precheck=None)
    if owns_this_process():
        return _run(launch)
    from stagein.flows.launch.child import call_in_child
    from stagein.runtime.processes import NotStarted

    if url := next(filter(_is_only_in_this_process, launch.urls), None):
        why = f"only this process can read {redact(url)}"
    else:
        try:
            result = call_in_child(partial(_run, launch))
        except NotStarted:
            why = f"{sys.executable} does not start"
        else:
            if result.error:
                result.error.result = result  # not every kind of error pickles it
            return result
    _log.warning("Cannot use Prefect: %s. Going on without it.", why)
    return launch.without_prefect()


def _is_only_in_this_process(url: str) -> bool:
    """Whether it is on fsspec's memory file system, or on one that the caller has registered."""
    if "fsspec" not in sys.modules:
        return False
    from fsspec.registry import known_implementations, registry

    protocol = protocol_of(url)
    return protocol == "memory" or (protocol in registry and protocol not in known_implementations)


def _run(launch: _Launch[R]) -> R:
    url = configured_server()
    if not url and launch.precheck and (result := launch.precheck()):
        return result
    if not url and (address := launch.parameters.get("dask")) is not None:
        _require_cluster(address)
    try:
        with ExitStack() as stack:
            if server := None if url else stack.enter_context(embedded_server()):
                _log.info("Starting an embedded Prefect server. `stagein ui` shows its runs.")
                current_progress().start("start Prefect")
            from stagein.flows.launch.supervise import run_flow

            flow = getattr(importlib.import_module(f"stagein.flows.{launch.flow}"), launch.flow)
            if server:
                await_start(server)
            return cast("R", result_or_raise(run_flow, flow, launch.parameters, embedded=server))
    except ServerUnusable as why:
        which = f"Prefect server at {redact(url)}" if url else "embedded Prefect server"
        _log.warning("Cannot use the %s: %s. Going on without it.", which, why)
    return launch.without_prefect()


def _require_cluster(address: str) -> None:
    from stagein.flows.launch.supervise import quiet_prefect
    from stagein.staging.dask import dask_client

    quiet_prefect()
    with dask_client(address):
        pass
