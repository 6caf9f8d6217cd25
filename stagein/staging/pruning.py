"""A guard for --prune: a source that has no path in common with DEST is most likely a slip."""

from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import islice

from stagein.confirmation import confirm
from stagein.destination.records import Record
from stagein.model import FileEntry
from stagein.paths import printable
from stagein.spool import MOST_IN_MEMORY, Keys, Subset
from stagein.staging.job import Job
from stagein.staging.plan import Plan
from stagein.units import counted, format_size


def is_judged_early(job: Job, plan: Plan) -> bool:
    """A tarball's paths show only once it is unpacked, but --replace deletes before that."""
    return job.options.replace or not any(todo.item.verb == "extract" for todo in plan.pending)


def confirm_unless_related(job: Job, plan: Plan, finished: Sequence[Record] | None = None) -> None:
    """Judges by the `finished` records of the new version, or else by its items' names."""
    old = Subset.where(plan.published, lambda record: record.header.role == "data")
    names = plan.named if finished is None else Keys()
    if not old or any(r.header.item in names or r.header.item in plan.unselected for r in old):
        return
    records = plan.present if finished is None else finished
    if _has_any(old, names) or _have_a_file_in_common(old, records):
        return
    files, size = (sum(getattr(r.header, key) for r in old) for key in ("files", "size"))
    confirm(
        f"{job.shown_source} has no path in common with {printable(str(job.destination.root))}, "
        f"so --prune deletes all that is staged there: {counted(files, 'file')}, "
        f"{format_size(size)}."
    )


def _have_a_file_in_common(old: Iterable[Record], new: Iterable[Record]) -> bool:
    """The first few files of each nearly always tell, which spares a table of them all."""
    first = {entry.path for entry in islice(_entries(new), MOST_IN_MEMORY)}
    if _has_any(old, first, MOST_IN_MEMORY):
        return True
    return _has_any(old, Keys(entry.path for entry in _entries(new)))


def _has_any(records: Iterable[Record], paths: Set[str], most: int | None = None) -> bool:
    entries = islice(_entries(records), most) if paths else ()
    return any(entry.kind != "folder" and entry.path in paths for entry in entries)


def _entries(records: Iterable[Record]) -> Iterator[FileEntry]:
    return (entry for record in records for entry in record.entries())
