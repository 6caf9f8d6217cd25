"""The flow `audit`: a task for each share of the files, a repair if asked for, and the report."""

import inspect
from collections.abc import Callable, Sequence

from prefect import flow

from stagein.auditing import AuditJob, AuditResult, open_audit
from stagein.auditing.wording import report_of
from stagein.errors import result_or_raise
from stagein.orchestration.flows import FLOW_OPTIONS, dest_on_node, hiding_secrets
from stagein.orchestration.reporting import reporting
from stagein.orchestration.tasks import errors_as_states, run_all
from stagein.progress import progress_scope
from stagein.runtime.cancellation import cancel_scope, current_scope
from stagein.tasks import audit as tasks


@hiding_secrets
@flow(name="audit", flow_run_name=dest_on_node, **FLOW_OPTIONS)
@errors_as_states
def audit(
    dest: str,
    sha256: bool = False,
    repair: bool = False,
    node: str | None = None,
    source: str | None = None,
    mirrors: Sequence[str] = (),
    overwrite: bool = False,
    min_free: int | str | None = None,
    limit_rate: int | str | None = None,
    stall_timeout: float | None = None,
    retry_for: float | str | None = None,
    requester_pays: bool = False,
    read_rate: int | str | None = None,
) -> AuditResult:
    """Read every byte of a staged folder from the disk, and compare it with what was staged.

    Args:
        dest: The staged folder, on the machine that runs this flow.
        sha256: Compute each file's sha256, in place of its pieces' hashes; slower on large files.
        repair: Fetch what is damaged, and mend it.
        node: This node (default: the host name).
        source: For a repair: the manifest, if it has moved or its URL holds a secret.
        mirrors: For a repair: where the data is, if not beside the manifest; mirrors are tried in
            order.
        overwrite: For a repair: move someone else's file that is in the way to .stagein/displaced/.
        min_free: For a repair: disk to leave free, such as 50G.
        limit_rate: For a repair: bytes a second over all connections, such as 200M.
        stall_timeout: For a repair: drop a connection that makes no progress for this long
            (default: 30).
        retry_for: For a repair: wait this long for a source that has answered and then goes down
            (default: 15m).
        requester_pays: For a repair: accept the charges of a requester-pays S3 bucket.
        read_rate: Bytes a second from the disk, such as 200M.
    """
    job = AuditJob.from_keywords(**locals())
    with reporting("audit", job, report_of) as report, open_audit(job) as run:
        run_all(lambda step: tasks.audit, run, run.steps)
        run.mark_damage()
        if run.needs_repair:
            tasks.repair(run)
        return report.conclude(run.conclude())


def audit_in_flow(job: AuditJob) -> AuditResult:
    """Runs the tasks of `audit` in the caller's own flow run. Cancelling that run stops them."""
    with cancel_scope(current_scope()), progress_scope():
        body: Callable[..., AuditResult] = inspect.unwrap(audit.fn)
        return result_or_raise(body, **job.keywords)
