"""Whether this user can rename files into a destination's folders, and remove files there."""

import errno
import os
import stat
from pathlib import Path

from stagein.destination.durable import TEMPORARY_SUFFIX
from stagein.errors import DestinationError
from stagein.model import STATE_FOLDER
from stagein.tree import has_no_link, lstat


class Access:
    """Raises now what would stop a publish midway. `disk_errors` explains a PermissionError."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._origin = root / STATE_FOLDER if (root / STATE_FOLDER).is_dir() else root
        self._last: tuple[str | None, os.stat_result | None] = (None, None)

    def require_folder(self, path: str) -> os.stat_result | None:
        """Returns its status; None if it is no folder, so that nothing will be renamed into it."""
        folder = self._root / path
        if not (found := lstat(folder)) or not stat.S_ISDIR(found.st_mode):
            return None
        if found.st_dev != self._origin.stat().st_dev or self._is_another_mount(folder):
            raise DestinationError(
                f"{folder} is on another file system than {self._origin}, so files cannot be "
                "renamed into it. Choose a destination with nothing mounted inside."
            )
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(folder))
        return found

    def require_removable(self, path: str) -> None:
        """Checks its folder, and if that is sticky, that this user owns one of the two."""
        if (parent := path.rpartition("/")[0]) != self._last[0]:  # paths come folder by folder
            is_ours = has_no_link(self._root / parent)
            self._last = parent, self.require_folder(parent) if is_ours else None
        folder = self._last[1]
        found = lstat(self._root / path) if folder and folder.st_mode & stat.S_ISVTX else None
        if folder and found and os.geteuid() not in (0, folder.st_uid, found.st_uid):
            raise OSError(errno.EPERM, os.strerror(errno.EPERM), str(self._root / path))

    def _is_another_mount(self, folder: Path) -> bool:
        """Asks by renaming a name that does not exist, since a bind mount has the same device."""
        absent = f".absent{TEMPORARY_SUFFIX}"
        try:
            os.rename(self._origin / absent, folder / absent)
        except OSError as error:
            return error.errno == errno.EXDEV
        return False
