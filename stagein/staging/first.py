"""--first: one run that publishes some items, and then another that adds the rest."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from stagein.destination.inventory import Inventory
from stagein.destination.part import Part
from stagein.errors import RotFound, StageinError, UsageError, bullets
from stagein.model import Manifest
from stagein.paths import printable
from stagein.sources import Source
from stagein.spool import Keys, Spool, Subset
from stagein.staging.job import Job, SyncOptions
from stagein.staging.plan import Plan, make_plan
from stagein.staging.selection import is_named

if TYPE_CHECKING:
    from stagein.staging.sync import SyncResult

_log = logging.getLogger(__name__)


def require_first_items(whole: Manifest, options: SyncOptions) -> None:
    """Raises for a --first that cannot be meant."""
    for glob in options.first:
        named = Subset.where(whole.items, partial(is_named, globs=[glob]))
        if not named:
            raise UsageError(
                f"--first {glob!r} matches no item. It chooses whole items, which here are:"
                + bullets(item.path for item in whole.items)
            )
        if beyond := Spool(i.path for i in named if options.only and not is_named(i, options.only)):
            raise UsageError(
                f"--first {glob!r} matches items that --only leaves out. Narrow it:"
                + bullets(beyond)
            )


def first_part_of(job: Job, plan: Plan, source: Source, inventory: Inventory) -> Plan:
    """The plan of the first run, or `plan` itself if there is to be only one."""
    first, items = job.options.first, plan.manifest.items
    if not first or not plan.pending or (plan.receipt and plan.receipt.origin.is_first):
        return plan
    if plan.published or os.path.exists(job.destination.receipt):
        _log.info(
            "Nothing goes first: %s keeps its version until all of the update has verified.",
            job.destination.root,
        )
        return plan
    globs = tuple(glob for glob in first if any(is_named(item, [glob]) for item in items))
    if not globs:
        _log.warning("Nothing goes first: --first matches no item of this part.")
    if not globs or all(is_named(item, globs) for item in items):
        return plan
    # From the items that are chosen already, so that no share moves.
    chosen = replace(plan.manifest, wants_indexes=True)
    part = make_plan(
        job.with_options(only=globs, exclude=(), split=None), chosen, source, inventory
    )
    origin = replace(plan.origin, only=list(Part.of(first).only), is_first=True)
    unselected = Keys(chain(part.unselected, plan.unselected))
    return replace(part, origin=origin, unselected=unselected, sources=plan.sources)


def first_then_rest(job: Job, run: Callable[[Job], "SyncResult"]) -> "SyncResult":
    """Calls `run`, and once more if that has published a first part. The counts are of both."""
    run = partial(_past_rot, run)
    first = run(job)
    if not (first.receipt and first.receipt.origin.is_first and job.options.first):
        return first
    _log.info(
        "The first part is ready, as version %s. `stagein hold %s %s -- CMD` runs a job on it.",
        first.version,
        shlex.quote(str(job.destination.root)),
        first.receipt.origin.part.flags,
    )
    try:
        return _together(first, run(job.with_options(force=False)))
    except StageinError as error:
        error.result = error.result and _together(first, error.result)
        raise


def _past_rot(run: Callable[[Job], "SyncResult"], job: Job) -> "SyncResult":
    """Begins again after a run has met rot on this disk, and so fetches that file."""
    met, fetched = set[str](), 0
    while True:
        try:
            done = run(job)
            return replace(done, bytes_fetched=done.bytes_fetched + fetched)
        except RotFound as rot:
            if rot.path in met:
                raise
            met.add(rot.path)
            fetched += rot.result.bytes_fetched if rot.result else 0
            _log.info("%s has rotted on this disk, and is fetched again.", printable(rot.path))


def _together(first: "SyncResult", rest: "SyncResult") -> "SyncResult":
    return replace(
        rest,
        staged=first.staged + rest.staged,
        cached=max(0, rest.cached - first.staged),
        bytes_fetched=first.bytes_fetched + rest.bytes_fetched,
        peers=Counter(first.peers) + Counter(rest.peers),
        seconds=first.seconds + rest.seconds,
        displaced=[*first.displaced, *rest.displaced],
        changes=(),  # it is a first stage, and no update
    )
