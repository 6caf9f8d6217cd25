"""The one retry loop. A caller says what is worth another try, and how long to wait before each."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from stagein.runtime.cancellation import sleep

T = TypeVar("T")
_chance = random.SystemRandom()  # a seeded job must keep its numbers, and its ranks must differ


def retry(action: Callable[[], T], delays: Iterable[float], when: Callable[[Exception], bool]) -> T:
    """Calls `action` again after each of `delays`, for as long as `when` accepts its error."""
    for delay in delays:
        try:
            return action()
        except Exception as error:
            if not when(error):
                raise
        sleep(delay)
    return action()


def backoff(first: float, longest: float = math.inf, jitter: float = 0) -> Iterator[float]:
    """Endless delays that double up to `longest`, each moved by up to the share `jitter`."""
    while True:
        yield jittered(first, jitter)
        first = min(2 * first, longest)


def jittered(delay: float, share: float) -> float:
    return delay * _chance.uniform(1 - share, 1 + share)
