"""Ways to wait that end when the run is told to stop."""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from stagein import machine
from stagein.errors import Cancelled, raise_if_set

POLL_SECONDS = 0.2
NAMES_AT_ONCE = max(16, machine.cores())

T = TypeVar("T")


def pause(seconds: float, stop: threading.Event) -> None:
    if stop.is_set() or (seconds > 0 and stop.wait(seconds)):
        raise Cancelled


def in_parallel(ask: Callable[[str], T], names: Iterable[str]) -> Generator[T, None, None]:
    """The answers in order. After an error, or once it is closed, nothing more is asked."""
    has_ended = threading.Event()

    def ask_unless_ended(name: str) -> list[T]:
        try:
            return [] if has_ended.is_set() else [ask(name)]
        except BaseException:
            has_ended.set()
            raise

    with ThreadPoolExecutor(NAMES_AT_ONCE, "stagein-stat") as pool:
        try:
            for answers in pool.map(ask_unless_ended, dict.fromkeys(names)):
                yield from answers
        finally:
            has_ended.set()


def interruptibly(
    call: Callable[[], T],
    stop: threading.Event,
    timeout: float | None = None,
    discard: Callable[[], object] = lambda: None,
) -> T:
    """Makes a call that cannot be interrupted, in a thread that can be left behind.

    If no result is returned, `discard` runs once the call has ended.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    raise_if_set(stop)
    started = time.monotonic()
    threading.Thread(target=run, name="stagein-source", daemon=True).start()
    try:
        while not wait([outcome], POLL_SECONDS).done:
            raise_if_set(stop)
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"no answer for {timeout:g} s")
        return outcome.result()
    except BaseException:
        outcome.add_done_callback(lambda _: discard())
        raise
