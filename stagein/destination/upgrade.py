"""Brings a destination of format 1 to format 2, whose state no search for data finds.

Every step is a rename that can be repeated, and readers accept either name of each file. So an
upgrade may be killed anywhere, and a destination that nobody can write stays readable as it is.
What jobs read, the catalogs and a first part's view, stays for as long as one holds the data.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagein.destination import journal, work
from stagein.destination.content import as_read
from stagein.destination.displaced import displaced_name, displaced_path
from stagein.destination.durable import (
    disk_errors,
    flush,
    link_or_copy,
    make_folders,
    make_folders_like,
    remove_tree,
    temporary_in,
)
from stagein.destination.hidden import location
from stagein.destination.hold import if_not_held
from stagein.destination.layout import (
    CATALOG_ENDING,
    CATALOG_FOLDER,
    FORMAT,
    FORMER_NAMES,
    DamagedState,
    Destination,
    is_of_format_1,
)
from stagein.destination.lock import Lease, locked
from stagein.destination.merging import merge_trees
from stagein.destination.originals import list_originals_of_format_1
from stagein.destination.previous import drop_previous
from stagein.destination.receipt import read_marks, read_receipt, rewriting_records, write_marks
from stagein.destination.records import EntryList, read_records
from stagein.spool import Spool
from stagein.tree import bottom_up, walk

_FORMER_CATALOGS = "*.parquet"
_REPORTS = {f"report.{form}": f"report-{form}" for form in ("html", "md", "json")}


@contextmanager
def writable(destination: Destination, *, if_free: bool = False) -> Iterator[Lease]:
    """Holds the lock of a destination that is in the present format, as `locked` does."""
    with locked(destination, if_free=if_free) as lease:
        with disk_errors(f"Cannot upgrade {destination.root}"):
            _upgrade(destination)
            if not destination.journal.exists():
                work.hide(destination)
        yield lease


def _upgrade(destination: Destination) -> None:
    with suppress(DamagedState):
        read_receipt(destination)  # raises for a later format, which must stay untouched
    if is_of_format_1(destination.journal):
        journal.replay(destination)
    if _has_former_names(destination):
        list_originals_of_format_1(destination)
        _hide_kept_version(destination)
        _rename_displaced_files(destination)
        (destination.work / "fetching1.json").unlink(missing_ok=True)
        for attempt in destination.work.glob("attempt-*"):  # no run can go on with these
            remove_tree(attempt, ignore_errors=True)
        _name_catalogs_anew(destination)
        _name_state_anew(destination)
    for note in destination.state.glob("holder-*.json"):  # a job's lock on it follows the rename
        with suppress(OSError):
            note.rename(note.with_suffix(""))
    for folder in (*destination.work.glob("done1-*"), *destination.work.glob("partial1-*")):
        _upgrade_work(folder)
    if destination.former_first.is_dir() or any(destination.catalog.glob(_FORMER_CATALOGS)):
        if not destination.records.exists():  # as in a folder that was only indexed
            _name_catalogs_anew(destination)
        with if_not_held(destination) as is_free:
            if is_free:
                _hide_first_indexes(destination)
                drop_what_jobs_had(destination)


def drop_what_jobs_had(destination: Destination) -> None:
    """Deletes what format 1 gave jobs to read. The caller keeps jobs out."""
    for file in destination.catalog.glob(_FORMER_CATALOGS):
        file.unlink()
    if destination.former_first.is_dir():
        remove_tree(destination.former_first)


def _hide_kept_version(destination: Destination) -> None:
    plain = destination.previous.with_name("previous-1")
    if (kept := destination.kept).root == destination.previous:
        _name_catalogs_anew(kept)
        drop_what_jobs_had(kept)
        _name_state_anew(kept)
        kept.root.rename(plain)
        flush(destination.state)
    if plain.is_dir():
        make_folders(destination.kept.root)
        merge_trees([plain], destination.kept.root)
        remove_tree(plain)
    elif not destination.kept.state.is_dir():  # its deletion was cut off
        drop_previous(destination)


def _rename_displaced_files(destination: Destination) -> None:
    top = destination.displaced
    for path, is_a_folder in Spool(bottom_up(top) if top.is_dir() else ()):
        if is_a_folder:
            with suppress(OSError):
                (top / path).rmdir()
        elif displaced_name(path) != path:
            target = destination.root / displaced_path(destination.root, path)
            make_folders_like(target.parent, (top / path).parent, top)
            (top / path).rename(target)


def _hide_first_indexes(destination: Destination) -> None:
    """Keeps what a first part's view had besides links: its indexes and its catalogs."""
    view = destination.former_first
    for path, child in walk(view) if view.is_dir() else ():
        target = Path(location(destination.first, _present_path(path)))
        if child.is_file(follow_symlinks=False) and not target.exists():
            make_folders(target.parent)
            link_or_copy(view / path, target)
            flush(target.parent)


def _upgrade_work(folder: Path) -> None:
    """For an item that is finished or can be resumed, whose folder's name has the format."""
    for former in ("records.jsonl", "checkpoint.json"):
        with suppress(FileNotFoundError):
            (folder / former).rename((folder / former).with_suffix(""))
    for record in work.records_in(folder):  # a repair may have left a reused file's rot here
        for entry in (entry for entry in record.entries() if entry.kind == "file"):
            if not as_read(record.root, entry):
                (record.root / entry.path).unlink(missing_ok=True)
    remove_tree(
        renamed := folder.with_name(folder.name.replace("1-", f"{FORMAT}-", 1)), ignore_errors=True
    )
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
