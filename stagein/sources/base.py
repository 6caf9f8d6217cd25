"""The one small interface behind which every kind of source sits. All of it is thread-safe."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from stagein import machine
from stagein.model import Digests, SourceObject
from stagein.sources.redaction import redact

DEFAULT_STALL_TIMEOUT = 30.0
STAT_THREADS = max(16, machine.cores())


@dataclass(frozen=True)
class ReadPolicy:
    stall_timeout: float = DEFAULT_STALL_TIMEOUT
    limit_rate: int | None = None  # bytes a second, over all of a source's connections
    on_bytes: Callable[[int], None] = lambda count: None  # object bytes received, repeats too
    requester_pays: bool = False
    may_stream: bool = True  # where there are no ranges, read an object's pieces from one stream
    allow_damage: bool = False  # take what is there, even a page or a pointer in the data's place


class ObjectReader(ABC):
    """Reads one version of one object."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` with the bytes at `offset`, asking again where that can help.

        Raises SourceChanged rather than give bytes of another version, unless the object has
        digests: then the caller's hash decides.
        """

    def close(self) -> None:  # noqa: B027
        """Close a stream or file that reads have kept open."""


class Source(ABC):
    """A folder of objects. Names are relative to it, and are never patterns."""

    url: str  # free of secrets
    _given_url = ""  # with them, if it has any
    tag_name = "etag"  # what its objects' tags are
    allows_damage = False  # as the policy that it was opened with does

    @property
    def pinned_url(self) -> str:
        """The URL that opens this same version again. It may hold secrets."""
        return self._given_url or self.url

    @property
    def revision(self) -> str | None:
        """The commit that is read, for a source that has commits."""
        return None

    @property
    def leading_mirror(self) -> int:
        """Among the URLs that it was opened with, the first that is in reach."""
        return 0

    def subject(self, name: str) -> str:
        """How messages name an object."""
        url = f"{self.url.rstrip('/')}/{name}"
        return redact(url) if "?" in name else url  # a store takes a signature for part of a name

    def is_served(self, name: str) -> bool:
        """Whether a web server has it. Unlike a store, that may answer with a page of its own."""
        return False

    @abstractmethod
    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        """The size, tag and any digests that the source states. Missing names are left out."""

    @abstractmethod
    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject] | None:
        """The objects in `folder` by name, or None if this source cannot or may not list."""

    @abstractmethod
    def open(self, stored: SourceObject) -> ObjectReader:
        """A reader of the version with `stored`'s size and tag, or else of the first one seen."""

    def stated_digests(self, stored: SourceObject) -> Digests:
        """The store's own checksum of the version with `stored`'s tag, if it has one."""
        return ()

    def switch_copy(self, name: str) -> SourceObject | None:
        """Moves to the next mirror that has the object, because this copy is damaged."""
        return None

    def close(self) -> None:  # noqa: B027
        """Close the connections."""


def read_object(source: Source, stored: SourceObject, most: int = sys.maxsize) -> bytearray:
    """An object's bytes, or the first `most` of them."""
    content = bytearray(min(stored.size or 0, most))
    with closing(source.open(stored)) as reader:
        reader.read_into(0, memoryview(content))
    return content
