"""Walks and reads the folder that is packed, and notices when it changes."""

import os
import stat
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from stagein import tree
from stagein.errors import DataError, SourceChanged
from stagein.model import PIECE_BYTES, STATE_FOLDER, Chunks
from stagein.paths import clean_path, printable
from stagein.sources import source_errors


class TreeEntry(NamedTuple):
    path: str  # relative to the packed folder
    kind: Literal["file", "link", "folder"]
    size: int
    is_executable: bool
    link_target: str
    stamp: str  # differs after any change


def walk(root: Path, folder: str = "", closed: Container[str] = ()) -> Iterator[TreeEntry]:
    """What lies under `folder`, parents first and in byte order, but not under `closed` ones."""
    prefix = f"{folder}/" if folder else ""

    def is_data(path: str) -> bool:
        return os.path.basename(path) != STATE_FOLDER

    for path, _ in tree.walk(
        root / folder,
        lambda inner: is_data(inner) and prefix + inner not in closed,
        ordered=True,
        guard=lambda listed: source_errors(printable(listed)),
    ):
        if is_data(path):
            yield look(root, prefix + path)


def top_names(root: Path) -> set[str]:
    with source_errors(printable(str(root))):
        return set(os.listdir(root)) - {STATE_FOLDER}


def look(root: Path, path: str) -> TreeEntry:
    file = f"{root}/{path}"
    try:
        clean_path(path)
    except ValueError as reason:
        raise unpackable(root, path, str(reason)) from None
    with source_errors(printable(file)):
        status = os.lstat(file)
        if stat.S_ISLNK(status.st_mode):
            return TreeEntry(path, "link", 0, False, os.readlink(file), _stamp(status))
    if stat.S_ISDIR(status.st_mode):
        return TreeEntry(path, "folder", 0, True, "", _stamp(status))
    if not stat.S_ISREG(status.st_mode):
        raise unpackable(root, path, "is a device, a socket or a named pipe")
    is_executable = bool(status.st_mode & stat.S_IXUSR)
    return TreeEntry(path, "file", status.st_size, is_executable, "", _stamp(status))


def read(root: Path, node: TreeEntry) -> Chunks:
    """Exactly the bytes that the file had when it was looked at, or an error."""
    path = f"{root}/{node.path}"
    with source_errors(printable(path)), open(path, "rb", buffering=0) as file:
        left = node.size
        while _stamp(os.fstat(file.fileno())) == node.stamp:
            if not left:
                return
            if not (chunk := file.read(min(left, PIECE_BYTES))):
                break
            left -= len(chunk)
            yield chunk
    raise changed(root, node.path)


def changed(root: Path, path: str) -> SourceChanged:
    return SourceChanged(
        f"{printable(str(root / path))} changed while it was being packed. No manifest was "
        "written. Stop what writes there, then run the same command."
    )


def unpackable(root: Path, path: str, reason: str) -> DataError:
    return DataError(
        f"{printable(str(root / path))} cannot be staged: it {reason}. "
        "Replace or remove it, or pack a folder that holds all that it needs."
    )


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
