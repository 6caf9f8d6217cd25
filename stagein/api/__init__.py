"""The commands as functions. `import stagein` offers them, and the command line calls them.

Options are keywords, named as the command's are with `_` for `-`; `--from` is `mirrors`.
A result has the keys of the command's JSON as attributes. A call that may take long also has
`cancel`, an event that stops it, and `progress`, a function that is told how far it has come.
"""

import dataclasses
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from stagein.destination import readiness
from stagein.destination.activity import why_not_staged
from stagein.destination.demand import Demand
from stagein.destination.durable import disk_errors
from stagein.destination.hold import require_no_holder, take_hold
from stagein.destination.holders import held_here
from stagein.destination.last_use import record_use
from stagein.destination.layout import Destination
from stagein.destination.readiness import Problem, Readiness
from stagein.destination.waiting import Wait, must_wait_for_update
from stagein.errors import Cancelled, Held, NotReady, UsageError
from stagein.runtime.cancellation import cancelled_by, poll

if TYPE_CHECKING:  # each function imports what it needs, so that `check` starts at once
    from stagein.api.keywords import (
        AuditKeywords,
        ControlKeywords,
        Globs,
        PackKeywords,
        Size,
        SyncKeywords,
        Watcher,
    )
    from stagein.api.results import IndexResult
    from stagein.auditing import AuditResult
    from stagein.describe import Description
    from stagein.destination.history import HistoryEntry
    from stagein.destination.removal import Removal
    from stagein.destination.rollback import Rollback
    from stagein.destination.usage import Usage
    from stagein.packing import PackResult
    from stagein.staging.preview import Preview
    from stagein.staging.sync import SyncResult

Location = str | os.PathLike[str]
_POLL_SECONDS = 0.5
_log = logging.getLogger(__name__)


def sync(source: Location, dest: Location, **keywords: "Unpack[SyncKeywords]") -> "SyncResult":
    """Stages a manifest's data into `dest`, or brings it up to date.

    Raises a StageinError if nothing was published. If that came after planning, its `result` has
    the run's counts.
    """
    from stagein.flows.launch import sync_with_prefect
    from stagein.staging import sync as core
    from stagein.staging.job import Job

    with _controlled(keywords) as options:
        no_prefect = options.pop("no_prefect", False)
        job = Job.from_keywords(source, dest, **options)
        if no_prefect and job.options.dask is not None:
            raise UsageError("`dask` needs Prefect. Leave it out, or `no_prefect`.")
        result = core.sync(job) if no_prefect else sync_with_prefect(job)
    if result.error:
        raise result.error
    return result


def plan(
    source: Location, dest: Location | None = None, **keywords: "Unpack[SyncKeywords]"
) -> "Preview":
    """Says what `sync` would do, and changes nothing. Without `dest`, only the manifest is read."""
    from stagein.staging.preview import preview_of

    with _controlled(keywords) as options:
        options.pop("no_prefect", None)
        seen = preview_of(os.fspath(source), None if dest is None else os.fspath(dest), options)
        return dataclasses.replace(seen, changes=list(seen.changes))


def audit(dest: Location, **keywords: "Unpack[AuditKeywords]") -> "AuditResult":
    """Reads every byte of `dest` again. Damage is no error: the result is then false.

    `report` is a file or a list of files to write the report to.
    """
    from stagein.auditing import AuditJob, report, sequence

    with _controlled(keywords) as options:
        no_prefect = options.pop("no_prefect", False)
        files = report.report_files(options.pop("report", ()))
        job = AuditJob.from_keywords(dest, **options)
        if not job.repair and (job.options or job.source):
            raise UsageError("An audit reads no source. Add --repair, or leave its options out.")
        if no_prefect:
            result = sequence.audit(job)
        else:
            from stagein.flows.launch import audit_with_prefect

            result = audit_with_prefect(job)
    return report.deliver(result, files)


def pack(folder: Location, out: Location, **keywords: "Unpack[PackKeywords]") -> "PackResult":
    """Writes `folder` to `out` as a source that `sync` stages, or brings `out` up to date.

    `tarred` is --tar, and an empty list there is --no-tar.
    """
    from stagein import packing
    from stagein.progress import current_progress

    with _controlled(keywords) as options:
        return packing.pack(os.fspath(folder), os.fspath(out), current_progress(), **options)


