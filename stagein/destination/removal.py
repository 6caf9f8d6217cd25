"""Deleting what stagein wrote in a destination, and nothing else.

The receipt goes first and the records last. So a removal that is cut off leaves a destination that
is not ready, and whose files the next removal or sync still knows. It needs no free disk.
"""

import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from stagein.destination import journal
from stagein.destination.access import Access
from stagein.destination.aside import discard_aside
from stagein.destination.disk_space import bytes_freed_by, bytes_under
from stagein.destination.displaced import is_edited
from stagein.destination.durable import disk_errors, flush, flush_file_system, remove_tree
from stagein.destination.first_view import drop_first_part
from stagein.destination.hold import require_no_holder, without_holders
from stagein.destination.inventory import Inventory
from stagein.destination.layout import Destination
from stagein.destination.lock import locked
from stagein.destination.originals import list_originals_of_format_1, read_originals
from stagein.destination.previous import drop_previous, kept_bytes
from stagein.destination.receipt import added_indexes
from stagein.destination.records import Record, Records
from stagein.model import STATE_FOLDER
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.spool import Keys, Spool
from stagein.tree import has_no_link, is_folder, lstat, walk

_UNDONE = "nothing is removed"
_OF_PACK = "pack-"  # in the state folder of a destination that is a packed source too


@dataclass
class Removal:
    """What was deleted, or would be."""

    path: Path
    was_staged: bool = False  # whether stagein had written anything there
    files: int = 0
    bytes_freed: int = 0  # with unfinished work, a kept version and the catalogs
    left: dict[str, str] = field(default_factory=dict)  # from each path that stays to why


def preview_removal(destination: Destination) -> Removal:
    """Changes nothing, and needs no right to write. It does not look for holders."""
    removal, gone = Removal(destination.root, os.path.isdir(destination.state)), Spool[str]()
    if removal.was_staged:
        with disk_errors(destination.root), _records_of(destination) as records:
            _take_files(destination, records, removal, gone.append)
            removal.bytes_freed += sum(map(_bytes_at, _state_of(destination)))
            _list_the_rest(destination, removal, Keys(gone))
    return removal


def remove(destination: Destination, if_free: bool = False) -> Removal:
    """Raises Held under a job, and with `if_free` also in place of waiting for another run."""
    root = destination.root
    if not os.path.isdir(destination.state):
        return Removal(root)
    removal = Removal(root, was_staged=True)
    with disk_errors(f"Cannot remove {root}"):
        require_no_holder(destination, _UNDONE)  # an update that waits for the job has the lock
        with (
            locked(destination, if_free=if_free, to_delete=True) as lease,
            without_holders(destination, _UNDONE),
        ):
            journal.replay(destination)
            list_originals_of_format_1(destination)
            drop_first_part(destination)
            with _records_of(destination) as records:
                _delete_data(destination, records, removal, lease.confirm)
            _delete_state(destination, removal)
            _list_the_rest(destination, removal, ())
    for folder in (destination.state, root):
        with suppress(OSError):
            folder.rmdir()
    return removal


def remove_previous(destination: Destination, if_free: bool = False, dry_run: bool = False) -> int:
    """Deletes only the kept version and what was set aside. Returns the bytes that they took."""
    if dry_run or not (is_folder(destination.previous) or is_folder(destination.aside)):
        return kept_bytes(destination)
    with (
        locked(destination, if_free=if_free, to_delete=True),
        disk_errors(f"Cannot remove {destination.previous}"),
    ):
        journal.replay(destination)
        size = kept_bytes(destination)
        discard_aside(destination)
        drop_previous(destination)
    return size


@contextmanager
def _records_of(destination: Destination) -> Iterator[Iterable[Record]]:
    """They can be read more than once."""
    if destination.records.exists() or not destination.catalog.exists():
        yield (
            Records(destination.records, destination.root) if destination.records.is_file() else ()
        )
        return
    with TemporaryDirectory() as scratch:  # a purge took them, so the catalog has to tell
        yield Inventory(destination, (), Path(scratch)).published({})[0]


