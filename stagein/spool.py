"""Lists and look-ups that move to temporary files as they grow, so that memory stays flat.

The files have no names, so they go with their objects, or with a process that is killed.
"""

import heapq
import json
import os
import pickle
import sqlite3
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, groupby, islice, pairwise
from operator import eq, itemgetter
from typing import Any, NamedTuple, TypeVar, overload

from stagein.errors import DestinationError

T = TypeVar("T")
MOST_IN_MEMORY = 16_384  # values of one list
PAGE_VALUES = 128
_PAGES_AT_HAND = 32


def batched(values: Iterable[T], most: int = 0) -> Iterator[list[T]]:
    """Lists of `most` values, or else of as many as may be in memory."""
    rest = iter(values)
    while batch := list(islice(rest, most or MOST_IN_MEMORY)):
        yield batch


def json_list(values: Iterable[object]) -> Iterator[str]:
    """`json.dumps(list(values))`, in pieces."""
    yield "["
    for number, batch in enumerate(batched(values, PAGE_VALUES)):
        yield ", " * bool(number) + json.dumps(batch)[1:-1]
    yield "]"


def no_scratch(cause: object) -> DestinationError:
    return DestinationError(
        f"Cannot keep a long list in a temporary file: {cause}. Set TMPDIR to a folder with room."
    )


