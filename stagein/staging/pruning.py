"""A guard for --prune: a source that has no path in common with DEST is most likely a slip."""

from collections.abc import Collection, Iterable

from stagein.confirmation import confirm
from stagein.destination.records import Record
from stagein.paths import printable
from stagein.staging.job import Job
from stagein.staging.plan import Plan
from stagein.units import counted, format_size


def is_judged_early(job: Job, plan: Plan) -> bool:
    """A tarball's paths show only once it is unpacked, but --replace deletes before that."""
    return job.options.replace or not any(todo.item.verb == "extract" for todo in plan.pending)


def confirm_unless_related(job: Job, plan: Plan, finished: Iterable[Record] | None = None) -> None:
    """Judges by the `finished` records of the new version, or else by its items' names."""
    old = [record for record in plan.published if record.header.role == "data"]
    names = {item.path for item in plan.manifest.items} if finished is None else set()
    staged = {record.header.item for record in old}
    if not old or staged & names or staged & plan.unselected:
        return
    records = plan.present if finished is None else finished
    if _has_any(old, names.union(entry.path for r in records for entry in r.entries())):
        return
    files, size = (sum(getattr(r.header, key) for r in old) for key in ("files", "size"))
    confirm(
        f"{job.shown_source} has no path in common with {printable(str(job.destination.root))}, "
        f"so --prune deletes all that is staged there: {counted(files, 'file')}, "
        f"{format_size(size)}."
    )


def _has_any(records: Iterable[Record], paths: Collection[str]) -> bool:
    entries = (entry for record in records for entry in record.entries())
    return any(entry.path in paths and entry.kind != "folder" for entry in entries)