def _delete_data(
    destination: Destination,
    records: Iterable[Record],
    removal: Removal,
    confirm: Callable[[], None],
) -> None:
    root, access = destination.root, Access(destination.root)
    for entry in (entry for record in records for entry in record.entries()):
        access.require_removable(entry.path)

    def delete(path: str) -> None:
        confirm()
        os.unlink(f"{root}/{path}")

    destination.receipt.unlink(missing_ok=True)
    flush(destination.state)
    _take_files(destination, records, removal, delete)
    for folder in _folders_of(records):
        if has_no_link(root / folder):
            with suppress(OSError):
                os.rmdir(root / folder)
    flush_file_system(root)


def _folders_of(records: Iterable[Record]) -> Iterator[str]:
    """Each folder after the last entries that lie in it, and maybe earlier too.

    So no list of them is kept, which might be too long for memory, and would need free disk.
    """
    entries = (entry for record in records for entry in record.entries())
    named = (e.path if e.kind == "folder" else os.path.dirname(e.path) for e in entries)
    for latest, following in pairwise(chain((name for name, _ in groupby(named)), [""])):
        folder = latest
        while folder and not f"{following}/".startswith(f"{folder}/"):
            yield folder
            folder = os.path.dirname(folder)


def _take_files(
    destination: Destination,
    records: Iterable[Record],
    removal: Removal,
    take: Callable[[str], None],
) -> None:
    """Calls `take` for each file that is still as stagein wrote it, and notes the others."""
    root, is_inside = destination.root, lru_cache(1024)(has_no_link)
    originals = read_originals(destination)

    def unchanged() -> Iterator[str]:
        for entry in (entry for record in records for entry in record.entries()):
            raise_if_cancelled()
            is_data = entry.kind != "folder" and not entry.path.startswith(f"{STATE_FOLDER}/")
            if not (is_data and is_inside(os.path.dirname(f"{root}/{entry.path}"))):
                continue
            if not lstat(root / entry.path) or is_folder(root / entry.path):
                continue
            if entry.path in originals:
                removal.left[entry.path] = "the source's own file"
            elif is_edited(root, entry):
                removal.left[entry.path] = "changed since it was staged"
            else:
                yield entry.path
        yield from added_indexes(destination)

    for path in unchanged():
        removal.files += 1
        removal.bytes_freed += bytes_freed_by(os.lstat(f"{root}/{path}"))
        take(path)


def _state_of(destination: Destination) -> list[Path]:
    """In the order of their deletion: the locks go last, and the records just before."""
    last = [destination.records, destination.originals]
    last += [destination.hold, destination.owner, destination.lock]
    found = (path for path in destination.state.iterdir() if not _stays(destination, path))
    return sorted(found, key=lambda path: last.index(path) if path in last else -1)


def _stays(destination: Destination, path: Path) -> bool:
    return path == destination.displaced or path.name.startswith(_OF_PACK)


def _delete_state(destination: Destination, removal: Removal) -> None:
    for path in _state_of(destination):
        removal.bytes_freed += _bytes_at(path)
        if is_folder(path):
            remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def _bytes_at(path: Path) -> int:
    if is_folder(path):
        return bytes_under(path)
    return bytes_freed_by(found) if (found := lstat(path)) else 0


def _list_the_rest(destination: Destination, removal: Removal, gone: Container[str]) -> None:
    def is_data(path: str) -> bool:
        return os.path.basename(path) != STATE_FOLDER

    for path, child in walk(destination.root, is_data, guard=lambda _: suppress(OSError)):
        if not (child.is_dir(follow_symlinks=False) or path in gone):
            removal.left.setdefault(path, "not written by stagein")
    if lstat(destination.displaced):
        removal.left[f"{STATE_FOLDER}/{destination.displaced.name}"] = "moved aside by an update"
    removal.left = dict(sorted(removal.left.items()))
