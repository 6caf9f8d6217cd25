"""The one walk of a folder tree, and looks at a path that follow no link."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

Stamp = tuple[int, int, int] | None


class Listed(NamedTuple):
    """Stands for an `os.DirEntry`, which cannot be set aside on disk."""

    path: str
    file_type: int  # of the link itself, for a link

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        is_followed = follow_symlinks and self.is_symlink()
        return os.path.isdir(self.path) if is_followed else self.file_type == stat.S_IFDIR

    def is_file(self, follow_symlinks: bool = True) -> bool:
        is_followed = follow_symlinks and self.is_symlink()
        return os.path.isfile(self.path) if is_followed else self.file_type == stat.S_IFREG

    def is_symlink(self) -> bool:
        return self.file_type == stat.S_IFLNK

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __fspath__(self) -> str:
        return self.path


Child = os.DirEntry[str] | Listed


def walk(
    root: Path | str,
    descend: Callable[[str], bool] = lambda folder: True,
    *,
    ordered: bool = False,
    follow_links: bool = False,
    guard: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Iterator[tuple[str, Child]]:
    """Yields all under `root` with its relative path, each folder before its content.

    `descend` is asked about a folder after it was yielded. Each folder is listed inside
    `guard(folder)`, in flat memory, and in byte order if `ordered`. A link back to a folder above
    it is never followed.
    """

    def children_of(folder: str) -> Iterator[Child]:
        with guard(folder), os.scandir(folder) as listing:
            yield from _in_byte_order(listing) if ordered else listing

    stack = [("", children_of(str(root)))]
    while stack:
        prefix, children = stack[-1]
        for child in children:
            yield (path := prefix + child.name), child
            if child.is_dir(follow_symlinks=follow_links) and descend(path):
                above = (f"{root}/{folder}" for folder, _ in stack)
                if not (follow_links and any(os.path.samefile(child, each) for each in above)):
                    stack.append((f"{path}/", children_of(child.path)))
                    break
        else:
            stack.pop()


def bottom_up(
    root: Path | str, guard: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> Iterator[tuple[str, bool]]:
    """Each path of `walk` and whether it is a folder, but each folder after its content."""
    open_folders: list[str] = []
    for path, child in walk(root, guard=guard):
        while open_folders and not path.startswith(f"{open_folders[-1]}/"):
            yield open_folders.pop(), True
        if child.is_dir(follow_symlinks=False):
            open_folders.append(path)
        else:
            yield path, False
    yield from ((folder, True) for folder in reversed(open_folders))


def _in_byte_order(listing: Iterator[os.DirEntry[str]]) -> Iterator[Listed]:
    from stagein.spool import sorted_spool  # `check` does not wait for it

    def type_of(child: os.DirEntry[str]) -> int:
        if child.is_file(follow_symlinks=False):
            return stat.S_IFREG
        return stat.S_IFLNK if child.is_symlink() else stat.S_IFDIR if child.is_dir() else 0

    rows = sorted_spool((os.fsencode(child.path), type_of(child)) for child in listing)
    return (Listed(os.fsdecode(path), file_type) for path, file_type in rows)


def files_under(root: Path) -> list[str]:
    return [path for path, child in walk(root, ordered=True) if child.is_file()]


def lstat(path: Path | str) -> os.stat_result | None:
    """None if nothing is there."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def stamp_of(path: Path) -> Stamp:
    """A value that changes when the file is written or replaced. None if it cannot be seen."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def is_folder(path: Path | str) -> bool:
    """False for a link to a folder."""
    return (found := lstat(path)) is not None and stat.S_ISDIR(found.st_mode)


def has_no_link(path: Path | str) -> bool:
    """Whether no part of this absolute path is a link."""
    return os.path.realpath(path) == str(path)
