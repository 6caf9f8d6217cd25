"""A folder on a disk of this machine."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from stat import S_ISDIR, S_ISREG, S_IXUSR
from typing import NamedTuple

from stagein.errors import SourceError
from stagein.model import SourceObject
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.sources.base import ObjectReader, Source
from stagein.sources.failures import Denied, changed, contacting, resized, source_errors
from stagein.sources.local_tags import is_same_version, tag_of
from stagein.sources.meter import Meter
from stagein.sources.retry import RetryingReader
from stagein.sources.urls import as_prefix
from stagein.spool import sorted_spool
from stagein.tree import walk

TO_NOTHING = "a link to nothing"
LOOP = "a link that leads back to itself"
UNREADABLE = "not readable"
NO_FILE = "no plain file"


class Gap(NamedTuple):
    """A name in a folder that gives no data."""

    name: str
    why: str


class _Loop(SourceError):
    pass


class LocalSource(Source):
    tag_name = "mtime"

    def __init__(self, path: str, meter: Meter) -> None:
        self.url = path
        self._meter = meter

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        statuses = ((name, self._status(name)) for name in names)
        with contacting(self.url):
            return {
                name: _described(name, status)
                for name, status in statuses
                if status and S_ISREG(status.st_mode)
            }

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject]:
        """Raises for what may not be looked at, and passes over all else that is no file."""

        def unless_denied(gap: Gap) -> None:
            if gap.why == UNREADABLE:
                raise Denied(f"{self.subject(gap.name)} is {gap.why}. Check its permissions.")

        return self.list_noting(unless_denied, folder, recursive)

    def list_noting(
        self, note: Callable[[Gap], None], folder: str = "", recursive: bool = True
    ) -> Sequence[SourceObject]:
        """The files, with links followed. Each name that gives neither file nor folder is noted."""
        with contacting(self.url):
            status = self._status(folder)
            if not status or not S_ISDIR(status.st_mode):
                return []
            files = self._files_in(as_prefix(folder), recursive, note)
            return sorted_spool(files, attrgetter("name"))

    def _files_in(
        self, prefix: str, recursive: bool, note: Callable[[Gap], None]
    ) -> Iterator[SourceObject]:
        root = os.path.join(self.url, "")

        @contextmanager
        def opening(folder: str) -> Iterator[None]:
            try:
                with source_errors(folder):
                    yield
            except Denied:
                if folder == root:
                    raise
                note(Gap(folder.removeprefix(root).rstrip("/"), UNREADABLE))

        for path, child in walk(root + prefix, lambda _: recursive, guard=opening):
            status = self._look_at(name := prefix + path)
            if isinstance(status, str):
                if status != TO_NOTHING or child.is_symlink():  # or else it has just been removed
                    note(Gap(name, status))
            elif S_ISREG(status.st_mode):
                yield _described(name, status)
            elif not S_ISDIR(status.st_mode):
                note(Gap(name, NO_FILE))
            elif recursive and child.is_symlink():
                if self._leads_back(name):
                    note(Gap(name, LOOP))
                else:
                    yield from self._files_in(f"{name}/", recursive, note)

    def _look_at(self, name: str) -> os.stat_result | str:
        """Its status, or why it has none."""
        try:
            return self._status(name) or TO_NOTHING
        except Denied:
            return UNREADABLE
        except _Loop:
            return LOOP

    def _leads_back(self, link: str) -> bool:
        """Whether following this link to a folder would come to the link again."""
        target = os.path.realpath(os.path.join(self.url, link))
        above = (os.path.realpath(Path(self.url, folder)) for folder in Path(link).parents)
        return any(Path(folder).is_relative_to(target) for folder in above)

    def is_executable(self, name: str) -> bool:
        return bool((status := self._status(name)) and status.st_mode & S_IXUSR)

    def open(self, stored: SourceObject) -> ObjectReader:
        path = os.path.join(self.url, stored.name)
        first_seen = {"tag": stored.tag} if stored.tag else {}

        def read_once(offset: int, buffer: memoryview) -> None:
            # Opened for each read, so that a stale NFS handle does not outlive one attempt.
            with contacting(self.url), source_errors(path), open(path, "rb", buffering=0) as file:
                file.seek(offset)
                filled = self._meter.fill(buffer, file.readinto)
                # Looking afterwards also catches a write during the read.
                now = _described(stored.name, status := os.fstat(file.fileno()))
            if now.size != stored.size:
                raise resized(path, status.st_size, stored.size)
            is_same = is_same_version(now.tag, first_seen.setdefault("tag", now.tag or ""))
            if filled < len(buffer) or not (is_same or stored.digests):
                raise changed(path)

        return RetryingReader(read_once, path)

    def _status(self, name: str) -> os.stat_result | None:
        raise_if_cancelled()
        path = os.path.join(self.url, name)
        try:
            return os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ELOOP:
                raise _Loop(f"{path} is {LOOP}. Mend the link.") from None
            with source_errors(path):
                raise


def _described(name: str, status: os.stat_result) -> SourceObject:
    return SourceObject(name, status.st_size, tag=tag_of(status))
