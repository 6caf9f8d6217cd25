"""The flow `stage`: plan, a task for each item, catalog, publish."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial

from prefect import flow

from stagein.errors import result_or_raise
from stagein.orchestration.flows import FLOW_OPTIONS, dest_on_node, hiding_secrets
from stagein.orchestration.reporting import reporting_sync
from stagein.orchestration.tasks import errors_as_states, run_all
from stagein.progress import progress_scope
from stagein.runtime.cancellation import cancel_scope, current_scope
from stagein.staging.first import first_then_rest
from stagein.staging.job import Job
from stagein.staging.sync import SyncResult, SyncRun
from stagein.tasks import stage as tasks


@hiding_secrets
@flow(name="stage", flow_run_name=dest_on_node, **FLOW_OPTIONS)
@errors_as_states
def stage(
    source: str,
    dest: str,
    mirrors: Sequence[str] = (),
    node: str | None = None,
    only: Sequence[str] = (),
    force: bool = False,
    prune: bool = False,
    overwrite: bool = False,
    replace: bool = False,
    allow_older: bool = False,
    keep_compressed: bool = False,
    mutable: Sequence[str] = (),
    min_free: int | str = 0,
    limit_rate: int | str | None = None,
    stall_timeout: float = 30,
    retry_for: float | str = 900,
    keep_mtimes: bool = False,
    requester_pays: bool = False,
    dask: str | None = None,
    no_manifest: bool = False,
    require_hashes: bool = False,
    extract: Sequence[str] = (),
    exclude: Sequence[str] = (),
    split: str | None = None,
    first: Sequence[str] = (),
    decompress: bool = False,
    wait: float | str = 0,
    drain: bool = False,
    keep_previous: bool = False,
    expect: str | None = None,
    verify: str | None = None,
    allow_damage: bool = False,
) -> SyncResult:
    """Stage a manifest's data into a folder, or bring that folder up to date.

    Args:
        source: A manifest or its folder: a path, or an s3://, https://, hf:// or fsspec URL.
        dest: The folder that will hold the data, on the machine that runs this flow.
        mirrors: Where the data is, if not beside the manifest; mirrors are tried in order.
        node: This node (default: the host name).
        only: Globs: only the items that match.
        force: Stage again, cached or not.
        prune: Delete the files that a version drops, in place of setting them aside.
        overwrite: Move someone else's file that is in the way to .stagein/displaced/.
        replace: Let another data set or a part take the place of what is staged, and delete the old
            files first if both do not fit.
        allow_older: Accept an older `created` from the same `host`.
        keep_compressed: Keep MDS shards compressed, in place of raw.
        mutable: Globs: files that jobs may change.
        min_free: Disk to leave free, such as 50G.
        limit_rate: Bytes a second over all connections, such as 200M.
        stall_timeout: Drop a connection that makes no progress for this long (default: 30).
        retry_for: Wait this long for a source that has answered and then goes down (default: 15m).
        keep_mtimes: Give a tarball's members the archive's times, not the time of staging.
        requester_pays: Accept the charges of a requester-pays S3 bucket.
        dask: Spread the items over the Dask cluster at this address, whose workers all see `dest`.
        no_manifest: Stage all that lies under `source`, which is a folder or a prefix.
        require_hashes: Refuse files that no hash of the source proves.
        extract: Globs: unpack the archives that match, each in its own folder.
        exclude: Globs: leave out the items that match.
        split: I/N: only the Ith of N shares of the shards, counted from 0.
        first: Globs: publish these items as soon as they have verified, before the rest.
        decompress: Decompress the MDS shards of a packed set, a folder or a list.
        wait: Wait this long for jobs that hold `dest`, such as 2h.
        drain: With `wait`: new jobs wait for the update, so that they cannot put it off.
        keep_previous: Keep what an update replaces or prunes, for `stagein rollback`.
        expect: Refuse to publish any other version.
        verify: `pieces` (default): by the source's piece digests if it has them, or else by every
            hash; `parts`: a join by its parts' hashes alone, on all cores; `all`: every hash and
            digest.
        allow_damage: Stage damaged shards, and pages or pointers in the data's place.
    """
    job = Job.from_keywords(**locals())
    with reporting_sync(job) as report:
        return report.conclude(first_then_rest(job, partial(_phases, report.flow_run_id)))


def _phases(flow_run_id: object, job: Job) -> SyncResult:
    with SyncRun(job, flow_run_id) as run:
        steps = tasks.plan(run)
        failures = run_all(tasks.for_step, run, steps)  # pull, join or extract
        run.require_complete(failures)
        if not run.is_up_to_date:
            tasks.catalog(run)
            tasks.publish(run)
        return run.result


def stage_in_flow(job: Job) -> SyncResult:
    """Runs the tasks of `stage` in the caller's own flow run. Cancelling that run stops them.

    What is known before the first byte is raised; a later failure is the result's `error`.
    """
    with cancel_scope(current_scope()), progress_scope():
        body: Callable[..., SyncResult] = inspect.unwrap(stage.fn)
        return result_or_raise(body, **job.keywords)
