"""The work area. Each attempt writes a folder of its own, and commits it by one rename.

While the destination holds a version, the attempts' trees are hidden. A first stage writes plain
ones, whose folders can be published whole.
"""

import os
import secrets
import shutil
import threading
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stagein.destination.durable import (
    flush,
    flush_tree,
    link_or_copy,
    make_folders,
    remove_temporaries,
    remove_tree,
)
from stagein.destination.hidden import HIDDEN, PLAIN, location, spelled_in, tree_in
from stagein.destination.layout import FORMAT, DamagedState, Destination, read_state
from stagein.destination.merging import merge_trees
from stagein.destination.records import EntryList, Record, RecordHeader, read_records
from stagein.errors import DestinationError
from stagein.model import FileEntry
from stagein.paths import from_the_top
from stagein.tree import is_folder, lstat, walk

_DONE = f"done{FORMAT}-"
_PARTIAL = f"partial{FORMAT}-"
_REMEMBERED_FOLDERS = 10_000
RECORDS, _NOTES, _PIECES = "records", "notes", "pieces"
_MEMBERS, _CHECKPOINT = "members", "checkpoint"


class Attempt:
    def __init__(self, work: Path, resumes: str | None = None) -> None:
        """With an identity in `resumes`, it goes on from that item's last attempt."""
        self.resumable = resumes is not None
        name = f"{_PARTIAL}{resumes}" if resumes else f"attempt-{secrets.token_hex(8)}"
        self.folder = work / name
        has_version = Destination(work.parents[1]).receipt.exists()
        self.data = self.folder / HIDDEN if has_version else tree_in(self.folder)  # stands for DEST
        self.notes = self.folder / _NOTES
        self.piece_log = self.folder / _PIECES
        self.member_log, self.checkpoint = self.folder / _MEMBERS, self.folder / _CHECKPOINT
        for folder in (work, self.folder, self.data):  # never a destination that was removed
            folder.mkdir(exist_ok=True)
        self._records = (self.folder / RECORDS).open("wb")
        self._mutex = threading.Lock()
        self._folders: set[str] = set()
        self.recorded: list[str] = []  # identities

    def place_for(self, path: str) -> str:
        """Where the file `path` goes, with its folder made."""
        path = spelled_in(self.data, path)
        if (folder := path.rpartition("/")[0]) not in self._folders:
            for part in from_the_top(folder):
                (self.data / part).mkdir(exist_ok=True)
            if len(self._folders) > _REMEMBERED_FOLDERS:
                self._folders = set()
            self._folders.add(folder)
        return f"{self.data}/{path}"

    def link_from(self, tree: Path, entry: FileEntry) -> None:
        """Gives a file of another tree a second name here, or makes a folder with its mode."""
        there = Path(location(tree, entry.path))
        if entry.kind != "folder":
            link_or_copy(there, Path(self.place_for(entry.path)))
            return
        folder = self.place_for(f"{entry.path}/")
        if is_folder(there):
            shutil.copymode(there, folder)

    def record(self, header: RecordHeader, entries: EntryList) -> None:
        with self._mutex:
            entries.write_record(header, self._records)
            self.recorded.append(header.identity)

    def record_files(self, header: RecordHeader, files: Iterable[FileEntry]) -> None:
        with closing(EntryList(self.folder, files)) as entries:
            self.record(header, entries)

    def drop_checkpoint(self) -> None:
        with suppress(FileNotFoundError):
            self.checkpoint.unlink()
            flush(self.folder)

    def empty(self) -> None:
        self.drop_checkpoint()
        remove_tree(self.data)
        self.data.mkdir()

    def seal(self) -> list[Record]:
        """Ends the recording, for a tree that is published by this run or not at all."""
        self._records.close()
        return list(read_records(self.folder / RECORDS, self.data))

    def commit(self) -> Path:
        """Returns where its tree lies from now on."""
        self._records.close()
        flush_tree(self.folder)
        os.rename(self.folder, done := self.folder.with_name(f"{_DONE}{secrets.token_hex(8)}"))
        flush(self.folder.parent)
        return done / self.data.name

    def close(self) -> None:
        """Removes what is neither committed nor resumable."""
        with suppress(OSError):
            self._records.close()
        if not self.resumable:
            remove_tree(self.folder, ignore_errors=True)


def missing_work(destination: Destination) -> DestinationError:
    return DestinationError(
        f"Finished work is missing from {destination.work}. Something has removed or changed it, "
        "or a worker does not see the destination at this path. Run the same command again."
    )


def notes_of(record: Record, destination: Destination) -> Path | None:
    return None if record.root == destination.root else record.root.with_name(_NOTES)


def finished_folders(destination: Destination) -> list[Path]:
    return sorted(destination.work.glob(f"{_DONE}*"))


