"""Writes a tarball's files, links and folders: never through a link, never over another's file."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import flush_file_system
from stagein.destination.hidden import location
from stagein.errors import DestinationError
from stagein.model import FileEntry
from stagein.paths import printable
from stagein.runtime.processes import Processes
from stagein.transfer.untar_batches import (
    DISK_BLOCK,
    NEW_FILE,
    Batches,
    SmallFile,
    WrittenBatch,
    fill,
)
from stagein.transfer.untar_index import MemberIndex
from stagein.transfer.untar_reuse import Earlier

_REMEMBERED_FOLDERS = 10_000
_SPARE_INODES = 64  # so that a run that must stop can still write its records
_INODES_BETWEEN_LOOKS = 1024
_FLUSH_EVERY_BYTES = 1 << 30  # dirty pages count against a container's memory

_T = TypeVar("_T")


class RefusedLater(Exception):
    """A small file's ValueError, which shows once its batch is written."""

    def __init__(self, path: str, reason: ValueError) -> None:
        super().__init__(str(reason))
        self.path = path


class TreeWriter:
    """Writes clean paths under `root`. One that cannot be written raises ValueError.

    Small files are written later, and several at once. Whatever could depend on one of them waits
    for them all, so the result is that of writing in order.
    """

    def __init__(
        self,
        root: Path,
        space: DiskSpace,
        index: MemberIndex,
        processes: Processes | None,
        earlier: Earlier | None = None,
    ) -> None:
        self.root, self.location = root, partial(location, str(root))
        self.space, self.index = space, index
        self._real_folders = {""}
        self._inodes = self._unflushed = 0
        self._batches = Batches(str(root), processes, space, earlier)

    def folder(self, path: str, mtime_ns: int = 0, is_member: bool = False) -> None:
        if path in self._real_folders:
            return
        if not self.index.has_folder(path):
            self.folder(path.rpartition("/")[0])
            self._make_folder(path, mtime_ns, is_member)
        if len(self._real_folders) > _REMEMBERED_FOLDERS:
            self._real_folders = {""}
        self._real_folders.add(path)

    def small_file(self, file: SmallFile) -> None:
        """It makes few calls, since it runs for each of millions of files."""
        path, batches = file[0], self._batches
        if path in batches.paths:
            self.drain()
        if self._inodes > 0 and path.rpartition("/")[0] in self._real_folders:
            self._inodes -= 1
        else:
            self._prepare(path)
        if batches.add(file):
            self._list_batches(batches.due())

    def drain(self) -> None:
        """Waits until every file so far is on disk and in the index."""
        self._list_batches(self._batches.all())

    def large_file(
        self, path: str, write: Callable[[str], FileEntry], mode: int, mtime_ns: int
    ) -> None:
        """`write` writes and hashes the file, and takes the room for it."""
        os.close(self._create(path, lambda file: os.open(file, NEW_FILE, mode | stat.S_IWUSR)))
        file = self.location(path)
        entry = write(file)
        if not mode & stat.S_IWUSR:
            os.chmod(file, os.stat(file).st_mode & mode)
        self._list(entry._replace(mtime_ns=_set_mtime(file, mtime_ns)))

    def link(self, path: str, target: str, mtime_ns: int) -> None:
        self.space.take(DISK_BLOCK)
        self._create(path, lambda file: os.symlink(target, file))
        mtime_ns = _set_mtime(self.location(path), mtime_ns)
        self._list(FileEntry(path, "link", mtime_ns=mtime_ns, link_target=target))

    def hard_link(self, path: str, original: FileEntry) -> None:
        if path != original.path:
            self.space.take(DISK_BLOCK)
            self._create(path, lambda file: os.link(self.location(original.path), file))
            self._list(original._replace(path=path))

    def finish(self) -> None:
        """Gives folders their modes and times: last, since writing in one changes its time."""
        self.index.settle()
        for path, mode, mtime_ns in self.index.described_folders():
            folder = self.location(os.fsdecode(path))
            present = stat.S_IMODE(os.stat(folder).st_mode)
            if (wanted := present & (mode | stat.S_IRWXU | stat.S_ISGID)) != present:
                os.chmod(folder, wanted)
            os.utime(folder, ns=(time.time_ns(), mtime_ns))

    def close(self) -> None:
        self._batches.abandon()

    def _make_folder(self, path: str, mtime_ns: int, is_member: bool) -> None:
        if path in self._batches.paths:
            self.drain()
        self.space.take(DISK_BLOCK)
        self._take_inode()
        folder = self.location(path)
        try:
            os.mkdir(folder)
        except FileExistsError:
            # A disk that ignores case may have this folder under another spelling.
            if not stat.S_ISDIR(os.lstat(folder).st_mode):
                if not is_member:
                    raise ValueError(
                        f"lies under {printable(path)}, which is a link or a file"
                    ) from None
                self._clear(path)
                os.mkdir(folder)
        self.index.add_folder(FileEntry(path, "folder", mtime_ns=mtime_ns))

    def _list_batches(self, written: Iterable[WrittenBatch]) -> None:
        for batch, block in written:
            self.index.add_block(block)
            self._count(block.size)
            for file in batch[block.files :]:
                self._write_alone(file)

    def _write_alone(self, file: SmallFile) -> None:
        path, _, mode, _, _ = file
        try:
            descriptor = self._take_name(path, lambda name: os.open(name, NEW_FILE, mode))
        except ValueError as reason:
            raise RefusedLater(path, reason) from None
        self._list(fill(descriptor, file))

    def _prepare(self, path: str) -> None:
        if (parent := path.rpartition("/")[0]) not in self._real_folders:
            self.folder(parent)
        self._take_inode()

    def _create(self, path: str, make: Callable[[str], _T]) -> _T:
        self.drain()
        self._prepare(path)
        return self._take_name(path, make)

    def _take_name(self, path: str, make: Callable[[str], _T]) -> _T:
        """Creates `path` by `make`, which must fail if the name exists, so as to follow no link."""
        try:
            return make(self.location(path))
        except FileExistsError:
            self._clear(path)
            return make(self.location(path))

    def _clear(self, path: str) -> None:
        """Removes an earlier member of the same name, since the later one wins."""
        if stat.S_ISDIR(os.lstat(self.location(path)).st_mode):
            raise ValueError("has the name of a folder")
        if not self.index.forget(path):
            raise ValueError("has the same path as another file of the manifest")
        self.index.give_up_resuming()  # the earlier bytes can no longer be rebuilt
        os.unlink(self.location(path))

    def _list(self, entry: FileEntry) -> None:
        self.index.add(entry)
        self._count(entry.size)

    def _count(self, size: int) -> None:
        self._unflushed += size
        if self._unflushed > _FLUSH_EVERY_BYTES:
            flush_file_system(self.root)
            self._unflushed = 0

    def _take_inode(self) -> None:
        if not self._inodes:
            usage = os.statvfs(self.root)
            if usage.f_files and usage.f_favail <= _SPARE_INODES + len(self._batches.paths):
                self.drain()  # they have their inodes then, and the count is exact
                usage = os.statvfs(self.root)
            if usage.f_files and usage.f_favail <= _SPARE_INODES:
                raise DestinationError(
                    f"Too few inodes on the destination's disk to unpack an archive: "
                    f"{usage.f_favail:,} free. Remove files there, or choose another disk."
                )
            free = usage.f_favail - _SPARE_INODES - len(self._batches.paths)
            self._inodes = min(free if usage.f_files else sys.maxsize, _INODES_BETWEEN_LOOKS)
        self._inodes -= 1


def _set_mtime(file: str, mtime_ns: int) -> int:
    """Returns what the disk kept of it."""
    os.utime(file, ns=(time.time_ns(), mtime_ns), follow_symlinks=False)
    return os.lstat(file).st_mtime_ns
