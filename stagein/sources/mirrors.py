"""Several sources that hold the same objects, tried in order for each object."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import TypeVar

from stagein.disk_dict import DiskDict
from stagein.errors import SourceChanged, SourceError, SourceUnavailable, bullets
from stagein.model import SourceObject
from stagein.sources.base import ObjectReader, Source
from stagein.sources.failures import Denied, Missing, Unconfirmed, waiting

# A mirror that was out of reach goes last for this long, so that not every object waits for it.
DEMOTION_SECONDS = 300.0
# How long a failed read waits to learn whether the object's first byte is wanted too.
START_GRACE_SECONDS = 0.5

T = TypeVar("T")
Failures = list[SourceError]
log = logging.getLogger(__name__)


class Mirrors(Source):
    def __init__(self, mirrors: Sequence[Source]) -> None:
        self.url = mirrors[0].url
        self._mirrors = mirrors
        self._demoted_until: dict[Source, float] = {}
        self._warned: dict[Source, SourceError] = {}
        self._found_at = DiskDict[int]()  # the number of each name's mirror

    @property
    def leading_mirror(self) -> int:
        return self._mirrors.index(self._in_order()[0])

    def is_served(self, name: str) -> bool:
        return any(mirror.is_served(name) for mirror in self._mirrors)

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        found: dict[str, SourceObject] = {}

        def ask(mirror: Source) -> None:
            here: dict[str, SourceObject] = {}
            try:
                here = mirror.stat([name for name in names if name not in found])
            except Denied as denial:
                here = denial.found or {}
                raise
            finally:
                found.update(here)
                self._note_home(here, mirror)

        failures: Failures = []
        for _ in self._answers(ask, failures):
            if all(name in found for name in names):
                break
        if absent := [name for name in names if name not in found]:
            more = f" (like {len(absent) - 1:,} more)" if absent[1:] else ""
            self._require_confirmed(absent[0] + more, failures, found)
        return found

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject] | None:
        empty: Sequence[SourceObject] | None = []
        failures: Failures = []
        for mirror, listing in self._answers(lambda at: (at, at.list(folder, recursive)), failures):
            if listing:
                self._note_home((stored.name for stored in listing), mirror)
                return listing
            if listing is None:
                empty = None  # the folder may be at the mirror that cannot list
        self._require_confirmed(f"{folder}/", failures, {})
        return empty

    def open(self, stored: SourceObject) -> ObjectReader:
        home = self._home_of(stored.name)
        order = sorted(self._in_order(), key=lambda at: (self._is_demoted(at), at is not home))
        return _FailoverReader(self, order, stored, home)

    def switch_copy(self, name: str) -> SourceObject | None:
        home = self._home_of(name) or self._mirrors[0]
        for mirror in self._mirrors[self._mirrors.index(home) + 1 :]:
            try:
                found = mirror.stat([name]).get(name)
            except SourceError as error:
                self.note_failure(mirror, error)
                continue
            if found:
                log.warning("%s is damaged at %s. Trying %s.", name, home.url, mirror.url)
                self._note_home([name], mirror)
                return found
        return None

    def close(self) -> None:
        for mirror in self._mirrors:
            mirror.close()

    def note_failure(self, mirror: Source, error: SourceError) -> None:
        if isinstance(error, SourceUnavailable):
            self._demoted_until[mirror] = time.monotonic() + DEMOTION_SECONDS
        if not isinstance(error, Missing) and self._warned.setdefault(mirror, error) is error:
            log.warning("A mirror failed: %s", error)

    def _note_home(self, names: Iterable[str], mirror: Source) -> None:
        self._found_at.update(zip(names, repeat(self._mirrors.index(mirror))))

    def _home_of(self, name: str) -> Source | None:
        number = self._found_at.get(name)
        return None if number is None else self._mirrors[number]

    def _answers(self, ask: Callable[[Source], T], failures: Failures) -> Iterator[T]:
        """The answer of each mirror that gives one. The others' errors are added to `failures`."""
        for mirror in self._in_order():
            try:
                yield ask(mirror)
            except SourceError as error:
                self.note_failure(mirror, error)
                failures.append(error)

    def _require_confirmed(
        self, absent: str, failures: Failures, found: dict[str, SourceObject]
    ) -> None:
        """Raises unless `absent` is known to be missing: no mirror is left that may yet have it."""
        if len(failures) == len(self._mirrors):
            raise _all_failed(failures)
        if unanswered := [failure for failure in failures if failure.is_transient]:
            error = Unconfirmed(
                f"{absent} is at no mirror that answers, and may be at one that does not:"
                + bullets(map(str, unanswered))
            )
            error.found = found
            raise waiting(max(failure.max_wait for failure in unanswered), error)

    def _is_demoted(self, mirror: Source) -> bool:
        return self._demoted_until.get(mirror, 0) > time.monotonic()

    def _in_order(self) -> Sequence[Source]:
        return sorted(self._mirrors, key=self._is_demoted)


def _all_failed(failures: Sequence[SourceError]) -> SourceError:
    message = "Every mirror failed:" + bullets(map(str, failures))
    if waits := [failure.max_wait for failure in failures if failure.is_transient]:
        return waiting(max(waits), SourceUnavailable(message))
    kinds = {type(failure) for failure in failures}
    return (kinds.pop() if len(kinds) == 1 else SourceError)(message)


class _FailoverReader(ObjectReader):
    """Reads from the next mirror when one fails.

    An object with no digests comes from one mirror alone, since nothing shows that two agree.
    """

    def __init__(
        self, owner: Mirrors, order: Sequence[Source], stored: SourceObject, home: Source | None
    ) -> None:
        self._owner = owner
        self._order = order
        self._stored = stored
        self._home = home  # the mirror that the tag is from, if known
        self._readers: list[ObjectReader] = []  # one for each mirror tried; the last is in use
        self._failures: Failures = []
        self._lock = threading.Lock()
        self._has_served = False
        self._is_read_from_start = threading.Event()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset == 0:
            self._is_read_from_start.set()
        while True:
            index, reader = self._current()
            try:
                reader.read_into(offset, buffer)
            except SourceError as error:
                self._fail_over(index, error)
                continue
            with self._lock:
                if self._stored.digests or index == len(self._failures):
                    self._has_served = True
                    return

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def _current(self) -> tuple[int, ObjectReader]:
        with self._lock:
            index = len(self._failures)
            if index == len(self._order):
                raise _all_failed(self._failures)
            if index == len(self._readers):
                mirror = self._order[index]
                self._readers.append(mirror.open(self._as_stored_at(mirror)))
            return index, self._readers[index]

    def _as_stored_at(self, mirror: Source) -> SourceObject:
        """Drops the tag for another mirror, unless only that ties a resume to its start."""
        stored = self._stored
        if mirror is self._home or not stored.tag:
            return stored
        if stored.digests or (self._home and self._is_read_from_start.wait(START_GRACE_SECONDS)):
            return replace(stored, tag=None)
        return stored

    def _fail_over(self, index: int, error: SourceError) -> None:
        mirror = self._order[index]
        self._owner.note_failure(mirror, error)
        with self._lock:
            if index < len(self._failures):
                return
            is_replaced = isinstance(error, SourceChanged) and mirror is self._home
            if not self._stored.digests and (self._has_served or is_replaced):
                raise error
            self._failures.append(error)
