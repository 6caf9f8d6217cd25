"""Brings a destination of format 1 to format 2, whose state no search for data finds.

Every step is a rename that can be repeated, and readers accept either name of each file. So an
upgrade may be killed anywhere, and a destination that nobody can write stays readable as it is.
The catalogs keep their former names too for as long as a job holds the destination.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagein.destination import journal
from stagein.destination.durable import disk_errors, flush, link_or_copy, remove_tree, temporary_in
from stagein.destination.hold import if_not_held
from stagein.destination.layout import (
    CATALOG_ENDING,
    CATALOG_FOLDER,
    FORMAT,
    FORMER_NAMES,
    DamagedState,
    Destination,
)
from stagein.destination.lock import Lease, locked
from stagein.destination.receipt import read_marks, read_receipt, rewriting_records, write_marks
from stagein.destination.records import EntryList, read_records

_FORMER_CATALOGS = "*.parquet"
_REPORTS = {f"report.{form}": f"report-{form}" for form in ("html", "md", "json")}


@contextmanager
def writable(destination: Destination, *, if_free: bool = False) -> Iterator[Lease]:
    """Holds the lock of a destination that is in the present format, as `locked` does."""
    with locked(destination, if_free=if_free) as lease:
        with disk_errors(f"Cannot upgrade {destination.root}"):
            _upgrade(destination)
        yield lease


def _upgrade(destination: Destination) -> None:
    with suppress(DamagedState):
        read_receipt(destination)  # raises for a later format, which must stay untouched
    if destination.journal.suffix:
        journal.replay(destination)
    if _has_former_names(destination):
        kept = Destination(destination.previous)
        _name_catalogs_anew(kept)
        drop_what_jobs_had(kept)
        _name_state_anew(kept)
        _name_catalogs_anew(destination)
        _name_state_anew(destination)
    for folder in destination.work.glob("*1-*"):
        _upgrade_work(folder)
    if any(destination.catalog.glob(_FORMER_CATALOGS)):
        if not destination.records.exists():  # as in a folder that was only indexed
            _name_catalogs_anew(destination)
        with if_not_held(destination) as is_free:
            if is_free:
                drop_what_jobs_had(destination)


def drop_what_jobs_had(destination: Destination) -> None:
    """Deletes what format 1 gave jobs to read. The caller keeps jobs out."""
    for file in destination.catalog.glob(_FORMER_CATALOGS):
        file.unlink()


def _upgrade_work(folder: Path) -> None:
    """For an item that is finished or can be resumed, whose folder's name has the format."""
    kind, _, name = folder.name.partition("1-")
    if kind not in ("done", "partial"):
        return
    for former in ("records.jsonl", "checkpoint.json"):
        with suppress(FileNotFoundError):
            (folder / former).rename((folder / former).with_suffix(""))
    remove_tree(renamed := folder.with_name(f"{kind}{FORMAT}-{name}"), ignore_errors=True)
    folder.rename(renamed)


def _has_former_names(destination: Destination) -> bool:
    former = (*FORMER_NAMES.values(), *_REPORTS)
    return any(os.path.lexists(destination.state / name) for name in former)


def _name_state_anew(destination: Destination) -> None:
    state = destination.state
    if not state.is_dir():
        return
    for audit in destination.audits.glob(_FORMER_CATALOGS):
        audit.rename(audit.with_suffix(CATALOG_ENDING))
    (state / "idle.json").unlink(missing_ok=True)
    renamed = _REPORTS | {former: name for name, former in FORMER_NAMES.items()}
    for former in sorted(renamed, key=lambda name: renamed[name] == "receipt"):
        if os.path.lexists(state / former):
            os.rename(state / former, state / renamed[former])
    flush(state)


def _name_catalogs_anew(destination: Destination) -> None:
    """Gives each catalog its present name beside its former one, and has the records list that."""
    for file in destination.catalog.glob(_FORMER_CATALOGS):
        if not _is_same_file(file, renamed := file.with_suffix(CATALOG_ENDING)):
            with temporary_in(destination.state) as temporary:
                link_or_copy(file, temporary)
                flush(temporary)
                temporary.rename(renamed)
            flush(destination.catalog)
    try:
        marks = read_marks(destination)
        if any(map(_is_former_catalog, marks)):
            write_marks(destination, {_present_path(path): why for path, why in marks.items()})
        if destination.records.exists():
            _list_catalogs_anew(destination)
    except DamagedState:
        pass  # whoever needs that file reports it


def _list_catalogs_anew(destination: Destination) -> None:
    file, root = destination.records, destination.root
    derived = (record for record in read_records(file, root) if record.header.role == "derived")
    if not any(_is_former_catalog(e.path) for record in derived for e in record.entries()):
        return
    with rewriting_records(destination, file) as out:
        for record in read_records(file, root):
            if record.header.role != "derived":
                record.copy_to(out)
                continue
            entries = (e._replace(path=_present_path(e.path)) for e in record.entries())
            EntryList.write(record.header, entries, out, file.parent)


def _is_same_file(one: Path, other: Path) -> bool:
    """By size and mtime, since a file system without hard links has a copy."""
    if not other.exists():
        return False
    first, second = one.stat(), other.stat()
    return (first.st_size, first.st_mtime_ns) == (second.st_size, second.st_mtime_ns)


def _is_former_catalog(path: str) -> bool:
    return path.startswith(f"{CATALOG_FOLDER}/") and path.endswith(".parquet")


def _present_path(path: str) -> str:
    return path.removesuffix(".parquet") + CATALOG_ENDING if _is_former_catalog(path) else path
