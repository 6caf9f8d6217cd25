"""Stages items again through the usual sequence, but only ever to the version that is there."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from stagein.audit.job import AuditJob
from stagein.destination.publish import Version
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import Record, version_of
from stagein.errors import DataError, NotReady, SourceError
from stagein.manifests.locate import digest_of
from stagein.model import Manifest
from stagein.progress import Progress, Tally
from stagein.staging.executor import ThreadExecutor
from stagein.staging.job import DEFAULT_MUTABLE, Job, SyncOptions
from stagein.staging.run import open_run, read_manifest

T = TypeVar("T")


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
    )
    return Job(job.source or staged.source, job.destination.root, options)


def read_same_manifest(job: Job, receipt: Receipt, stop: threading.Event) -> Manifest:
    try:
        manifest = read_manifest(job, stop)
    except SourceError as error:
        advice = "If the source has moved, or its URL held a secret, give it with --source."
        raise (type(error))(f"{error} {advice}") from None
    _require_same(job, receipt, manifest.created, digest_of(manifest))
    return manifest


def restage(
    job: Job, receipt: Receipt, tally: Tally, progress: Progress, stop: threading.Event
) -> None:
    """The marks say which items. The indexes and catalogs are built anew in any case."""
    with open_run(job, progress, stop) as run:
        plan = run.plan
        if plan.receipt != receipt:
            raise NotReady(
                f"Another run published in {job.destination.root} during the repair. "
                "Run the same command again."
            )
        _require_same(job, receipt, plan.origin.created, plan.origin.manifest_digest)
        result = run.complete(_SameDataOnly(job, plan.published))
    tally.add(result.bytes_fetched)
    if result.error:
        raise result.error


class _SameDataOnly(ThreadExecutor):
    """Under a manifest without hashes, the data can change while the manifest does not."""

    def __init__(self, job: Job, published: Iterable[Record]) -> None:
        super().__init__()
        self._job = job
        self._staged = version_of(record for record in published if record.header.role == "data")

    def call(self, name: str, action: Callable[[], T]) -> T:
        outcome = action()
        if isinstance(outcome, Version) and version_of(outcome.records) != self._staged:
            raise _another_version(self._job, "its files differ from those that were staged")
        return outcome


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
