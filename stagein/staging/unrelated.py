"""A guard against a slip: a source that has no path in common with what DEST holds."""

import os
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import islice

from stagein.confirmation import confirm
from stagein.destination.records import Record
from stagein.errors import UsageError
from stagein.model import FileEntry
from stagein.paths import printable
from stagein.spool import MOST_IN_MEMORY, Keys, Subset
from stagein.staging.job import Job
from stagein.staging.plan import Plan, staged_origin
from stagein.units import counted, format_size


def is_judged_early(job: Job, plan: Plan) -> bool:
    """A tarball's paths show only once it is unpacked, but --replace deletes before that."""
    return job.options.replace or not any(todo.item.verb == "extract" for todo in plan.pending)


def require_related(job: Job, plan: Plan, finished: Sequence[Record] | None = None) -> None:
    """Judges by the `finished` records of the new version, or else by its items' names.

    Another SOURCE needs --replace. With --prune, a person is asked even about the same one.
    """
    is_other = not job.options.replace and is_other_source(job, plan)
    if not (is_other or job.options.prune):
        return
    old = Subset.where(plan.published, lambda record: record.header.role == "data")
    names = plan.named if finished is None else Keys()
    if not old or any(r.header.item in names or r.header.item in plan.unselected for r in old):
        return
    records = plan.present if finished is None else finished
    if _has_any(old, names) or _have_a_file_in_common(old, records):
        return
    files, size = (sum(getattr(r.header, key) for r in old) for key in ("files", "size"))
    slip = f"{job.shown_source} has no path in common with {printable(str(job.destination.root))}"
    staged = f"{counted(files, 'file')}, {format_size(size)}"
    if is_other and (last := staged_origin(job, plan.receipt, plan.origin)):
        raise UsageError(
            f"{slip}, which holds {staged} from {last.source}. Choose another "
            "destination, or add --replace to have this data set take that one's place."
        )
    confirm(f"{slip}, so --prune deletes all that is staged there: {staged}.")


def is_other_source(job: Job, plan: Plan) -> bool:
    """A manifest and its folder are one source, and so are two copies of one manifest."""
    old, new = staged_origin(job, plan.receipt, plan.origin), plan.origin
    if not old:
        return False
    one, other = old.source.rstrip("/"), new.source.rstrip("/")
    is_in_folder = one == os.path.dirname(other) or other == os.path.dirname(one)
    is_same = one == other or (is_in_folder and (old.kind, old.host) == (new.kind, new.host))
    return not (is_same or old.manifest_digest == new.manifest_digest)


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
