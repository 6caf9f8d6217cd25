"""How many tiny items are fetched at once.

Over a slow link they mostly wait, and more at once is faster. Over a fast one the interpreter is
the limit, and each further thread only competes for the GIL. This process's share of a core tells
which holds.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from stagein.runtime.threads import ThreadPool

T = TypeVar("T")
THREADS_IN_A_BATCH = 32
FEWEST, MOST = 3, 64
_IDLE_BELOW, _BUSY_ABOVE = 0.5, 0.7  # of one core
_LOOK_EVERY_SECONDS = 0.2


class AdaptiveConcurrency:
    def __init__(self) -> None:
        self.limit = 2 * FEWEST
        self._pool = ThreadPool(MOST)
        self._active = 0
        self._turn = threading.Condition()
        self._looked = (time.monotonic(), time.process_time())

    def each(self, action: Callable[[T], None], items: Iterable[T]) -> None:
        """Runs `action` on every item. Calls that run at the same time share the limit."""
        queues = [iter(list(items))] * THREADS_IN_A_BATCH
        list(self._pool.imap(lambda queue: self._work(action, queue), queues))

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _work(self, action: Callable[[T], None], queue: Iterator[T]) -> None:
        """Works off the queue, and keeps its slot between items, since waking a thread is slow."""
        self._enter()
        try:
            for item in queue:
                action(item)
                if self._is_over_limit():
                    self._leave()
                    self._enter()
        finally:
            self._leave()

    def _enter(self) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._active < self.limit)
            self._active += 1

    def _leave(self) -> None:
        with self._turn:
            self._active -= 1
            self._turn.notify()

    def _is_over_limit(self) -> bool:
        with self._turn:
            if (elapsed := time.monotonic() - self._looked[0]) > _LOOK_EVERY_SECONDS:
                share = (time.process_time() - self._looked[1]) / elapsed
                self._looked = (time.monotonic(), time.process_time())
                if share < _IDLE_BELOW:
                    self.limit = min(MOST, self.limit * 3 // 2)
                    self._turn.notify(self.limit - self._active)
                elif share > _BUSY_ABOVE:
                    self.limit = max(FEWEST, self.limit * 3 // 4)
            return self._active > self.limit
