"""What a sync adds, replaces and deletes, and why."""

from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from stagein.destination.ownership import unmodified
from stagein.destination.readiness import record_problems
from stagein.destination.receipt import read_marks
from stagein.model import BY_ALL, Untar
from stagein.spool import Index, Keys
from stagein.staging.job import Job
from stagein.staging.plan import Plan
from stagein.staging.proofs import is_proven_in_segments


class Change(NamedTuple):
    action: Literal["add", "replace", "delete"]
    path: str  # of an item, or for `delete` of a file
    reason: str
    size: int | None


def fetches(job: Job, plan: Plan) -> Iterator[Change]:
    """One for each item that is to be staged."""
    staged = Index(plan.published, lambda r: None if r.header.role == "derived" else r.header.item)
    marks = read_marks(job.destination)
    for item in (todo.item for todo in plan.pending):
        if (record := staged.get(item.path)) is None:
            yield Change("add", item.path, "new", item.size)
            continue
        if record.header.identity != item.identity:
            reason = "changed at the source"
        elif found := next(record_problems(record, marks), None):
            reason = found.problem if found.path == item.path else f"{found.path}: {found.problem}"
        elif job.options.verify == BY_ALL and is_proven_in_segments(record):
            reason = "not yet proven by its whole hash"
        else:
            reason = "forced" if job.options.force else "the source cannot show it unchanged"
        yield Change("replace", item.path, reason, item.size)


def leftovers(job: Job, plan: Plan) -> Iterator[Change]:
    """The files that --prune deletes, apart from those that a tarball's new version has dropped."""
    files = cache(
        lambda: Keys(item.path for item in plan.manifest.items if not isinstance(item.sink, Untar))
    )
    present = cache(lambda: Keys(record.header.identity for record in plan.present))
    for record in plan.published:
        item, role = record.header.item, record.header.role
        stays = item in plan.named and (role == "data" or record.header.identity in present())
        if role != "derived" and not stays and item not in plan.unselected:
            for entry in unmodified(job.destination.root, record.entries()):
                if entry.kind != "folder" and entry.path not in files():
                    yield Change("delete", entry.path, "no longer in the manifest", entry.size)