def records_in(folder: Path) -> list[Record]:
    """Those of a finished folder; none if it is damaged or gone."""
    with suppress(FileNotFoundError, DamagedState):
        return list(read_records(folder / RECORDS, tree_in(folder)))
    return []


def finished_records(destination: Destination) -> Iterator[Record]:
    return (record for folder in finished_folders(destination) for record in records_in(folder))


def partial_paths(destination: Destination, identity: str) -> tuple[Path, Path]:
    """The folder in which an unfinished file lies, and the log of its pieces."""
    folder = destination.work / f"{_PARTIAL}{identity}"
    return tree_in(folder), folder / _PIECES


def partial_bytes(destination: Destination, identity: str, path: str) -> int:
    """The disk that an unfinished file has claimed, or how far a tarball is unpacked."""
    data = partial_paths(destination, identity)[0]
    if os.path.exists(data.with_name(_MEMBERS)):
        offset = _checkpoint_in(data.parent).get("offset")
        return offset if isinstance(offset, int) else 0
    try:
        return os.stat(location(data, path)).st_size
    except OSError:
        return 0


def _checkpoint_in(folder: Path) -> dict[str, Any]:
    with suppress(DestinationError, OSError):
        return read_state(folder / _CHECKPOINT) or {}
    return {}


def folders_of(finished: Iterable[Record], resumable: Iterable[str]) -> set[str]:
    """The work folders of these records, and of these identities' unfinished files."""
    partial = {f"{_PARTIAL}{identity}" for identity in resumable}
    return partial | {record.root.parent.name for record in finished}


def folders_for(destination: Destination, items: Collection[str]) -> list[str]:
    """The work folders that hold nothing but these items, finished or not."""
    if not items:
        return []

    def holds_only_those(paths: Iterator[str]) -> bool:
        first = next(paths, None)
        return first is not None and first in items and all(path in items for path in paths)

    names = [
        folder.name
        for folder in finished_folders(destination)
        if holds_only_those(record.header.item for record in records_in(folder))
    ]
    return names + [
        data.parent.name
        for data in filter(is_folder, map(tree_in, destination.work.glob(f"{_PARTIAL}*")))
        if _checkpoint_in(data.parent).get("item", "") in items
        or holds_only_those(spelled_in(data, p) for p, child in walk(data) if child.is_file())
    ]


def tidy(destination: Destination, spared: Collection[str]) -> None:
    """Removes all work but the folders with these names."""
    make_folders(destination.work)
    for child in destination.work.iterdir():
        if child.name not in spared and child.is_dir():
            # A lost cluster worker may still be writing here; the next run removes what it leaves.
            remove_tree(child, ignore_errors=True)
        elif child.name not in spared:
            child.unlink(missing_ok=True)
    remove_temporaries(destination.state)


def hide(destination: Destination) -> None:
    """Hides the work that began before the destination had a version. The caller holds the lock."""
    has_version = destination.receipt.exists()
    for tree in list(destination.work.glob(f"*/{PLAIN}")):
        if has_version or tree.with_name(HIDDEN).exists():  # or else hiding it was cut off
            (hidden := tree.with_name(HIDDEN)).mkdir(exist_ok=True)
            merge_trees([tree], hidden)
            remove_tree(tree)


def drop_links_to(destination: Destination, paths: Collection[str]) -> None:
    """Deletes the work area's second names of these staged files, so that they are fetched."""
    staged = {
        p: found for p in paths if (found := lstat(destination.root / p)) and found.st_nlink > 1
    }
    for tree in map(tree_in, destination.work.glob("*/") if staged else ()):
        for path, found in staged.items():
            with suppress(OSError):
                file = location(tree, path)
                if os.path.samestat(os.lstat(file), found):
                    os.unlink(file)


def keep_only(destination: Destination, wanted: Iterable[Record]) -> list[Path]:
    """The trees that hold `wanted`, less the files of other items that were staged with them."""
    wanted_bytes = Counter[Path]()
    wanted_offsets = defaultdict[Path, "array[int]"](lambda: array("q"))
    for record in wanted:
        wanted_bytes[record.root] += record.stored_bytes
        wanted_offsets[record.root].append(record.list_offset)
    for tree, size in wanted_bytes.items():
        if size < (list_file := tree.with_name(RECORDS)).stat().st_size:  # rarely
            offsets = set(wanted_offsets[tree])
            for record in read_records(list_file, tree):
                for entry in record.entries() if record.list_offset not in offsets else ():
                    if entry.kind != "folder":
                        remove_with_empty_parents(tree, spelled_in(tree, entry.path))
    return list(wanted_bytes)


def remove_with_empty_parents(root: Path, path: str) -> None:
    (root / path).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(path).parents[:-1]:
            (root / parent).rmdir()


def clear_if_empty(destination: Destination) -> None:
    with suppress(OSError):
        destination.work.rmdir()
