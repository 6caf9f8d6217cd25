"""What becomes of the published files that the next version lacks. They all leave the tree.

the source's own file      stays where it is, and is no longer stagein's
edited by someone          moves to displaced/
with --keep-previous       moves to the kept version
with --prune, or an index  is deleted
any other                  is set aside
"""

import logging
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from stagein.destination import work
from stagein.destination.displaced import displaced_path, is_edited
from stagein.destination.hidden import HIDDEN, location, spelled_in
from stagein.destination.journal import Clearing
from stagein.destination.layout import Destination
from stagein.destination.ownership import Ownership
from stagein.destination.previous import Keeper
from stagein.destination.readiness import MODIFIED, entry_problem
from stagein.destination.records import EntryList, Record
from stagein.errors import bullets
from stagein.model import FileEntry
from stagein.paths import from_the_top, printable
from stagein.spool import Keys, Spool, sorted_spool
from stagein.tree import has_no_link, lstat, walk

_log = logging.getLogger(__name__)


@dataclass
class Departures:
    """Adds those steps to a publish. `staged` is the tree that arrives with the next receipt."""

    _destination: Destination
    _staged: Destination
    _owners: Ownership
    _keeper: Keeper
    _clear: Clearing
    _originals: Set[str]
    _marks: Mapping[str, str]
    displaced: list[str] = field(default_factory=list)
    batch: str = field(default_factory=lambda: secrets.token_hex(8))  # its folder in aside/

    def __post_init__(self) -> None:
        self._root = self._destination.root
        self._emptied, self._last_emptied = Spool[str](), ""
        self._staying = Spool[str]()

    def delete(self, entries: Iterable[FileEntry]) -> int:
        """Returns the number of files that go."""
        count = 0
        for entry in self._leaving(entries):
            count += 1
            if not self._keeper.keep(entry.path):
                self._clear(("remove", entry.path))
        return count

    def set_aside(self, record: Record, entries: Iterable[FileEntry]) -> int:
        """For those `entries` of a record that go. Returns the number of files set aside."""
        tree, files = self._destination.aside / self.batch / HIDDEN, 0
        with closing(EntryList(self._destination.work)) as moved:
            for entry in self._leaving(entries):
                target = location(tree, entry.path).removeprefix(f"{self._root}/")
                if self._keeper.keep(entry.path):
                    continue
                if entry.path in self._marks:
                    self._clear(("remove", entry.path))
                else:
                    self._clear(("move", entry.path, target))
                    moved.add(entry)
                    files += 1
            if files:
                (folder := self._staged.aside / self.batch).mkdir(parents=True, exist_ok=True)
                with (folder / work.RECORDS).open("ab") as out:
                    if files == record.header.files:  # whole, so it can be a cache hit again
                        record.copy_to(out)
                    else:
                        moved.write_record(record.header._replace(identity=""), out)
        return files

    def name_originals(self) -> None:
        if self._staying:
            _log.warning(
                "These are no part of the new version. They stay in %s, where a job's search finds "
                "them, since they are a source's own files:%s",
                self._root,
                bullets(map(printable, self._staying)),
            )

    def remove_folders(self, in_the_way: Iterable[str], arriving: Sequence[Path]) -> None:
        """Those folders, and the ones that the files leave empty unless new files arrive there."""
        self._emptied.extend(in_the_way)
        new_folders = Keys(_folders_in(arriving if self._emptied else ()))
        for folder, _ in groupby(reversed(sorted_spool(self._emptied))):
            owner = self._owners.of(folder)
            is_needed = owner and (owner.kept or owner.superseded)
            if not (is_needed or folder in new_folders):
                self._clear(("rmdir", folder))

    def _leaving(self, entries: Iterable[FileEntry]) -> Iterator[FileEntry]:
        """The files that are still as stagein wrote them. It displaces the edited ones."""
        for folder, group in groupby(entries, lambda entry: entry.path.rpartition("/")[0]):
            if not has_no_link(self._root / folder):  # behind a link lies someone's copy
                continue
            self._may_be_emptied(folder)
            for entry in group:
                if entry.kind == "folder":
                    self._may_be_emptied(entry.path)
                elif entry.path in self._originals:
                    self._staying.extend([entry.path] if lstat(self._root / entry.path) else ())
                elif not (problem := entry_problem(self._root, entry)):
                    yield entry
                elif is_edited(self._root, entry):
                    self._clear(("move", entry.path, displaced_path(self._root, entry.path)))
                    self.displaced.append(entry.path)
                elif problem == MODIFIED:  # it was only touched
                    yield entry

    def _may_be_emptied(self, folder: str) -> None:
        if folder and folder != self._last_emptied:
            self._emptied.extend(from_the_top(folder))
            self._last_emptied = folder


def _folders_in(trees: Iterable[Path]) -> Iterator[str]:
    for tree in trees:
        folders = (path for path, child in walk(tree) if child.is_dir(follow_symlinks=False))
        yield from (spelled_in(tree, path) for path in folders)
