"""Decides, before anything is published, about each path that is both new and present."""

import filecmp
import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stagein.destination.journal import Clearing
from stagein.destination.ownership import Owner, Ownership
from stagein.destination.readiness import entry_problem
from stagein.errors import DataError, DestinationError, bullets
from stagein.model import STATE_FOLDER
from stagein.paths import matches


def in_the_way(root: Path, paths: Iterable[str]) -> DestinationError:
    return DestinationError(
        f"Files that stagein did not write are in the way in {root}. Move them, or add "
        f"--overwrite to have them moved to {STATE_FOLDER}/displaced/:{bullets(paths)}"
    )


class Rules(NamedTuple):
    mutable: Sequence[str]
    was_mutable: Sequence[str]  # in the last version, so jobs may have changed those files too
    overwrite: bool
    loose_indexes: Collection[str]  # stagein's own, though no record lists them


class Collisions:
    def __init__(self, root: Path, owners: Ownership, clearing: Clearing, rules: Rules) -> None:
        self._root, self._owners, self._clearing, self._rules = root, owners, clearing, rules
        self._device = (root / STATE_FOLDER).stat().st_dev
        self._foreign: list[str] = []
        self._edited: list[str] = []  # a job's versions of mutable files, which must give way

    def resolve(self, trees: Sequence[Path]) -> list[str]:
        """Returns the paths that will be displaced."""
        self._visit("", [str(tree) for tree in trees], exists=True)
        if self._foreign and not self._rules.overwrite:
            raise in_the_way(self._root, self._foreign)
        displaced = self._foreign + self._edited
        shelf = f"{STATE_FOLDER}/displaced"
        for path in displaced:
            taken = _is_taken(self._root / shelf, path)
            self._clearing.move(
                path, f"{shelf}/{time.time_ns()}/{path}" if taken else f"{shelf}/{path}"
            )
        return displaced

    def _visit(self, folder: str, trees: list[str], exists: bool) -> None:
        """`trees` all have `folder`; `exists` says whether the destination has it too."""
        if exists:
            self._require_writable(self._root / folder)
        for name, holders in _children(folder, trees):
            path = f"{folder}/{name}" if folder else name
            is_folder = all(holder_has_folder for _, holder_has_folder in holders)
            if len(holders) > 1 and not is_folder:
                raise _written_twice(path)
            present = _mode_of(self._root / path) if exists else None
            merges = is_folder and present is not None and stat.S_ISDIR(present)
            if merges:
                self._owners.supersede(path)
            elif present is not None:
                self._collide(path, present, None if is_folder else Path(holders[0][0], path))
            if merges or len(holders) > 1:
                self._visit(path, [tree for tree, _ in holders], exists=merges)

    def _collide(self, path: str, present: int, new_file: Path | None) -> None:
        """`new_file` is None where a folder arrives."""
        if stat.S_ISDIR(present):
            if all(self._may_go(inner) for inner in self._inside(path)):
                self._remove_folder(path)
            else:
                self._foreign.append(path)
            for inner in self._inside(path):
                self._owners.supersede(inner)
        elif new_file is None:
            if self._may_go(path):
                self._clearing.remove(path)
            else:
                self._foreign.append(path)
        elif not path.startswith(f"{STATE_FOLDER}/"):
            self._file_meets_file(path, new_file)
        self._owners.supersede(path)

    def _file_meets_file(self, path: str, new_file: Path) -> None:
        ours, owner = self._may_go(path), self._owners.of(path)
        is_mutable = matches(path, self._rules.mutable)
        if is_mutable or (owner and matches(path, self._rules.was_mutable)):
            is_changed = owner is None or entry_problem(self._root, owner.entry)
            if not is_changed or _same_content(self._root / path, new_file):
                return
            # A job's version stands, unless the source has changed that file too.
            if is_mutable and (owner is None or _is_as_recorded(new_file, owner)):
                new_file.unlink()
            else:
                self._edited.append(path)
        elif not ours and not _same_content(self._root / path, new_file):
            self._foreign.append(path)

    def _may_go(self, path: str) -> bool:
        """Whether it is stagein's own, and the next version can do without it."""
        owner = self._owners.of(path)
        if owner and owner.kept:
            raise _written_twice(path)
        if _is_folder(self._root / path):
            return True  # what it holds is asked about one by one
        if path in self._rules.loose_indexes:
            return True
        if owner is None or owner.entry.kind == "folder":
            return False
        return owner.record.header.role != "spare" or not entry_problem(self._root, owner.entry)

    def _inside(self, folder: str) -> Iterator[str]:
        """Everything under a folder, each folder after its content."""
        with os.scandir(self._root / folder) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    yield from self._inside(f"{folder}/{child.name}")
                yield f"{folder}/{child.name}"

    def _remove_folder(self, folder: str) -> None:
        for path in self._inside(folder):
            if _is_folder(self._root / path):
                self._clearing.remove_if_empty(path)
            else:
                self._clearing.remove(path)
        self._clearing.remove_if_empty(folder)

    def _require_writable(self, folder: Path) -> None:
        """Found now, this spares the last version; found in mid-publish, it would not."""
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DestinationError(f"{folder} is not writable. Give this user access to it.")
        if folder.stat().st_dev != self._device:
            raise DestinationError(
                f"{folder} is on another file system than {self._root / STATE_FOLDER}, so files "
                "cannot be renamed into it. Choose a destination with nothing mounted inside."
            )


def _children(folder: str, trees: list[str]) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
    """Each name, with the trees that have it and whether it is a folder there."""
    shared: dict[str, list[tuple[str, bool]]] = {}
    for tree in trees:
        with os.scandir(f"{tree}/{folder}") as children:
            for child in children:
                holder = (tree, child.is_dir(follow_symlinks=False))
                if len(trees) == 1:
                    yield child.name, [holder]
                else:
                    shared.setdefault(child.name, []).append(holder)
    yield from shared.items()


def _mode_of(path: Path) -> int | None:
    try:
        return path.lstat().st_mode
    except FileNotFoundError:
        return None


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode_of(path) or 0)


def _is_taken(shelf: Path, path: str) -> bool:
    parents = (shelf / parent for parent in Path(path).parents[:-1])
    blocked = any(os.path.lexists(parent) and not _is_folder(parent) for parent in parents)
    return blocked or os.path.lexists(shelf / path)


def _same_content(present: Path, new: Path) -> bool:
    if present.is_symlink() or new.is_symlink():
        return present.is_symlink() and new.is_symlink() and present.readlink() == new.readlink()
    return present.samefile(new) or filecmp.cmp(present, new, shallow=False)


def _is_as_recorded(new_file: Path, owner: Owner) -> bool:
    if new_file.is_symlink():
        return os.readlink(new_file) == owner.entry.link_target
    with new_file.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == owner.entry.sha256


def _written_twice(path: str) -> DataError:
    return DataError(
        f"Two items of the manifest write {path}. Nothing was published. "
        "Give the tarballs different `extract_to` folders, or pack the data again."
    )
