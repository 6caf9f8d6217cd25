"""A dict that moves to a temporary file as it grows, so that memory stays flat."""

import pickle
import sqlite3
import threading
import weakref
from collections.abc import ItemsView, Iterable, Iterator, MutableMapping, ValuesView
from itertools import chain, repeat
from typing import Any, TypeVar, overload

from stagein.spool import no_scratch

V = TypeVar("V")
D = TypeVar("D")
MOST_IN_MEMORY = 4096  # values that are not written yet
_READ_AT_ONCE = 256
_ABSENT: Any = object()


class DiskDict(MutableMapping[str, V]):
    """It keeps the order of insertion, and any thread may use it.

    A large one gives copies of its values, so never change one. Add no key during an iteration.
    """

    def __init__(self, items: Iterable[tuple[str, V]] = ()) -> None:
        self._latest: dict[str, V] = {}
        self._table: sqlite3.Connection | None = None
        self._mutex = threading.Lock()
        for key, value in items:
            self[key] = value

    @overload
    def get(self, key: str, /) -> V | None: ...
    @overload
    def get(self, key: str, /, default: V | D) -> V | D: ...
    def get(self, key: str, /, default: Any = None) -> Any:
        with self._mutex:
            if key in self._latest or not self._table:
                return self._latest.get(key, default)
            query = "select value from items where key = ?"
            row = self._table.execute(query, (_encoded(key),)).fetchone()
        return pickle.loads(row[0]) if row else default

    def items(self) -> ItemsView[str, V]:
        return _Items(self)

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def sorted_items(self) -> Iterator[tuple[str, V]]:
        """By key."""
        if not self._table:
            return iter(sorted(self._latest.items()))
        return self._stored("key", b"")

    def __getitem__(self, key: str) -> V:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.get(key, _ABSENT) is not _ABSENT

    def __setitem__(self, key: str, value: V) -> None:
        with self._mutex:
            self._latest[key] = value
            if len(self._latest) >= MOST_IN_MEMORY:
                self._write()

    def __delitem__(self, key: str) -> None:
        with self._mutex:
            found = self._latest.pop(key, _ABSENT) is not _ABSENT
            if self._table:
                query = "delete from items where key = ?"
                found |= bool(self._table.execute(query, (_encoded(key),)).rowcount)
        if not found:
            raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._in_order())

    def __len__(self) -> int:
        with self._mutex:
            if not self._table:
                return len(self._latest)
            count: int = self._write().execute("select count(*) from items").fetchone()[0]
            return count

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def _in_order(self) -> Iterator[tuple[str, V]]:
        return self._stored("rowid", 0) if self._table else iter(list(self._latest.items()))

    def _stored(self, order: str, start: object) -> Iterator[tuple[str, V]]:
        """No cursor stays open between pages, so values may be replaced meanwhile."""
        for comparison in chain([">="], repeat(">")):
            query = f"select {order}, key, value from items where {order} {comparison} ?"
            with self._mutex:
                cursor = self._write().execute(
                    f"{query} order by 1 limit {_READ_AT_ONCE}", (start,)
                )
                rows = cursor.fetchall()
            if not rows:
                return
            for _, key, value in rows:
                yield key.decode(errors="surrogatepass"), pickle.loads(value)
            start = rows[-1][0]

    def _write(self) -> sqlite3.Connection:
        rows = ((_encoded(key), pickle.dumps(value)) for key, value in self._latest.items())
        try:
            if not self._table:
                table = sqlite3.connect("", check_same_thread=False)
                weakref.finalize(self, table.close)
                table.execute("pragma journal_mode = off")
                table.execute("create table items (key unique, value)")
                self._table = table
            self._table.executemany(
                "insert into items values (?, ?) "
                "on conflict (key) do update set value = excluded.value",
                rows,
            )
        except sqlite3.OperationalError as error:
            raise no_scratch(error) from None
        self._latest = {}
        return self._table


class _Items(ItemsView[str, V]):
    _mapping: DiskDict[V]

    def __iter__(self) -> Iterator[tuple[str, V]]:
        return self._mapping._in_order()


class _Values(ValuesView[V]):
    _mapping: DiskDict[V]

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping._in_order())


def _encoded(key: str) -> bytes:
    """These bytes sort as the text does, which need not be valid Unicode."""
    return key.encode(errors="surrogatepass")
