"""The objects of a URL list, each at URLs of its own. The usual sources carry their bytes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from stagein.model import SourceObject
from stagein.runtime.threads import parallel_map
from stagein.sources.base import STAT_THREADS, ObjectReader, Source
from stagein.sources.failures import Denied
from stagein.sources.mirrors import Mirrors
from stagein.sources.tags import own_tag, tied_tag
from stagein.sources.urls import S3, WEB, protocol_of, split_url, url_parts

LISTED = "listed:"  # before a list's URL, it makes the URL of the source of the list's objects
# Further hosts get a new connection for each request, or a long list would use up all descriptors.
MOST_HOSTS_KEPT_ALIVE = 32


class ListedName(str):
    """An object's path in the destination, which carries the URLs that it comes from.

    So an item takes its URLs along to another process, and no message or record can show them.
    """

    __slots__ = ("urls",)
    urls: tuple[str, ...]  # mirrors, tried in order; may hold secrets

    @classmethod
    def of(cls, path: str, urls: Sequence[str]) -> Self:
        name = cls(path)
        name.urls = tuple(urls)
        return name


class ListedSource(Source):
    """Finds each `ListedName` at its own URLs. Any other name is missing."""

    def __init__(self, url: str, open_root: Callable[[str], Source]) -> None:
        self.url = url.removeprefix(LISTED)
        self._open_root = open_root
        self._roots: dict[str, Source] = {}
        self._routes: dict[tuple[str, ...], Source] = {}  # by the roots of a name's URLs
        self._lock = threading.Lock()

    def subject(self, name: str) -> str:
        return self._route(name).subject(name) if isinstance(name, ListedName) else name

    def is_served(self, name: str) -> bool:
        return any(protocol_of(url) in WEB for url in _urls_of(name))

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        groups = defaultdict(list)
        for name in names:
            if isinstance(name, ListedName):
                groups[self._route(name)].append(name)
        answers = parallel_map(lambda route: route.stat(groups[route]), groups, STAT_THREADS)
        return {name: stored for found in answers for name, stored in found.items()}

    def list(self, folder: str = "", recursive: bool = False) -> None:
        return None

    def open(self, stored: SourceObject) -> ObjectReader:
        return self._route(stored.name).open(stored)

    def switch_copy(self, name: str) -> SourceObject | None:
        return self._route(name).switch_copy(name)

    def close(self) -> None:
        for root in self._roots.values():
            root.close()

    def _route(self, name: str) -> Source:
        roots = tuple(_split(url)[0] for url in _urls_of(name))
        with self._lock:
            if roots not in self._routes:
                copies = [_NthUrl(self._root(root), n) for n, root in enumerate(roots)]
                self._routes[roots] = Mirrors(copies) if copies[1:] else copies[0]
            return self._routes[roots]

    def _root(self, url: str) -> Source:
        if url not in self._roots:
            self._roots[url] = self._open_root(url)
            if len(self._roots) > MOST_HOSTS_KEPT_ALIVE:
                self._roots[url].close()  # it still answers
        return self._roots[url]


class _NthUrl(Source):
    """One host, bucket or folder, which is asked for each name by the name's nth URL."""

    def __init__(self, root: Source, position: int) -> None:
        self.url = root.url
        self._root, self._position = root, position

    def subject(self, name: str) -> str:
        return self._root.subject(self._name_there(name))

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        there = {name: self._name_there(name) for name in names}

        def renamed(found: dict[str, SourceObject]) -> dict[str, SourceObject]:
            return {n: self._renamed(found[there[n]], n) for n in names if there[n] in found}

        try:
            return renamed(self._root.stat([*there.values()]))
        except Denied as denial:
            denial.found = denial.found and renamed(denial.found)
            raise

    def list(self, folder: str = "", recursive: bool = False) -> None:
        return None

    def open(self, stored: SourceObject) -> ObjectReader:
        name = self._name_there(stored.name)
        return self._root.open(replace(stored, name=name, tag=own_tag(stored.tag)))

    def _name_there(self, name: str) -> str:
        return _split(_urls_of(name)[self._position])[1]

    def _renamed(self, stored: SourceObject, name: str) -> SourceObject:
        return replace(stored, name=name, tag=tied_tag(stored.tag, _urls_of(name)[self._position]))


def _urls_of(name: str) -> tuple[str, ...]:
    assert isinstance(name, ListedName), "a listed name was rebuilt from its text"
    return name.urls


def _split(url: str) -> tuple[str, str]:
    """The URL of the source to open, and the name to ask it for."""
    protocol = protocol_of(url)
    if protocol not in (*WEB, *S3):
        return split_url(url)
    root, path, query = url_parts(url)
    return root, path.removeprefix("/") + query
