"""Files that have left the tree, kept out of sight in case the source or the part goes back.

Each publish that sets files aside adds one folder to `.stagein/aside/`, laid out like finished
work: records beside a hidden tree. They stay until the next update, or until their room is needed.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from stagein.destination import work
from stagein.destination.content import as_read
from stagein.destination.durable import remove_tree
from stagein.destination.hidden import location, tree_in
from stagein.destination.layout import DamagedState, Destination
from stagein.destination.readiness import entry_problem
from stagein.destination.receipt import read_marks
from stagein.destination.records import Record, Records
from stagein.errors import DestinationError
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
from stagein.spool import Spool
from stagein.tree import bottom_up


def records_aside(destination: Destination) -> Iterator[Record]:
    """Those of the items that were set aside, and of the kept version's that have left the tree."""
    for folder in _folders(destination):
        yield from filter(_is_all_there, _records_in(folder))
    with suppress(OSError, DestinationError):
        kept = destination.kept
        marks = read_marks(kept)
        for record in Records(kept.records, kept.root).having("data"):
            if _is_all_there(record) and not any(e.path in marks for e in record.entries()):
                yield record


def bring_back(destination: Destination, wanted: Iterable[Record]) -> bool:
    """Makes finished work of those records that lie aside. Tells whether there were any.

    No audit reads these files, so each is read here, and one that has rotted is deleted.
    """
    places = (destination.aside, destination.previous)
    records = Spool(
        record
        for record in (wanted if any(map(os.path.isdir, places)) else ())
        if record.root != destination.root and any(map(record.root.is_relative_to, places))
    )
    if not records:
        return False
    current_progress().start("verify", sum(record.header.size for record in records))
    with closing(work.Attempt(destination.work)) as attempt:
        for record, is_sound in zip(records, cpu_map(_drop_rot, records), strict=True):
            if is_sound:
                _link(record, attempt)
        attempt.commit()
    for record in records:
        if record.root.is_relative_to(destination.aside):
            _delete(record)
    return True


def discard_aside(destination: Destination, but: Collection[str] = (), new: str = "") -> int:
    """Deletes all `but` these items and the `new` folder. Returns the number of files."""
    count = 0
    for folder in (folder for folder in _folders(destination) if folder.name != new):
        if any(r.header.item in but and _is_all_there(r) for r in _records_in(folder)):
            count += sum(_delete(r) for r in _records_in(folder) if r.header.item not in but)
        else:
            found = bottom_up(tree_in(folder), guard=lambda _: suppress(OSError))
            count += sum(not is_folder for _, is_folder in found)
            remove_tree(folder, ignore_errors=True)
    with suppress(OSError):
        destination.aside.rmdir()
    return count


def _folders(destination: Destination) -> list[Path]:
    return sorted(destination.aside.glob("*"))


def _records_in(folder: Path) -> Iterator[Record]:
    with suppress(FileNotFoundError, DamagedState):
        yield from Records(folder / work.RECORDS, tree_in(folder))


def _is_all_there(record: Record) -> bool:
    files = (entry for entry in record.entries() if entry.kind != "folder")
    return bool(record.header.identity) and not any(entry_problem(record.root, e) for e in files)


def _drop_rot(record: Record) -> bool:
    """Whether there was none."""
    for entry in record.entries():
        if entry.kind == "file" and not as_read(record.root, entry):
            Path(location(record.root, entry.path)).unlink(missing_ok=True)
            return False
    return True


def _link(record: Record, attempt: work.Attempt) -> None:
    for entry in record.entries():
        attempt.link_from(record.root, entry)
    attempt.record_files(record.header._replace(role="data"), record.entries())


def _delete(record: Record) -> int:
    count = 0
    for entry in record.entries():
        if entry.kind != "folder":
            with suppress(FileNotFoundError):
                os.unlink(location(record.root, entry.path))
                count += 1
    return count
