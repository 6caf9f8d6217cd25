"""How much a share gives at once: to how many children, and how fast. It runs in one loop."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from itertools import count

from stagein.model import PIECE_BYTES
from stagein.peers.protocol import HASH_DIGITS, MOST_SPANS, Full, NotYet
from stagein.sources.meter import SMALLEST_STEP, STEP_SECONDS

_TURN_BYTES = PIECE_BYTES + MOST_SPANS * HASH_DIGITS
KEPT_SECONDS = 3.0  # a child keeps its place for this long after its last request


class Children:
    def __init__(self, most: int) -> None:
        self._most = most
        self._requests = Counter[str]()
        self._seen: dict[str, float] = {}

    @contextmanager
    def serving(self, child: str) -> Iterator[None]:
        """Raises Full if there is no place for this child."""
        recent = time.monotonic() - KEPT_SECONDS
        self._seen = {c: at for c, at in self._seen.items() if at > recent or self._requests[c]}
        if child not in self._seen and len(self._seen) >= self._most:
            raise Full
        self._seen[child] = time.monotonic()
        self._requests[child] += 1
        try:
            yield
        finally:
            self._seen[child] = time.monotonic()
            self._requests -= Counter([child])


class Pacer:
    """Holds all answers to one rate by sending one piece at a time, the lowest offset first.

    Pieces that shared the rate would all end late, and a child can pass on only whole ones.
    """

    def __init__(self, rate: int | None) -> None:
        self._rate = rate
        self._free_at = 0.0
        self._waiting: set[tuple[int, int]] = set()
        self._arrivals = count()

    async def steps(
        self, length: int, offset: int, deadline: float = math.inf
    ) -> AsyncGenerator[tuple[int, int], None]:
        """Yields the start and the size of each step of an answer, when it is due.

        Raises NotYet in place of the first if that is not before the deadline.
        """
        for first in range(0, length, _TURN_BYTES):
            size = min(_TURN_BYTES, length - first)
            if not self._rate:
                yield first, size
                continue
            began = await self._turn(size / self._rate, -1 if first else offset, deadline)
            deadline, ends = math.inf, self._free_at
            step = max(SMALLEST_STEP, int(self._rate * STEP_SECONDS))
            try:
                for done in range(0, size, step):
                    await asyncio.sleep(began + done / self._rate - time.monotonic())
                    yield first + done, min(step, size - done)
            except BaseException:
                if self._free_at == ends:
                    self._free_at = min(ends, time.monotonic())
                raise

    async def _turn(self, seconds: float, offset: int, deadline: float) -> float:
        """Reserves the link for this long. Returns from when."""
        self._waiting.add(place := (offset, next(self._arrivals)))
        try:
            while (now := time.monotonic()) < self._free_at or place != min(self._waiting):
                if now > deadline:
                    raise NotYet
                await asyncio.sleep(min(1.0, max(0.001, self._free_at - now)))
        finally:
            self._waiting.remove(place)
        began = max(self._free_at, now - STEP_SECONDS)
        self._free_at = began + seconds
        return began
