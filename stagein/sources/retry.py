"""Retries one request or one range, with back-off and jitter."""

import logging
import time
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from stagein.errors import SourceUnavailable
from stagein.progress import current_progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.retry import backoff, retry
from stagein.sources.base import ObjectReader
from stagein.sources.failures import TransientError, waiting

# About how long all the pauses between attempts take together.
RETRY_SECONDS = 10.0
MOST_ATTEMPTS = 8
# Slow failures, such as time-outs, stop at RETRY_SECONDS, but not before this many attempts.
FEWEST_ATTEMPTS = 3

T = TypeVar("T")
log = logging.getLogger(__name__)


class Throttled(TransientError):
    """The host said how long to wait. That time does not count towards RETRY_SECONDS."""


def retrying(attempt: Callable[[], T], subject: str) -> T:
    attempts, started = 1, time.monotonic()

    def should_retry(failure: Exception) -> bool:
        nonlocal attempts, started
        if isinstance(failure, Throttled):
            started = time.monotonic()
        is_late = attempts >= FEWEST_ATTEMPTS and time.monotonic() - started > RETRY_SECONDS
        if is_late or not isinstance(failure, SourceUnavailable):
            return False
        log.debug("Retrying %s: %s", subject, failure)
        current_progress().count_retry()
        attempts += 1
        return True

    raise_if_cancelled()
    delays = backoff(RETRY_SECONDS / 2 ** (MOST_ATTEMPTS - 1), jitter=0.4)
    try:
        return retry(attempt, islice(delays, MOST_ATTEMPTS - 1), should_retry)
    except TransientError as failure:
        unavailable = SourceUnavailable(
            f"{subject} is out of reach after {attempts} attempts: {failure}. "
            "Check the network and the server, then run the command again to resume."
        )
        raise waiting(failure.max_wait, unavailable) from None


class RetryingReader(ObjectReader):
    """Makes a reader of a function that makes one attempt at a read."""

    def __init__(self, read_once: Callable[[int, memoryview], None], subject: str) -> None:
        self._read_once, self._subject = read_once, subject

    def read_into(self, offset: int, buffer: memoryview) -> None:
        retrying(lambda: self._read_once(offset, buffer), self._subject)
