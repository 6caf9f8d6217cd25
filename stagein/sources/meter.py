"""Counts the bytes of every object, and holds them to the rate limit."""

import threading
import time
from collections.abc import Callable

from stagein.runtime.cancellation import raise_if_cancelled, sleep
from stagein.sources.base import ReadPolicy

LARGEST_STEP = 2 << 20
SMALLEST_STEP = 1 << 10
# Under a limit, a step is this share of a second's bytes, and so is the burst after a lull.
STEP_SECONDS = 0.05


class Meter:
    def __init__(self, policy: ReadPolicy, largest_step: int = LARGEST_STEP) -> None:
        self.policy = policy
        step = int(policy.limit_rate * STEP_SECONDS) if policy.limit_rate else largest_step
        self._step = max(SMALLEST_STEP, min(largest_step, step))
        self._next_read_at = 0.0
        self._lock = threading.Lock()

    def fill(self, buffer: memoryview, read_into: Callable[[memoryview], int]) -> int:
        """Calls `read_into` until `buffer` is full or the bytes end. Returns how many came."""
        filled = 0
        while filled < len(buffer) and (count := read_into(buffer[filled : filled + self._step])):
            filled += count
            self.policy.on_bytes(count)
            if rate := self.policy.limit_rate:
                sleep(self._delay_after(count / rate))
            raise_if_cancelled()
        return filled

    def _delay_after(self, seconds: float) -> float:
        with self._lock:
            now = time.monotonic()
            start = max(self._next_read_at, now - STEP_SECONDS)
            self._next_read_at = start + seconds
            return self._next_read_at - now
