"""Decides, before anything is published, about each path that is both new and present."""

import filecmp
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stagein.destination.journal import Clearing
from stagein.destination.ownership import Owner, Ownership
from stagein.destination.readiness import entry_problem
from stagein.errors import DataError, DestinationError, bullets
from stagein.hashing import sha256_of
from stagein.model import STATE_FOLDER
from stagein.paths import matches
from stagein.tree import is_folder, lstat, walk


def in_the_way(root: Path, paths: Iterable[str]) -> DestinationError:
    return DestinationError(
        f"Files that stagein did not write are in the way in {root}. Move them, or add "
        f"--overwrite to have them moved to {STATE_FOLDER}/displaced/:{bullets(paths)}"
    )


def displaced_path(root: Path, path: str) -> str:
    """A free place in `.stagein/displaced/` for what is moved out of the way."""
    folder = root / STATE_FOLDER / "displaced"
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
    _foreign: list[str] = field(default_factory=list)
    _edited: list[str] = field(default_factory=list)  # jobs' versions of mutable files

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
            self._require_writable(self._root / folder)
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
        if new_file and not is_folder(self._root / path):
            if not path.startswith(f"{STATE_FOLDER}/"):
                self._file_meets_file(path, new_file)
            return
        inside = walk(self._root / path) if new_file else ()
        paths = [path, *(f"{path}/{inner}" for inner, _ in inside)]
        if all(map(self._may_go, paths)):
            for each in reversed(paths):
                self._clear(("rmdir" if is_folder(self._root / each) else "remove", each))
        else:
            self._foreign.append(path)
        for each in paths:
            self._owners.supersede(each)

    def _file_meets_file(self, path: str, new_file: Path) -> None:
        ours, owner = self._may_go(path), self._owners.of(path)
        is_mutable = matches(path, self._mutable)
        if is_mutable or (owner and matches(path, self._was_mutable)):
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
        if is_folder(self._root / path) or path in self._indexes:
            return True  # what a folder holds is asked about one by one
        if owner is None or owner.entry.kind == "folder":
            return False
        return owner.record.header.role != "spare" or not entry_problem(self._root, owner.entry)

    def _require_writable(self, folder: Path) -> None:
        """Raises now, while the last version is whole, what would stop the publish midway."""
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DestinationError(f"{folder} is not writable. Give this user access to it.")
        if folder.stat().st_dev != (self._root / STATE_FOLDER).stat().st_dev:
            raise DestinationError(
                f"{folder} is on another file system than {self._root / STATE_FOLDER}, so files "
                "cannot be renamed into it. Choose a destination with nothing mounted inside."
            )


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


def _is_as_recorded(new_file: Path, owner: Owner) -> bool:
    if new_file.is_symlink():
        return os.readlink(new_file) == owner.entry.link_target
    return sha256_of(new_file) == owner.entry.sha256


def _written_twice(path: str) -> DataError:
    return DataError(
        f"Two items of the manifest write {path}. Nothing was published. "
        "Give the tarballs different `extract_to` folders, or pack the data again."
    )
