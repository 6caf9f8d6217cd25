"""Asks again, with back-off and jitter, when asking again can help."""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from stagein.errors import SourceUnavailable, raise_if_set
from stagein.sources.base import ObjectReader
from stagein.sources.failures import Hiccup
from stagein.sources.waiting import pause

# About how long all the pauses between attempts take together.
PATIENCE_SECONDS = 10.0
MOST_ATTEMPTS = 8
# Attempts that are slow to fail, such as time-outs, use up the patience after this many.
FEWEST_ATTEMPTS = 3

T = TypeVar("T")
log = logging.getLogger(__name__)


class Throttled(Hiccup):
    """The host said how long to wait. That time does not use up the patience."""


def retrying(attempt: Callable[[], T], subject: str, stop: threading.Event) -> T:
    attempts, started = 0, time.monotonic()
    while True:
        raise_if_set(stop)
        try:
            return attempt()
        except SourceUnavailable as error:
            failure = error
        attempts += 1
        if isinstance(failure, Throttled):
            started = time.monotonic()
        is_late = attempts >= FEWEST_ATTEMPTS and time.monotonic() - started > PATIENCE_SECONDS
        if is_late or attempts == MOST_ATTEMPTS:
            raise _given_up(failure, subject, attempts) from None
        log.debug("Asking again for %s: %s", subject, failure)
        pause(PATIENCE_SECONDS * 2 ** (attempts - MOST_ATTEMPTS) * random.uniform(0.6, 1.4), stop)


def _given_up(failure: SourceUnavailable, subject: str, attempts: int) -> SourceUnavailable:
    if not isinstance(failure, Hiccup):
        return failure
    return SourceUnavailable(
        f"{subject} is out of reach after {attempts} attempts: {failure}. "
        "Check the network and the server, then run the command again to resume."
    )


class RetryingReader(ObjectReader):
    def __init__(self, reader: ObjectReader, subject: str, stop: threading.Event) -> None:
        self._reader = reader
        self._subject = subject
        self._stop = stop

    def read_into(self, offset: int, buffer: memoryview) -> None:
        retrying(lambda: self._reader.read_into(offset, buffer), self._subject, self._stop)

    def close(self) -> None:
        self._reader.close()
