"""In an update, a tarball's small file that has not changed gets a second name, and is not written.

That spares making one file and freeing another, which is most of what such an update would cost.
"""

import os
import re
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stagein.destination.hidden import location
from stagein.paths import matcher
from stagein.tree import has_no_link


class Earlier(NamedTuple):
    """The destination of an update."""

    root: Path
    mutable: tuple[str, ...]  # a job may write to these at any time, so they are never shared
    keep_mtimes: bool


class Linker:
    """For one batch of files, which are to lie in `tree`."""

    def __init__(self, earlier: Earlier, tree: str) -> None:
        self._root, self._tree, self._keep_mtimes = earlier.root, tree, earlier.keep_mtimes
        self._is_mutable = matcher(earlier.mutable)
        # Behind a link to a folder lies someone's copy.
        self._is_real = cache(lambda folder: has_no_link(earlier.root / folder))
        self._user, self._umask = os.geteuid(), _umask()

    def link(self, path: str, content: bytes, mode: int, mtime_ns: int) -> int | None:
        """Links the file at `path` if writing would give the same. Then returns its mtime."""
        file = f"{self._root}/{path}"
        try:
            found = os.lstat(file)
            is_alike = (
                found.st_size == len(content)
                and self._umask is not None
                and found.st_mode == stat.S_IFREG | mode & ~self._umask
                and (found.st_nlink, found.st_uid) == (1, self._user)
                and (found.st_mtime_ns == mtime_ns or not self._keep_mtimes)
                and self._is_real(path.rpartition("/")[0])
                and not self._is_mutable(path)
            )
            if is_alike and _holds(file, content):
                os.link(file, location(self._tree, path), follow_symlinks=False)
                return found.st_mtime_ns
        except OSError:
            pass
        return None


def _holds(file: str, content: bytes) -> bool:
    """It is read, since a record would not tell of rot."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        return os.read(descriptor, len(content) + 1) == content
    finally:
        os.close(descriptor)


def _umask() -> int | None:
    """`os.umask` tells it only by changing it, under the feet of other threads."""
    with suppress(OSError):
        if found := re.search(rb"Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return None