class _File:
    """Pages, end to end. One thread writes, and any may read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, values: Sequence[object]) -> "_Stored":
        content, offset = pickle.dumps(values, pickle.HIGHEST_PROTOCOL), self._file.tell()
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]
        return _Stored(self, offset, len(content))

    def read(self, offset: int, size: int) -> Any:
        return pickle.loads(os.pread(self._file.fileno(), size, offset))


class _Stored(NamedTuple):
    file: _File
    offset: int
    size: int


class _Lazy(Sequence[T]):  # noqa: PLW1641 (as a list, it has no hash)
    """It equals a list or tuple of the same values, and reaches another process as a list."""

    def _at(self, position: int) -> T:
        raise NotImplementedError

    @overload
    def __getitem__(self, where: int) -> T: ...
    @overload
    def __getitem__(self, where: slice) -> Sequence[T]: ...
    def __getitem__(self, where: int | slice) -> T | Sequence[T]:
        chosen = range(len(self))[where]
        return self._at(chosen) if isinstance(chosen, int) else Subset(self, chosen)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Lazy | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(map(eq, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= PAGE_VALUES else f"<{len(self):,} values>"


class Spool(_Lazy[T]):
    """A list that only grows. A long one gives copies of its values, so never change one.

    Reading in order is quick, and a jump costs a page. `bulky` values each have a page, on disk.
    """

    def __init__(self, values: Iterable[T] = (), bulky: bool = False) -> None:
        self._page_values, self._most = (1, 1) if bulky else (PAGE_VALUES, MOST_IN_MEMORY)
        self._pages: list[list[T] | _Stored] = []  # the full ones
        self._tail: list[T] = []
        self._file: _File | None = None
        self._at_hand: dict[int, list[T]] = {}
        self.extend(values)

    def append(self, value: T) -> None:
        self._tail.append(value)
        if len(self._tail) == self._page_values:
            self._turn_page()

    def extend(self, values: Iterable[T]) -> None:
        rest = iter(values)
        while True:
            self._tail += islice(rest, self._page_values - len(self._tail))
            if len(self._tail) < self._page_values:
                return
            self._turn_page()

    def patched(self, changes: Iterable[tuple[int, T]]) -> "Spool[T]":
        """A copy with these values at these rising positions. It shares the other pages."""
        copy = Spool[T]()
        copy._page_values, copy._most = self._page_values, self._most
        copy._pages, copy._tail = self._pages[:], self._tail[:]
        for number, group in groupby(changes, lambda change: change[0] // self._page_values):
            is_full = number < len(self._pages)
            page = self._page(number)[:] if is_full else copy._tail
            for position, value in group:
                page[position % self._page_values] = value
            if is_full:
                copy._pages[number] = copy._store(page) if len(self) > self._most else page
        return copy

    def between(self, start: int, stop: int) -> Iterator[T]:
        first, skipped = divmod(start, self._page_values)
        pages = map(self._page, range(first, len(self._pages) + 1))
        return islice(chain.from_iterable(pages), skipped, skipped + stop - start)

    def __len__(self) -> int:
        return len(self._pages) * self._page_values + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        return self.between(0, len(self))

    def _at(self, position: int) -> T:
        number, place = divmod(position, self._page_values)
        if number == len(self._pages):
            return self._tail[place]
        if (page := self._at_hand.get(number)) is None:
            if len(self._at_hand) >= _PAGES_AT_HAND:
                self._at_hand = {}
            page = self._at_hand[number] = self._page(number)
        return page[place]

    def _page(self, number: int) -> list[T]:
        page = self._pages[number] if number < len(self._pages) else self._tail
        return page if isinstance(page, list) else page.file.read(page.offset, page.size)

    def _turn_page(self) -> None:
        self._pages.append(self._tail)
        self._tail = []
        if len(self) > self._most:
            for number in range(len(self._pages) - 1 if self._file else 0, len(self._pages)):
                if isinstance(page := self._pages[number], list):
                    self._pages[number] = self._store(page)

    def _store(self, page: list[T]) -> _Stored:
        try:
            self._file = self._file or _File()
            return self._file.write(page)
        except OSError as error:
            raise no_scratch(error.strerror) from None


class Subset(_Lazy[T]):
    """The values at some positions of a list, which are not copied."""

    def __init__(self, values: Sequence[T], positions: Iterable[int]) -> None:
        self._values = values
        self._positions = positions if isinstance(positions, range) else array("I", positions)

    @staticmethod
    def where(values: Sequence[T], accepts: Callable[[T], object]) -> "Subset[T]":
        return Subset(values, (at for at, value in enumerate(values) if accepts(value)))

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[T]:
        values = self._values
        return map(values._at if isinstance(values, _Lazy) else values.__getitem__, self._positions)

    def _at(self, position: int) -> T:
        return self._values[self._positions[position]]


class Mapped(_Lazy[T]):
    """What a function makes of each value of a list, anew whenever it is asked for."""

    def __init__(self, function: Callable[[Any], T], values: Sequence[Any]) -> None:
        self._function, self._values = function, values

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._values)

    def _at(self, position: int) -> T:
        return self._function(self._values[position])


def sorted_spool(values: Iterable[T], key: Callable[[T], Any] = lambda value: value) -> Spool[T]:
    """`sorted`, by runs that fit in memory. They are merged unless they are in order already."""
    runs, ends, is_in_order = Spool[T](), [0], True
    for run in batched(values):
        run.sort(key=key)
        is_in_order = is_in_order and not (runs and key(run[0]) < key(runs[-1]))
        runs.extend(run)
        ends.append(len(runs))
        run.clear()
    if is_in_order:
        return runs
    return Spool(heapq.merge(*(runs.between(*span) for span in pairwise(ends)), key=key))


class Keys(Set[str]):
    """A set of texts that knows the positions at which each was given. None is passed over."""

    def __init__(self, keys: Iterable[str | None] = ()) -> None:
        self._mutex = threading.Lock()
        self._table: sqlite3.Connection | None = None
        rows = ((_storable(key), at) for at, key in enumerate(keys) if key is not None)
        if (first := next(rows, None)) is None:
            return
        self._table = table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, table.close)
        try:
            table.execute("pragma journal_mode = off")
            table.execute("create table keys (key, position integer primary key)")
            table.executemany("insert into keys values (?, ?)", chain([first], rows))
            table.execute("create index by_key on keys (key)")
        except sqlite3.OperationalError as error:
            raise no_scratch(error) from None

    def position(self, key: str) -> int | None:
        """The first one."""
        if self._table is None:
            return None
        query = "select position from keys where key = ? order by position limit 1"
        with self._mutex:
            row = self._table.execute(query, (_storable(key),)).fetchone()
        return row[0] if row else None

    def positions(self, key: str) -> list[int]:
        query = "select position from keys where key = ? order by position"
        return [at for (at,) in self._rows(query, _storable(key))] if self else []

    def repeats(self) -> Iterator[Iterator[int]]:
        """The rising positions of each key that was given more than once."""
        rows = self._rows(
            "select key, position from keys where key in "
            "(select key from keys group by key having count(*) > 1) order by key, position"
        )
        return (map(itemgetter(1), group) for _, group in groupby(rows, itemgetter(0)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.position(key) is not None

    def __iter__(self) -> Iterator[str]:
        for (key,) in self._rows("select distinct key from keys"):
            yield key if isinstance(key, str) else key.decode(errors="surrogatepass")

    def __len__(self) -> int:
        return sum(count for (count,) in self._rows("select count(distinct key) from keys"))

    def __bool__(self) -> bool:
        return self._table is not None

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        if self._table is None:
            return
        with self._mutex:
            cursor = self._table.execute(query, values)
        while True:
            with self._mutex:
                rows = cursor.fetchmany(PAGE_VALUES)
            if not rows:
                return
            yield from rows


def _storable(key: str) -> str | bytes:
    """SQLite's text must be valid Unicode, which a file's name need not be."""
    return key if key.isascii() else key.encode(errors="surrogatepass")


class Index(Mapping[str, T]):
    """Finds the first value of a list that has a key. Those whose key is None cannot be found."""

    def __init__(self, values: Sequence[T], key: Callable[[T], str | None]) -> None:
        self._values, self._keys = values, Keys(map(key, values))

    def get(self, key: str, default: Any = None) -> T | None:  # type: ignore[override]
        position = self._keys.position(key)
        return default if position is None else self._values[position]

    def __getitem__(self, key: str) -> T:
        if (position := self._keys.position(key)) is None:
            raise KeyError(key)
        return self._values[position]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
