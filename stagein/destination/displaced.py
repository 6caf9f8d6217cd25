"""`.stagein/displaced/`: where people's files and edits go when staged data needs their place."""

import os
import time
from pathlib import Path

from stagein.destination.content import with_proven_mtime
from stagein.destination.durable import (
    flush,
    flush_all,
    link_or_copy,
    make_folders_like,
)
from stagein.destination.layout import Destination
from stagein.destination.readiness import MISSING, entry_problem
from stagein.model import FileEntry
from stagein.paths import MAX_NAME_BYTES
from stagein.tree import is_folder, lstat

ENDING = ".displaced"


def is_edited(root: Path, entry: FileEntry) -> bool:
    """Whether someone has changed a staged file or link, or has put another in its place.

    Rot is no edit: it leaves the size and the mtime. Neither is a touch, which leaves the content.
    """
    if entry_problem(root, entry) in (None, MISSING) or is_folder(root / entry.path):
        return False
    return entry_problem(root, with_proven_mtime(root, entry)) is not None


def displaced_name(path: str) -> str:
    """The path with no ending that a search for data would find. It is its own displaced name."""
    folder, slash, name = path.rpartition("/")
    if len(os.fsencode(name)) > MAX_NAME_BYTES - len(ENDING) and not name.endswith(ENDING):
        return path.replace(".", "^")
    return folder.replace(".", "^") + slash + name.removesuffix(ENDING) + ENDING


def displaced_path(root: Path, path: str) -> str:
    """A free place for the file at `path`, relative to the destination."""
    folder, name = Destination(root).displaced, displaced_name(path)
    parents = (folder / parent for parent in Path(name).parents[:-1])
    is_taken = lstat(folder / name) or any(lstat(p) and not is_folder(p) for p in parents)
    # Two paths of one publish may differ only in what the displaced name has lost.
    if is_taken or "^" in path or path.endswith(ENDING):
        folder /= str(time.time_ns())
    return str((folder / name).relative_to(root))


def displace_copy(root: Path, path: str) -> None:
    """Saves a file that is about to be replaced by a rename. The caller holds the lock."""
    saved = root / displaced_path(root, path)
    make_folders_like(saved.parent, (root / path).parent, root)
    link_or_copy(root / path, saved)
    if not saved.is_symlink():
        flush(saved)
    flush_all(saved.parents[: len(saved.relative_to(root).parents)], on=root)
