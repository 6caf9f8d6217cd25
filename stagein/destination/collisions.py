"""Decides, before anything is published, about each path that is both new and present."""

import filecmp
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stagein.destination.access import Access
from stagein.destination.journal import Clearing
from stagein.destination.layout import Destination
from stagein.destination.ownership import Owner, Ownership
from stagein.destination.readiness import entry_problem
from stagein.errors import DataError, DestinationError, bullets
from stagein.hashing import sha256_of
from stagein.model import STATE_FOLDER
from stagein.paths import matches
from stagein.tree import is_folder, lstat, walk

_MOST_SHOWN = 5


class InTheWay(DestinationError):
    pass


def in_the_way(root: Path, paths: Iterable[str]) -> InTheWay:
    shown = (
        f"{path} (a link to {os.readlink(root / path)})" if (root / path).is_symlink() else path
        for path in paths
    )
    return InTheWay(
        f"Files are in the way in {root}: stagein did not write them, or a purge took its records. "
        f"Move them, or add --overwrite to have them moved to {STATE_FOLDER}/displaced/:"
        + bullets(shown, _MOST_SHOWN)
    )


def displaced_path(root: Path, path: str) -> str:
    """A free place in `.stagein/displaced/` for what is moved out of the way."""
    folder = Destination(root).displaced
    parents = (folder / parent for parent in Path(path).parents[:-1])
    if lstat(folder / path) or any(lstat(each) and not is_folder(each) for each in parents):
        folder /= str(time.time_ns())
    return str((folder / path).relative_to(root))


