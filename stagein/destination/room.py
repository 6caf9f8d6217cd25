"""Whom a sync may ask for more disk. A node answers by evicting other data sets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Is given the bytes that are missing. Frees them all, or else nothing.
_make_room: ContextVar[Callable[[int], None] | None] = ContextVar("make_room", default=None)


@contextmanager
def room_scope(make_room: Callable[[int], None]) -> Iterator[None]:
    token = _make_room.set(make_room)
    try:
        yield
    finally:
        _make_room.reset(token)


def ask_for_room(missing: int) -> None:
    if make_room := _make_room.get():
        make_room(missing)
