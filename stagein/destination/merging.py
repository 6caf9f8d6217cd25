"""Moves the files of one tree into another by renames. It can be repeated after a crash."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from stagein.destination.durable import MOST_SINGLE_FLUSHES, flush_all, free_each
from stagein.destination.hidden import disguised, is_hidden, is_state
from stagein.tree import Child, is_folder, lstat, walk


def merge_trees(trees: Iterable[Path], root: Path) -> None:
    """Moves all that `trees` hold into `root`, over any files there, and flushes the folders.

    A folder that `root` lacks moves whole, unless the names in it must be hidden or revealed.
    """
    merge = _Merge(root)
    for tree in trees:
        free_each(merge.replace, merge.move_new_files(tree))
    merge.finish()


class _Merge:
    def __init__(self, root: Path) -> None:
        from stagein.spool import Spool  # `check` does not wait for it

        self._root = root
        self._is_on_a_disk = hasattr(os, "O_PATH") and os.major(root.stat().st_dev) != 0
        self._changed = {str(root)}  # folders, until they are too many to flush singly
        self._made = Spool[tuple[str, int]]()  # folders, each with the mtime that it must get

    def move_new_files(self, tree: Path) -> Iterator[tuple[str, str]]:
        """Yields the files that would free an old one, each with its target."""
        respells, entered = is_hidden(tree) != is_hidden(self._root), deque[str](maxlen=1)
        for path, child in walk(tree, descend=entered.__contains__):
            target = f"{self._root}/{disguised(path) if respells else path}"
            if not child.is_dir(follow_symlinks=False):
                if (found := lstat(target)) and found.st_ino != child.inode():
                    yield child.path, target
                    continue
                os.rename(child.path, target)
                if found:  # two names of one file, and a rename leaves both
                    with suppress(FileNotFoundError):
                        os.unlink(child.path)
                continue
            if not is_folder(target):
                if not respells or is_state(path):
                    os.rename(child.path, target)
                    continue
                self._make_like(child, target)
            entered.append(path)
            if len(self._changed) <= MOST_SINGLE_FLUSHES:
                self._changed.add(target)

    def replace(self, move: tuple[str, str]) -> None:
        """Holds the old file open, or the kernel would free it under the one lock of all renames.

        Not on a network file system, which would keep an open file under another name.
        """
        (file, target), held = move, None
        if self._is_on_a_disk:
            with suppress(OSError):
                held = os.open(target, os.O_PATH | os.O_NOFOLLOW)
        try:
            os.rename(file, target)
        finally:
            if held is not None:
                os.close(held)

    def finish(self) -> None:
        for folder, mtime_ns in self._made:
            os.utime(folder, ns=(mtime_ns, mtime_ns))
        flush_all(self._changed, on=self._root)

    def _make_like(self, folder: Child, target: str) -> None:
        found = folder.stat(follow_symlinks=False)
        os.mkdir(target, mode := stat.S_IMODE(found.st_mode) & 0o777)
        if (made := stat.S_IMODE(os.stat(target).st_mode)) & 0o777 != mode:  # another umask
            os.chmod(target, made & stat.S_ISGID | mode)
        self._made.append((target, found.st_mtime_ns))