def index(
    folder: Location,
    *,
    overwrite: bool = False,
    cancel: threading.Event | None = None,
    progress: "Watcher" = None,
) -> "IndexResult":
    """Checks, indexes and catalogs the shards in `folder`. A damaged one raises DataError."""
    from stagein.api.results import IndexResult
    from stagein.api.watching import watched
    from stagein.staging import indexing

    with cancelled_by(cancel), watched(progress):
        indexed, written = indexing.index(folder, overwrite)
    return IndexResult(indexed.shards, indexed.samples, indexed.warnings, written)


def manifest(
    source: Location,
    output: Location,
    *,
    exclude: "Globs" = (),
    limit_rate: "Size | None" = None,
    force: bool = False,
    overwrite: bool = False,
    allow_damage: bool = False,
    requester_pays: bool = False,
    cancel: threading.Event | None = None,
    progress: "Watcher" = None,
) -> "Description":
    """Writes a transfer manifest to `output` for the data under `source`. Nothing is copied."""
    from stagein.api.watching import watched
    from stagein.describe import describe
    from stagein.staging.job import SyncOptions, source_url

    options = SyncOptions.from_keywords(
        exclude=exclude,
        limit_rate=limit_rate,
        allow_damage=allow_damage,
        requester_pays=requester_pays,
    )
    with cancelled_by(cancel), watched(progress):
        return describe(
            source_url(source),
            os.fspath(output),
            dataclasses.replace(options.read_policy(), limit_rate=options.limit_rate),
            exclude=options.exclude,
            force=force,
            overwrite=overwrite,
        )


def datasets(root: Location) -> list["Usage"]:
    """The data sets under a folder, as `stagein list` shows them."""
    from stagein.destination.usage import destinations_under, usage_of

    folder = Destination.at(root).root
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Give a folder.") from None
    return [usage_of(destination) for destination in destinations_under(folder)]


def remove(dest: Location, *, dry_run: bool = False, previous: bool = False) -> "Removal":
    """Deletes what stagein wrote in `dest`, or only the kept `previous` version.

    Raises Held under a job. In a dry run, its `result` says what would be removed.
    """
    from stagein.destination import removal

    destination = Destination.at(dest)
    if previous:
        size = removal.remove_previous(destination, dry_run=dry_run)
        return removal.Removal(destination.root, bool(size), bytes_freed=size)
    if not dry_run:
        return removal.remove(destination)
    seen = removal.preview_removal(destination)
    try:
        with disk_errors(destination.root):
            if seen.was_staged:
                require_no_holder(destination, "it cannot be removed now")
    except Held as error:
        error.result = seen
        raise
    return seen


def rollback(
    dest: Location,
    *,
    wait: float = 0,
    drain: bool = False,
    overwrite: bool = False,
    cancel: threading.Event | None = None,
) -> "Rollback":
    """Brings back the version that `keep_previous` has kept. Raises NotReady if it cannot."""
    from stagein.destination.rollback import roll_back

    if drain and not wait:
        raise UsageError("--drain needs --wait, which says how long jobs may be kept waiting.")
    with cancelled_by(cancel):
        return roll_back(Destination.at(dest), Wait(wait, drain), overwrite)


def history(dest: Location) -> list["HistoryEntry"]:
    """The versions that `dest` has held, oldest first. Raises NotReady if it has held none."""
    from stagein.destination.history import read_history

    destination = Destination.at(dest)
    with disk_errors(destination.root):
        if entries := read_history(destination):
            return entries
    raise NotReady(f"{destination.root} has no history: {why_not_staged(destination)}.")


def check(
    dest: Location,
    *,
    wait: float = 0,
    expect: str | None = None,
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    split: str | None = None,
    exact: bool = False,
    cancel: threading.Event | None = None,
) -> Readiness:
    """Says whether `dest` is ready, waiting up to `wait` seconds for that. If not, it is false."""
    destination = Destination.at(dest)
    with cancelled_by(cancel):
        return _await_ready(
            lambda: readiness.check(
                destination, only, expect, exclude=exclude, split=split, exact=exact
            ),
            wait,
        )


