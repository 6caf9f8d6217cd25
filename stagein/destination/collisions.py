"""Decides, before anything is published, about each path that is both new and present."""

import filecmp
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from stagein.destination.access import Access
from stagein.destination.displaced import displaced_path, is_edited
from stagein.destination.hidden import is_state, location, spelled_in
from stagein.destination.journal import Clearing
from stagein.destination.originals import SourceFiles
from stagein.destination.ownership import PATHS_AT_ONCE, Owner, Ownership
from stagein.destination.readiness import entry_problem
from stagein.errors import DataError, DestinationError, bullets
from stagein.hashing import sha256_of
from stagein.model import STATE_FOLDER, FileEntry
from stagein.paths import matches
from stagein.spool import Spool, batched, sorted_spool
from stagein.tree import bottom_up, is_folder, lstat, walk

_MOST_SHOWN = 5
_REMEMBERED_FOLDERS = 10_000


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


@dataclass
class Collisions:
    _root: Path
    _owners: Ownership
    _clear: Clearing
    _mutable: Sequence[str]
    _indexes: Collection[str]  # stagein's own, though no record lists them
    _sources: SourceFiles
    _on_replace: Callable[[str, str], object] = lambda path, by: None  # a new file takes its place

    def __post_init__(self) -> None:
        self.access = Access(self._root)
        self._foreign: list[str] = []
        self._edited: list[str] = []  # staged files that a person or a job has changed
        self.folders_in_the_way = Spool[str]()  # they go once their files have left

    def foresee(
        self, folders: Iterable[str], files: Iterable[str]
    ) -> tuple[list[str], dict[str, bool]]:
        """Judges paths that are not fetched yet, as `resolve` will.

        Returns what is sure to be in the way, and the plain files that are there, each with
        whether it is foreign, so that its content will decide.
        """

        @lru_cache(maxsize=_REMEMBERED_FOLDERS)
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
        return list(dict.fromkeys(self._foreign)), present

    def resolve(self, trees: Sequence[Path], overwrite: bool) -> list[str]:
        """Returns the paths that will be displaced."""
        self._visit("", [str(tree) for tree in trees], exists=True)
        self.require_no_source(self._foreign)
        if self._foreign and not overwrite:
            raise in_the_way(self._root, self._foreign)
        for path in chain(self._foreign_files(self._foreign), self._edited):
            self._clear(("move", path, displaced_path(self._root, path)))
        return self._foreign + self._edited

    def require_no_source(self, in_the_way: Iterable[str]) -> None:
        """Raises if any of these paths is or holds a file of the source. No option moves one."""
        files = self._foreign_files(in_the_way) if self._sources.read else ()
        if own := [path for path in files if path in self._sources.read]:
            raise InTheWay(
                f"The source's own files lie in {self._root}, where other data would have to go. "
                "stagein never moves or deletes a source, so choose another destination:"
                + bullets(own, _MOST_SHOWN)
            )

    def _foreign_files(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if not is_folder(self._root / path):
                yield path
                continue
            inside = (f"{path}/{inner}" for inner, _ in bottom_up(self._root / path))
            yield from (each for each in inside if not self._may_go(each))

    def _visit(self, folder: str, trees: list[str], exists: bool) -> None:
        """`trees` all have `folder`; `exists` says whether the destination has it too."""
        if exists:
            self.access.require_folder(folder)
        prefix, root = f"{folder}/" if folder else "", str(self._root)
        for children in batched(_children(folder, trees), PATHS_AT_ONCE):
            meeting = {}  # files in the place of files, each with its tree
            for name, holders, brings_folder in children:
                path = prefix + name
                if len(holders) > 1 and not brings_folder:
                    raise _written_twice(path)
                found = lstat(f"{root}/{path}") if exists else None
                has_folder = bool(found and stat.S_ISDIR(found.st_mode))
                if found and not (brings_folder or has_folder):
                    meeting[path] = holders[0]
                    continue
                if found and brings_folder == has_folder:
                    if (owner := self._owners.of(path)) and owner.entry.kind == "folder":
                        self._owners.supersede(path)
                elif found:
                    self._collide(path, None if brings_folder else Path(location(holders[0], path)))
                if brings_folder and (has_folder or len(holders) > 1):
                    self._visit(path, holders, exists=has_folder)
            if meeting:
                self._files_meet_files(meeting)

    def _files_meet_files(self, trees: dict[str, str]) -> None:
        """Settles at once what most of an update is: our own files, as they were staged."""
        outgoing = self._owners.with_outgoing(FileEntry(path, "file") for path in trees)
        for (path, tree), (_, old) in zip(trees.items(), outgoing, strict=True):
            if old and not (path in self._sources.originals or entry_problem(self._root, old)):
                self.access.require_removable(path)
                self._on_replace(path, location(tree, path))
            else:
                self._collide(path, Path(location(tree, path)))
        self._owners.supersede(*trees)

    def _collide(self, path: str, new_file: Path | None) -> None:
        """Decides about what is at `path`. `new_file` is None where a folder arrives."""
        self.access.require_removable(path)
        if new_file and not is_folder(self._root / path):
            if is_state(path) or self._file_meets_file(path, new_file):
                self._on_replace(path, str(new_file))
            return

        def paths() -> Iterator[str]:
            inside = bottom_up(self._root / path) if new_file else ()
            return chain((f"{path}/{inner}" for inner, _ in inside), [path])

        self.access.require_folder(path)  # a folder can be moved only with the right to write it
        if not all(map(self._may_go, paths())):
            self._foreign.append(path)
        for each in paths():  # the staged files among them leave like any that a version drops
            self.access.require_removable(each)
            if is_folder(self._root / each):
                self.folders_in_the_way.append(each)
            elif each in self._indexes:
                self._clear(("remove", each))

    def _file_meets_file(self, path: str, new_file: Path) -> bool:
        """Returns whether the new file simply takes the other's place."""
        ours, owner = self._may_go(path), self._owners.of(path)
        is_unedited = ours and (
            path in self._indexes or not (owner and is_edited(self._root, owner.entry))
        )
        if is_unedited or _same_content(self._root / path, new_file):
            return True
        if path in self._sources.originals or not (ours or matches(path, self._mutable)):
            self._foreign.append(path)
        elif matches(path, self._mutable) and (owner is None or _is_as_recorded(new_file, owner)):
            new_file.unlink()  # a job's version stands, unless the source has changed that file too
        else:
            self._edited.append(path)
        return False

    def _may_go(self, path: str) -> bool:
        """Whether it is stagein's own, and the next version can do without it."""
        owner = self._owners.of(path)
        if owner and owner.kept:
            raise _written_twice(path)
        if is_folder(self._root / path) or path in self._indexes:
            return True  # what a folder holds is asked about one by one
        return (
            owner is not None
            and owner.entry.kind != "folder"
            and path not in self._sources.originals
        )


def _children(folder: str, trees: list[str]) -> Iterator[tuple[str, list[str], bool]]:
    """Each name, with the trees that have it and whether it is a folder in them all."""
    found = (
        (
            name if is_state(folder) else spelled_in(tree, name),
            number,
            child.is_dir(follow_symlinks=False),
        )
        for number, tree in enumerate(trees)
        for name, child in walk(location(tree, folder), descend=lambda _: False)
    )
    if len(trees) == 1:
        yield from ((name, trees, has_folder) for name, _, has_folder in found)
        return
    for name, group in groupby(sorted_spool(found), itemgetter(0)):
        _, numbers, are_folders = zip(*group, strict=True)
        yield name, [trees[number] for number in numbers], all(are_folders)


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
