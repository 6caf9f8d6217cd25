"""Claims the disk that a plan needs, and with --replace makes that room."""

import logging
import os
from collections.abc import Iterator

from stagein.destination.disk_space import DiskSpace, free_bytes
from stagein.destination.hold import without_holders
from stagein.destination.ownership import unmodified
from stagein.destination.receipt import read_marks, write_marks
from stagein.errors import DestinationError
from stagein.model import FileEntry
from stagein.paths import matches
from stagein.staging.job import Job
from stagein.staging.plan import Plan
from stagein.units import format_size

_INODES_FOR_AN_ITEM = 2
_log = logging.getLogger(__name__)


def reserve_space(job: Job, plan: Plan, space: DiskSpace) -> None:
    needed, inodes = plan.disk_needed, _INODES_FOR_AN_ITEM * len(plan.pending)
    try:
        space.reserve(needed, inodes)
    except DestinationError:
        if not job.options.replace or any(todo.refusal for todo in plan.pending):
            raise
        gain = sum(entry.size for entry in _outdated(job, plan))
        if free_bytes(job.destination.root) + gain < needed + job.options.min_free:
            raise  # deleting would not be enough, so the old version stays whole
        _log.warning("Deleting %s of outdated files to make room.", format_size(gain))
        _delete_outdated(job, plan)
        space.reserve(needed, inodes)


def _outdated(job: Job, plan: Plan) -> Iterator[FileEntry]:
    """The old files of changed items; with --prune, of dropped items too."""
    changed = {todo.item.path for todo in plan.pending if not todo.adoptable}
    named = {item.path for item in plan.manifest.items} | plan.unselected
    for record in plan.published:
        item, role = record.header.item, record.header.role
        if role != "derived" and (item in changed or (job.options.prune and item not in named)):
            for entry in unmodified(record.root, record.entries()):
                if entry.kind == "file" and not matches(entry.path, job.options.mutable_globs):
                    yield entry


def _delete_outdated(job: Job, plan: Plan) -> None:
    destination = job.destination
    with without_holders(destination, "--replace may not delete its files"):
        write_marks(destination, read_marks(destination) | {".": "being replaced by an update"})
        for entry in _outdated(job, plan):
            os.unlink(destination.root / entry.path)
