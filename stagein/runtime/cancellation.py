"""Cancellation, carried by the context instead of by arguments.

Code inside `cancel_scope` sees that scope's event, and so do the threads that it starts through
`stagein.runtime.threads`. Scopes nest: cancelling one cancels those inside it.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stagein.errors import Cancelled, UsageError

POLL_SECONDS = 0.2  # how long any wait may go without looking for a cancellation
_scopes: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_scopes", default=())


@contextmanager
def cancel_scope(event: threading.Event | None = None) -> Iterator[threading.Event]:
    """Yields the event that cancels the work inside."""
    event = event or threading.Event()
    token = _scopes.set((*_scopes.get(), event))
    try:
        yield event
    finally:
        _scopes.reset(token)


@contextmanager
def cancelled_by(event: threading.Event | None) -> Iterator[None]:
    """A scope for the event that a caller of the API has given, if any."""
    if event is None:
        yield
        return
    if not isinstance(event, threading.Event):
        raise UsageError("`cancel` must be a threading.Event. In asyncio, use stagein.run_async.")
    with cancel_scope(event):
        raise_if_cancelled()
        yield


def current_scope() -> threading.Event | None:
    return next(reversed(_scopes.get()), None)


@contextmanager
def detached() -> Iterator[None]:
    """Shields the work inside from every scope around it."""
    token = _scopes.set(())
    try:
        yield
    finally:
        _scopes.reset(token)


def is_cancelled() -> bool:
    return any(map(threading.Event.is_set, _scopes.get()))


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise Cancelled


def sleep(seconds: float) -> None:
    """Like `time.sleep`, but raises Cancelled."""
    deadline = time.monotonic() + seconds
    raise_if_cancelled()
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        raise_if_cancelled()


def poll(interval: float, timeout: float = math.inf) -> Iterator[None]:
    """Yields at once, and then after each `interval` until the time is up. Raises Cancelled."""
    deadline = time.monotonic() + timeout
    yield
    while (left := deadline - time.monotonic()) > 0:
        sleep(min(interval, left))
        yield
