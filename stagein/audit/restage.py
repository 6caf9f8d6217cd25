"""Stages items again through the usual sequence, but only ever to the version that is there."""

from dataclasses import replace

from stagein.audit.job import AuditJob
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import version_of
from stagein.errors import DataError, NotReady, SourceError
from stagein.manifests.locate import digest_of
from stagein.model import Manifest
from stagein.progress import Tally
from stagein.staging.job import DEFAULT_MUTABLE, Job, SyncOptions
from stagein.staging.sync import SyncRun, read_manifest


def staging_job(job: AuditJob, staged: Origin) -> Job:
    """The sync that made the receipt."""
    given = job.options or SyncOptions()
    options = replace(
        given,
        mirrors=given.mirrors or tuple(staged.mirrors),
        node=staged.node,
        only=tuple(staged.only),
        mutable=tuple(glob for glob in staged.mutable if glob not in DEFAULT_MUTABLE),
        keep_compressed=staged.keep_compressed,
        force=False,
        prune=False,
        replace=False,
        allow_older=False,
        dask=None,
    )
    return Job(job.source or staged.source, job.destination.root, options)


def read_same_manifest(job: Job, receipt: Receipt) -> Manifest:
    try:
        manifest = read_manifest(job)
    except SourceError as error:
        advice = "If the source has moved, or its URL held a secret, give it with --source."
        error.args = (f"{error} {advice}",)
        raise
    _require_same(job, receipt, manifest.created, digest_of(manifest))
    return manifest


def restage(job: Job, receipt: Receipt, tally: Tally) -> None:
    """Stages the items that are marked as damaged, and builds the indexes and catalogs anew."""
    with SyncRun(job) as run:
        steps, plan = run.retries.call("plan", run.prepare), run.plan
        if not receipt.is_same_publish(plan.receipt):
            raise NotReady(
                f"Another run published in {job.destination.root} during the repair. "
                "Run the same command again."
            )
        _require_same(job, receipt, plan.origin.created, plan.origin.manifest_digest)
        errors = run.transfer_all(steps)
        tally.add(run.tally.total)
        run.require_complete(errors)
        if not run.is_up_to_date:
            # Under a manifest without hashes, the data can change while the manifest does not.
            staged = version_of(record for record in plan.published if record.header.role == "data")
            if version_of(run.catalog().records) != staged:
                raise _another_version(job, "its files differ from those that were staged")
            run.publish()


def _require_same(job: Job, receipt: Receipt, created: str, digest: str) -> None:
    staged = receipt.origin
    if created != staged.created:
        raise _another_version(job, f"it was created {created}, and this one {staged.created}")
    if digest != staged.manifest_digest:
        raise _another_version(job, "its manifest names other data")


def _another_version(job: Job, difference: str) -> DataError:
    return DataError(
        f"{job.shown_source} now holds another version than {job.destination.root}: {difference}. "
        "Nothing of it was used. Update with `stagein sync`, or name a copy of the staged version "
        "with --source."
    )