@dataclass
class Collisions:
    _root: Path
    _owners: Ownership
    _clear: Clearing
    _mutable: Sequence[str]
    _was_mutable: Sequence[str]  # in the last version, so jobs may have changed those files too
    _indexes: Collection[str]  # stagein's own, though no record lists them
    _on_replace: Callable[[str], object] = lambda path: None  # a new file is renamed over this one

    def __post_init__(self) -> None:
        self.access = Access(self._root)
        self._foreign: list[str] = []
        self._edited: list[str] = []  # jobs' versions of mutable files, which must give way

    def foresee(
        self, folders: Iterable[str], files: Iterable[str]
    ) -> tuple[list[str], dict[str, bool]]:
        """Judges paths that are not fetched yet, as `resolve` will.

        Returns what is sure to be in the way, and the plain files that are there, each with
        whether it is foreign, so that its content will decide.
        """

        @cache
        def is_there(folder: str) -> bool:
            if folder and not is_there(folder.rpartition("/")[0]):
                return False
            if self.access.require_folder(folder):
                return True
            if lstat(self._root / folder):
                self._collide(folder, None)
            return False

        for folder in folders:
            is_there(folder)
        present = {}
        for path in files:
            if is_there(path.rpartition("/")[0]) and (found := lstat(f"{self._root}/{path}")):
                self.access.require_removable(path)
                if stat.S_ISDIR(found.st_mode):
                    self._collide(path, self._root / path)
                    continue
                is_foreign = not (self._may_go(path) or matches(path, self._mutable))
                if stat.S_ISREG(found.st_mode):
                    present[path] = is_foreign
                elif is_foreign:
                    self._foreign.append(path)
        return self._foreign, present

    def resolve(self, trees: Sequence[Path], overwrite: bool) -> list[str]:
        """Returns the paths that will be displaced."""
        self._visit("", [str(tree) for tree in trees], exists=True)
        if self._foreign and not overwrite:
            raise in_the_way(self._root, self._foreign)
        for path in (displaced := self._foreign + self._edited):
            self._clear(("move", path, displaced_path(self._root, path)))
        return displaced

    def _visit(self, folder: str, trees: list[str], exists: bool) -> None:
        """`trees` all have `folder`; `exists` says whether the destination has it too."""
        if exists:
            self.access.require_folder(folder)
        for name, holders in _children(folder, trees):
            path = f"{folder}/{name}" if folder else name
            brings_folder = all(has_folder for _, has_folder in holders)
            if len(holders) > 1 and not brings_folder:
                raise _written_twice(path)
            merges = exists and brings_folder and is_folder(self._root / path)
            if exists and lstat(self._root / path):
                if not merges:
                    self._collide(path, None if brings_folder else Path(holders[0][0], path))
                self._owners.supersede(path)
            if merges or len(holders) > 1:
                self._visit(path, [tree for tree, _ in holders], exists=merges)

    def _collide(self, path: str, new_file: Path | None) -> None:
        """Decides about what is at `path`. `new_file` is None where a folder arrives."""
        self.access.require_removable(path)
        if new_file and not is_folder(self._root / path):
            if path.startswith(f"{STATE_FOLDER}/") or self._file_meets_file(path, new_file):
                self._on_replace(path)
            return
        inside = walk(self._root / path) if new_file else ()
        paths = [path, *(f"{path}/{inner}" for inner, _ in inside)]
        self.access.require_folder(path)  # a folder can be moved only with the right to write it
        if all(map(self._may_go, paths)):
            for each in reversed(paths):
                self.access.require_removable(each)
                self._clear(("rmdir" if is_folder(self._root / each) else "remove", each))
        else:
            self._foreign.append(path)
        for each in paths:
            self._owners.supersede(each)

    def _file_meets_file(self, path: str, new_file: Path) -> bool:
        """Returns whether the new file simply takes the other's place."""
        ours, owner = self._may_go(path), self._owners.of(path)
        is_mutable = matches(path, self._mutable)
        if is_mutable or (owner and matches(path, self._was_mutable)):
            is_changed = owner is None or entry_problem(self._root, owner.entry)
            if not is_changed or _same_content(self._root / path, new_file):
                return True
            if owner and _is_as_recorded(self._root / path, owner):  # it was only touched
                return True
            # A job's version stands, unless the source has changed that file too.
            if is_mutable and (owner is None or _is_as_recorded(new_file, owner)):
                new_file.unlink()
            else:
                self._edited.append(path)
        elif ours or _same_content(self._root / path, new_file):
            return True
        else:
            self._foreign.append(path)
        return False

    def _may_go(self, path: str) -> bool:
        """Whether it is stagein's own, and the next version can do without it."""
        owner = self._owners.of(path)
        if owner and owner.kept:
            raise _written_twice(path)
        if is_folder(self._root / path) or path in self._indexes:
            return True  # what a folder holds is asked about one by one
        if owner is None or owner.entry.kind == "folder":
            return False
        return owner.record.header.role != "spare" or not entry_problem(self._root, owner.entry)


def _children(folder: str, trees: list[str]) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
    """Each name, with the trees that have it and whether it is a folder there."""
    shared: dict[str, list[tuple[str, bool]]] = {}
    for tree in trees:
        for name, child in walk(f"{tree}/{folder}", descend=lambda _: False):
            holder = (tree, child.is_dir(follow_symlinks=False))
            if len(trees) == 1:
                yield name, [holder]
            else:
                shared.setdefault(name, []).append(holder)
    yield from shared.items()


def _same_content(present: Path, new: Path) -> bool:
    if present.is_symlink() or new.is_symlink():
        return present.is_symlink() and new.is_symlink() and present.readlink() == new.readlink()
    return present.samefile(new) or filecmp.cmp(present, new, shallow=False)


def _is_as_recorded(file: Path, owner: Owner) -> bool:
    if file.is_symlink():
        return os.readlink(file) == owner.entry.link_target
    return file.is_file() and sha256_of(file) == owner.entry.sha256


def _written_twice(path: str) -> DataError:
    return DataError(
        f"Two items of the manifest write {path}. Nothing was published. "
        "Give the tarballs different `extract_to` folders, or pack the data again. With "
        "--extract, stage them in different destinations, each by --only."
    )
