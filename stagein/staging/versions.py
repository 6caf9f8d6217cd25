"""Which version a sync may publish: that of --expect, and not one that a rollback has left."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stagein.destination.history import (
    Abandoned,
    abandoned_version,
    fingerprint,
    staged_fingerprint,
)
from stagein.destination.readiness import is_version
from stagein.destination.receipt import FORM_OPTIONS
from stagein.destination.records import Record, entry_digest, version_from
from stagein.errors import DataError, NotReady, SourceError, UsageError
from stagein.manifest_kinds import traits_of
from stagein.manifests.created import is_older
from stagein.manifests.version import known_version
from stagein.model import Copy, Decompress, FileEntry, Item, Manifest
from stagein.staging.job import Job
from stagein.staging.plan import Plan, is_up_to_date
from stagein.staging.unrelated import is_other_source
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
    if traits_of(manifest.kind).states_shards:  # their indexes count, and are made from the shards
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


def allowed_plan(job: Job, plan: Plan, plan_for: Callable[[Job], Plan]) -> Plan:
    """`plan`, or after a rollback one that changes nothing. Raises for an unexpected version.

    `plan_for` plans the same source with other options.
    """
    left = _left(job)
    if not left and job.options.expect is None:
        return plan
    version = foreseen_version(plan.manifest, plan.with_records())
    if plan.receipt and is_up_to_date(job, plan, read_only=True):
        version = plan.receipt.version
    elif left and (version == left.version or _offers_nothing_newer(job, plan, left, plan_for)):
        return _staying(job, plan, left)
    if version:
        _require_expected(job, version)
    return plan


def may_publish(job: Job, plan: Plan, version: str) -> bool:
    """The same judgement once the version is certain. False if the destination stays as it is."""
    if (left := _left(job)) and version == left.version:
        _staying(job, plan, left)
        return False
    if not plan.origin.is_first:  # a part goes first only once the whole's version is confirmed
        _require_expected(job, version)
    return True


def _left(job: Job) -> Abandoned | None:
    """The version that a rollback has left, unless this run asks for it."""
    left, options = abandoned_version(job.destination), job.options
    return None if left and options.expect and is_version(options.expect, left.version) else left


def _offers_nothing_newer(
    job: Job, plan: Plan, left: Abandoned, plan_for: Callable[[Job], Plan]
) -> bool:
    """Versions can be compared only within one selection, so it judges by the one that was left."""
    staged = plan.receipt.origin if plan.receipt else None
    if staged and _fingerprint_of(plan) == staged_fingerprint(staged, plan.published):
        return False  # it offers just what is staged
    expect = job.options.expect
    names_another = expect and not is_version(expect, _staged_version(plan))  # it is checked later
    if plan.origin.whole_version == (left.whole_version or left.version):
        return not names_another  # however it has been packed since
    selection = left.selection or (staged or plan.origin).selection
    if is_other_source(job, plan):  # which has its own way to be read
        selection = selection | {"no_manifest": job.options.no_manifest}
    if plan.origin.selection != selection:
        if names_another:
            return False
        try:
            plan = plan_for(_selecting(job, selection))
        except (UsageError, SourceError) as error:
            if error.is_transient:
                raise
            return False  # the source no longer has what those options name
        if (version := foreseen_version(plan.manifest, plan.with_records())) == left.version:
            return True
        is_alike = plan.origin.manifest_digest == left.manifest_digest
        if is_alike and not version and not all(item.is_hashed for item in plan.manifest.items):
            return True  # the same names and sizes, so only a download could tell
    new = plan.origin
    if _fingerprint_of(plan) == left.fingerprint:
        return True
    if staged and new.manifest_digest == staged.manifest_digest:
        return False  # the source has gone back too, or a list of names has outlived its data
    if new.manifest_digest == left.manifest_digest and new.part.flags != left.part:
        return True  # format 1 kept no selection by which to judge
    is_earlier = new.host == left.host and is_older(new.created, than=left.created)
    return is_earlier and not (job.options.allow_older or job.options.expect)


def _fingerprint_of(plan: Plan) -> str:
    return fingerprint(plan.origin, (item.identity for item in plan.manifest.items))


def _staged_version(plan: Plan) -> str:
    return plan.receipt.version if plan.receipt else ""


def _selecting(job: Job, selection: Mapping[str, Any]) -> Job:
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in selection.items()}
    options |= {"mirrors": ()} if selection.get("no_manifest") else {}
    return job.with_options(**options, first=(), force=False, require_hashes=False)


def _staying(job: Job, plan: Plan, left: Abandoned) -> Plan:
    root, version, expect = job.destination.root, _staged_version(plan), job.options.expect
    change = f"{left.version} to {version}" if version else left.version
    why = f"{root} was rolled back from version {change}, and the source has nothing newer."
    override = f"To go to {left.version} again, add --expect {left.version}."
    if not plan.receipt:
        raise NotReady(f"{why} But its receipt is gone: sync it from a copy. {override}")
    if expect and not is_version(expect, version):
        raise DataError(f"{why} Neither is version {expect}, which is expected. {override}")
    staged, asked = plan.receipt.origin, plan.origin
    is_same_form = all(staged.selection[key] == asked.selection[key] for key in FORM_OPTIONS)
    if not (staged.part.covers(asked.part) and is_same_form):
        raise NotReady(
            f"{why} These options ask for other files than {version} has. Sync with the former "
            "options first, or add --expect with the version that these give at the source."
        )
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
