"""Which version a sync may publish: that of --expect, and not one that a rollback has left."""

import logging
from collections.abc import Iterable

from stagein.destination.history import (
    Abandoned,
    abandoned_version,
    fingerprint,
    staged_fingerprint,
)
from stagein.destination.readiness import is_version
from stagein.destination.records import Record, entry_digest, version_from
from stagein.errors import DataError, NotReady
from stagein.manifests.created import is_older
from stagein.manifests.version import known_version
from stagein.model import Copy, Decompress, FileEntry, Item, Manifest
from stagein.shards.files import STATED_KINDS
from stagein.staging.job import Job
from stagein.staging.plan import Plan, is_up_to_date
from stagein.staging.whole import idle_plan

_log = logging.getLogger(__name__)


def final_digests(item: Item) -> dict[str, str]:
    """The hashes that the manifest gives for the item's file, as it will lie on disk."""
    if isinstance(item.sink, Decompress):
        return dict(item.sink.digests)
    if isinstance(item.sink, Copy) and item.sha256:
        return {"sha256": item.sha256}
    return dict(item.objects[0].digests) if item.sink == Copy() and len(item.objects) == 1 else {}


def foreseen_version(manifest: Manifest, items: Iterable[tuple[Item, Record | None]]) -> str | None:
    """The version that `pack` stated, or that follows from the records or hashes of its items."""
    if manifest.kind in STATED_KINDS:  # their indexes count, and are made from the shards
        return None
    total = 0
    for item, record in items:
        if record:
            total += int(record.header.digest, 16)
        elif sha256 := final_digests(item).get("sha256"):
            total += entry_digest(FileEntry(item.path, "file", sha256=sha256))
        else:
            return known_version(manifest)
    return version_from(total)


def is_unconfirmed(job: Job, plan: Plan) -> bool:
    """Whether only the fetched data can show that it is the version of --expect."""
    return job.options.expect is not None and not foreseen_version(
        plan.manifest, plan.with_records()
    )


def allowed_plan(job: Job, plan: Plan) -> Plan:
    """`plan`, or after a rollback one that changes nothing. Raises for an unexpected version."""
    left = _left(job)
    if not left and job.options.expect is None:
        return plan
    version = foreseen_version(plan.manifest, plan.with_records())
    if plan.receipt and is_up_to_date(job, plan, read_only=True):
        version = plan.receipt.version
    elif left and (version == left.version or _offers_nothing_newer(job, plan, left)):
        return _staying(job, plan, left)
    if version:
        _require_expected(job, version)
    return plan


def may_publish(job: Job, plan: Plan, version: str) -> bool:
    """The same judgement once the version is certain. False if the destination stays as it is."""
    if (left := _left(job)) and version == left.version:
        _staying(job, plan, left)
        return False
    _require_expected(job, version)
    return True


def _left(job: Job) -> Abandoned | None:
    """The version that a rollback has left, unless this run asks for it."""
    left, options = abandoned_version(job.destination), job.options
    if not left or options.force or not job.destination.receipt.exists():
        return None
    return None if options.expect and is_version(options.expect, left.version) else left


def _offers_nothing_newer(job: Job, plan: Plan, left: Abandoned) -> bool:
    assert plan.receipt
    new, staged = plan.origin, plan.receipt.origin
    offered = fingerprint(new, (item.identity for item in plan.manifest.items))
    if offered == staged_fingerprint(staged, plan.published):
        return False  # the source has gone back too
    if offered == left.fingerprint:
        return True
    if new.manifest_digest == staged.manifest_digest:
        return False
    if new.manifest_digest == left.manifest_digest:  # a list of names outlives its data
        return new.part.flags != left.part
    is_earlier = new.host == left.host and is_older(new.created, than=left.created)
    return is_earlier and not (job.options.allow_older or job.options.expect)


def _staying(job: Job, plan: Plan, left: Abandoned) -> Plan:
    assert plan.receipt
    version, expect = plan.receipt.version, job.options.expect
    why = (
        f"{job.destination.root} was rolled back from version {left.version} to {version}, "
        "and the source has nothing newer."
    )
    override = f"To go to {left.version} again, add --expect {left.version}."
    if expect and not is_version(expect, version):
        raise DataError(f"{why} Neither is version {expect}, which is expected. {override}")
    if not plan.receipt.origin.part.covers(plan.origin.part):
        raise NotReady(f"{why} The part that is asked for is not staged in {version}. {override}")
    if not (unchanged := idle_plan(job, plan, set())):
        raise NotReady(
            f"{why} But {version} is damaged: mend it from a copy, with "
            f"`stagein audit --repair --source`. {override}"
        )
    _log.warning("%s So it stays at %s. %s", why, version, override)
    return unchanged


def _require_expected(job: Job, version: str) -> None:
    expect = job.options.expect
    if expect is not None and not is_version(expect, version):
        raise DataError(
            f"{job.shown_source} gives version {version}, but {expect} is expected, so "
            f"{job.destination.root} stays as it is. Name a source that has {expect}, or change "
            "--expect. A part, as with --only or --split, has a version of its own."
        )
