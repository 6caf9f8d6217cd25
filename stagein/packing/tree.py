"""Looks at and reads the files of the folder that is packed, and notices when one changes."""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from stagein.errors import DataError, SourceChanged
from stagein.model import PIECE_BYTES, Chunks, FileEntry
from stagein.paths import clean_path, printable
from stagein.sources import source_errors

OnEntry = Callable[[FileEntry], None]


class TreeEntry(NamedTuple):
    path: str  # relative to the packed folder
    kind: Literal["file", "link", "folder"]
    size: int = 0
    is_executable: bool = False
    link_target: str = ""
    stamp: str = ""  # differs after any change to a file or link
    sha256: str = ""  # that a receipt promises

    @property
    def changed_at(self) -> int:
        """A file's or link's ctime, in nanoseconds."""
        return int(self.stamp.rpartition(":")[2])


def folder_entry(path: str) -> TreeEntry:
    return TreeEntry(path, "folder", is_executable=True)


def look(root: Path, path: str, follow_links: bool) -> TreeEntry:
    file = f"{root}/{path}"
    try:
        clean_path(path)
    except ValueError as reason:
        raise unpackable(root, path, str(reason)) from None
    with source_errors(printable(file)):
        status = os.lstat(file)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(file)
            if not follow_links:
                return TreeEntry(path, "link", link_target=target, stamp=_stamp(status))
            if not os.path.exists(file):
                raise unpackable(root, path, f"is a link to {printable(target)}, which is missing")
            status = os.stat(file)
    if stat.S_ISDIR(status.st_mode):
        return folder_entry(path)
    if not stat.S_ISREG(status.st_mode):
        raise unpackable(root, path, "is a device, a socket or a named pipe")
    is_executable = bool(status.st_mode & stat.S_IXUSR)
    return TreeEntry(path, "file", status.st_size, is_executable, "", _stamp(status))


def read(root: Path, node: TreeEntry, start: int, size: int) -> Chunks:
    """Exactly the bytes that the file had there when it was looked at, or an error."""
    path = f"{root}/{node.path}"
    with source_errors(printable(path)), open(path, "rb", buffering=0) as file:
        file.seek(start)
        while _stamp(os.fstat(file.fileno())) == node.stamp:
            if not size:
                return
            if not (chunk := file.read(min(size, PIECE_BYTES))):
                break
            size -= len(chunk)
            yield chunk
    raise changed(root, node.path)


def read_whole(root: Path, node: TreeEntry, on_entry: OnEntry) -> Chunks:
    """A file's bytes. At their end, it is held against its receipt and given to `on_entry`."""
    hasher = hashlib.sha256()
    for chunk in read(root, node, 0, node.size) if node.size else ():
        hasher.update(chunk)
        yield chunk
    if (found := hasher.hexdigest()) != (node.sha256 or found):
        raise DataError(
            f"{printable(str(root / node.path))} is damaged: it has sha256 {found}, but was staged "
            f"with {node.sha256}. Nothing was published. Run `stagein audit --repair`, or if the "
            "change is yours, add --ignore-receipt."
        )
    on_entry(FileEntry(node.path, "file", sha256=found))


def lies_in(path: Path, folder: Path) -> bool:
    """Whether it is that folder or below it, under any name, such as a bind mount gives."""
    for above in (path, *path.parents):
        with suppress(OSError):
            if above == folder or above.samefile(folder):
                return True
    return False


def changed(root: Path, path: str) -> SourceChanged:
    return SourceChanged(
        f"{printable(str(root / path))} changed while it was being packed. No manifest was "
        "written. Stop what writes there, then run the same command."
    )


def unpackable(root: Path, path: str, reason: str, advice: str = "") -> DataError:
    return DataError(
        f"{printable(str(root / path))} cannot be staged: it {reason}. "
        f"Replace or remove it, or leave it out with --exclude.{advice}"
    )


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
