"""A sync that has nothing to do, told without a plan.

A sync that ends with all in place leaves a note: which source it read, with which options, and
which receipt that gave. While those are the same, only the files can differ, which `check` sees.
A manifest that is one file is known by its bytes, without being parsed; any other by its items.
"""

import hashlib
import json
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from stagein.destination.durable import NoAccess, disk_errors, write_atomically
from stagein.destination.hold import make_holdable
from stagein.destination.layout import DamagedState, encode_state, read_state
from stagein.destination.lock import read_locked
from stagein.destination.readiness import is_as_recorded, is_version
from stagein.destination.receipt import Receipt, read_receipt
from stagein.destination.upgrade import writable
from stagein.errors import DestinationError, Held
from stagein.manifests.locate import is_unchanged
from stagein.model import Manifest
from stagein.options import Role
from stagein.progress import current_progress
from stagein.sources import redact
from stagein.staging.job import Job
from stagein.staging.plan import Plan
from stagein.staging.staged_source import original_of
from stagein.staging.steps import MOST_SINGLE_STEPS


class Idle(NamedTuple):
    receipt: Receipt
    items: int
    unproven: int  # files


def with_source_digest(manifest: Manifest) -> Manifest:
    """Gives a long manifest the digest of its items, if the source need not be asked about any."""
    if manifest.source_digest or len(manifest.items) <= MOST_SINGLE_STEPS:
        return manifest
    facts = [manifest.kind, manifest.host, manifest.created, manifest.wants_indexes]
    if original := original_of(manifest):  # its indexes are copied too, and are no items
        facts += original.origin.manifest_digest, original.version
    digest = hashlib.sha256(repr([*facts, manifest.fitted_indexes]).encode())
    for item in manifest.items:
        is_listed = all(part.is_listed and part.tag for part in item.objects)
        if item.shard or not (item.is_hashed or is_listed):
            return manifest
        digest.update(item.identity.encode())
    return replace(manifest, source_digest=(None, digest.hexdigest()))


def idle_state(job: Job, manifest: Manifest | None = None) -> Idle | None:
    """None if only a plan can tell. Ask before the source is read, and then with its manifest."""
    destination, options = job.destination, job.options
    note = None if options.force else _read_note(job)
    if not note or (note["bytes"] is None) == (manifest is None):
        return None
    if manifest and manifest.source_digest != (None, note["sha256"]):
        return None
    with ExitStack() as stack, disk_errors(destination.root), suppress(DamagedState):
        try:
            # A manifest grows stale during a wait, after which the plan reads it again.
            stack.enter_context(writable(destination, if_free=manifest is not None))
        except Held:
            return None
        except NoAccess:
            stack.enter_context(read_locked(destination))
        if destination.journal.exists() or destination.work.exists():
            return None
        current_progress().start("plan")
        receipt = read_receipt(destination)
        if not receipt or note["for"] != _digest_of(job, receipt) or note != _read_note(job):
            return None
        if options.expect is not None and not is_version(options.expect, receipt.version):
            return None
        file_digest = note["bytes"], note["sha256"]
        if not (manifest or is_unchanged(job.source, options.read_policy(), file_digest)):
            return None
        if not is_as_recorded(destination, receipt):
            return None
        make_holdable(destination)
        return Idle(receipt, note["items"], note["unproven"])
    return None


def is_worth_a_note(job: Job, plan: Plan) -> bool:
    """A short manifest is not: it is planned at once, and a flow shows each item as Cached."""
    is_long = len(plan.manifest.items) > MOST_SINGLE_STEPS
    # With --decompress a shard must be there even if it is mutable, which `check` does not ask.
    is_plain = not (plan.origin.is_first or job.options.decompress)
    return is_long and is_plain and plan.manifest.source_digest is not None


def leave_note(job: Job, manifest: Manifest, idle: Idle) -> None:
    """For a destination that now holds all that the job asks for. The caller holds the lock."""
    assert manifest.source_digest
    note = {"for": _digest_of(job, idle.receipt), "items": idle.items, "unproven": idle.unproven}
    note["bytes"], note["sha256"] = manifest.source_digest
    if note != _read_note(job):
        with suppress(OSError):  # it only saves time
            write_atomically(_note_file(job), encode_state(note))


def _note_file(job: Job) -> Path:
    return job.destination.state / "idle"


def _read_note(job: Job) -> dict[str, Any] | None:
    with suppress(OSError, DestinationError):
        note = read_state(_note_file(job))
        if note and note.keys() == {"for", "items", "unproven", "bytes", "sha256"}:
            return note
    return None


def _digest_of(job: Job, receipt: Receipt) -> str:
    options = job.options.with_roles(Role.CONTENT, Role.ACCESS)
    options["mirrors"] = [redact(url) for url in job.mirrors]
    publish = asdict(receipt.origin), receipt.version, receipt.published_at
    return hashlib.sha256(json.dumps([job.shown_source, options, publish]).encode()).hexdigest()
