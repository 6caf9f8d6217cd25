"""A destination that is whole stays whole when a sync asks for only a part of it."""

import logging
from collections.abc import Set
from dataclasses import replace
from itertools import chain

from stagein.destination.inventory import Inventory
from stagein.destination.part import Part
from stagein.destination.readiness import is_intact
from stagein.destination.receipt import read_receipt
from stagein.destination.records import Record
from stagein.errors import UsageError, bullets
from stagein.model import Manifest
from stagein.sources import Source
from stagein.spool import Keys, Spool, Subset, sorted_spool
from stagein.staging.in_place import require_no_part_in_place
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan, is_up_to_date, make_plan
from stagein.staging.selection import named_items
from stagein.units import counted

_log = logging.getLogger(__name__)


def plan_keeping_whole(job: Job, whole: Manifest, source: Source, inventory: Inventory) -> Plan:
    """`make_plan`, but for the whole if that is staged and --only or --exclude would narrow it.

    It never fetches a changed item that was not asked for, and never mixes two versions.
    """
    options, receipt = job.options, read_receipt(job.destination)
    part = Part.of(options.only, options.exclude, options.split)
    is_whole = receipt and receipt.origin.part == Part(split=part.split)
    if not (is_whole and (part.only or part.exclude)) or options.replace:
        plan = make_plan(job, whole, source, inventory)
        if plan.origin.part:
            require_no_part_in_place(job, whole, plan.manifest, plan.sources.read)
        return plan

    asked = Keys(item.path for item in named_items(whole, options))
    plan = make_plan(job.with_options(only=(), exclude=(), force=False), whole, source, inventory)
    if options.force:
        plan = _forcing(plan, asked)
    staged = Keys(r.header.identity for r in plan.published if r.header.role == "data")
    changed = Keys(item.path for item in plan.manifest.items if item.identity not in staged)
    pending = Spool(todo.item.path for todo in plan.pending)
    is_elsewhere = changed and asked.isdisjoint(chain(changed, pending))
    if is_elsewhere and (kept := idle_plan(job, plan, asked)):
        _log.warning(
            "The source has changed, but not in this part, so %s keeps its version. "
            "A sync of the whole updates it.",
            job.destination.root,
        )
        return kept
    if beyond := sorted_spool(path for path in pending if path in changed and path not in asked):
        raise UsageError(
            f"{job.destination.root} is whole, and the source has changed in "
            f"{counted(len(beyond), 'item')} outside {replace(part, split=None).flags}. "
            "Staging that part alone would mix two versions. Sync the whole, stage the part "
            "in another folder, or add --replace to have it take the whole's place. Changed are:"
            + bullets(beyond)
        )
    return plan


def _forcing(plan: Plan, paths: Set[str]) -> Plan:
    present, pending = Spool[Record](), Spool[Pending]()
    for (item, record), (_, todo) in zip(plan.with_records(), plan.with_pending(), strict=True):
        if record and item.path not in paths:
            present.append(record)
        else:
            pending.append(todo or Pending(item))
    return replace(plan, present=present, pending=pending)


def idle_plan(job: Job, plan: Plan, asked: Set[str]) -> Plan | None:
    """The plan that leaves everything as it is, or None if that is not ready."""
    assert plan.receipt
    origin, items = plan.receipt.origin, plan.manifest.items
    chosen = Subset.where(items, lambda item: item.path in asked)
    kept = replace(
        plan,
        manifest=replace(plan.manifest, items=chosen, source_digest=None),
        origin=origin,
        unselected=Keys(chain((i.path for i in items), (r.header.item for r in plan.published))),
        present=Subset.where(
            plan.published, lambda r: r.header.role == "data" and is_intact(r, {}, origin.mutable)
        ),
        pending=Spool(),
    )
    return kept if is_up_to_date(job, kept) else None