@contextmanager
def hold(
    dest: Location,
    *,
    wait: float = math.inf,
    expect: str | None = None,
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    split: str | None = None,
    exact: bool = False,
    cancel: threading.Event | None = None,
) -> Iterator[Readiness]:
    """Waits until `dest` is ready, and keeps any update from being published inside the block.

    Raises NotReady after `wait` seconds. With no limit, `exact` raises it at once for leftovers.
    `cancel` ends the wait, and does nothing to the block.
    """
    destination = Destination.at(dest)
    with cancelled_by(cancel):
        descriptor, [found] = acquire_hold(
            [(destination, expect)], wait, only=only, exclude=exclude, split=split, exact=exact
        )
    held_here.append(destination)
    try:
        yield found
    finally:
        held_here.remove(destination)
        record_use(destination)
        os.close(descriptor)


@contextmanager
def _controlled(keywords: "ControlKeywords") -> Iterator[dict[str, Any]]:
    """Applies `cancel` and `progress` to the work inside, and yields the other keywords."""
    from stagein.api.watching import watched

    others: dict[str, Any] = dict(keywords)
    with cancelled_by(others.pop("cancel", None)), watched(others.pop("progress", None)):
        yield others


def acquire_hold(
    wanted: Sequence[tuple[Destination, str | None]], wait: float, **options: Any
) -> tuple[int, list[Readiness]]:
    """A descriptor that holds the ready data sets until it is closed, and what `check` found.

    Each comes with the version to expect. While it waits for one, it holds none: else it would
    keep their updates waiting, and the jobs behind those.
    """
    held: list[tuple[int, list[Readiness]]] = []
    awaited: dict[Path, tuple[Destination, str | None]] = {}  # those that were not ready

    def look(destination: Destination, expect: str | None) -> Readiness:
        if found := readiness.check(destination, expect=expect, **options):
            awaited.pop(destination.root, None)
        else:
            if math.isinf(wait) and all(p.problem == readiness.LEFT_OVER for p in found.problems):
                raise found.as_error()  # they stay until someone syncs, which may be never
            awaited[destination.root] = destination, expect
            if failure := demands[destination.root].ask():
                found.problems[:] = [Problem(".", f"its node could not stage it: {failure}")]
                raise found.as_error()
        return found

    def try_to_hold() -> Readiness:
        for destination, _ in wanted:
            if must_wait_for_update(destination):
                return readiness.drained(destination)
        for each in list(awaited.values()):
            if not (found := look(*each)):
                return found
        with ExitStack() as unless_ready:
            if (descriptor := take_hold(*(destination for destination, _ in wanted))) is not None:
                unless_ready.callback(os.close, descriptor)
            seen = [look(*each) for each in wanted]
            found = min(seen, key=bool)
            if found and descriptor is None:
                found.problems.append(Problem(".", "an update is being published"))
            elif found and descriptor is not None:
                unless_ready.pop_all()
                held.append((descriptor, seen))
            return found

    with ExitStack() as stack:  # a node evicts nothing that a job waits for
        demands = {one.root: stack.enter_context(closing(Demand(one))) for one, _ in wanted}
        if not (found := _await_ready(try_to_hold, wait)):
            raise found.as_error()
    record_use(*(destination for destination, _ in wanted))
    return held[0]


def _await_ready(look: Callable[[], Readiness], seconds: float) -> Readiness:
    """Logs why it waits at once, and again when that changes by more than a count of bytes."""
    said = None
    try:
        for _ in poll(_POLL_SECONDS, seconds):
            if found := look():
                break
            reason = found.problems[0].text
            if more := len(found.problems) - 1:
                reason += f", and {more:,} more"
            gist = re.sub(r"[\d.,]+ (bytes|[kMGT]?B)", "", reason)
            if seconds and gist != said:
                _log.info("Waiting for %s to be ready: %s", found.dest, reason)
            said = gist
    except Cancelled:
        raise Cancelled("Stopped waiting.") from None
    return found
