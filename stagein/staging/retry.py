"""When a step is tried again. The Prefect tasks and --no-prefect share this policy.

A step fails only after each of its ranges has been retried. It is then retried for as long as
--retry-for allows, with short pauses: Prefect cannot cut one off, and Cancel must work within 5 s.
"""

import logging
import math
import time
from collections.abc import Callable
from itertools import chain, islice, repeat
from typing import TypeVar

from stagein.errors import StageinError
from stagein.progress import Progress
from stagein.runtime.retry import jittered, retry

T = TypeVar("T")
RETRIES = 100_000  # days of them, so that it is the time that ends them
DELAYS = [1.0, 2.0, 3.0]  # the last one repeats
JITTER = 0.2
_log = logging.getLogger(__name__)


class RetryPolicy:
    """Limits a run's retries by one clock, which restarts whenever any step gets further."""

    def __init__(self, retry_for: float, progress: Progress) -> None:
        self._retry_for, self._progress = retry_for, progress
        self._failing_since = -math.inf
        self._warned_at: dict[str, float] = {}

    def should_retry(self, title: str, error: BaseException) -> bool:
        """Whether another try can help. If so, the log and the progress say that the run waits."""
        if not (isinstance(error, StageinError) and error.is_transient):
            return False
        now = time.monotonic()
        if self._failing_since < self._progress.advanced_at:
            self._failing_since = now
        deadline = self._failing_since + min(self._retry_for, error.max_wait)
        if now >= deadline:
            return False
        if self._warned_at.get(title, -math.inf) < self._failing_since:
            self._warned_at[title] = now
            _log.warning("%s failed, and will be tried again: %s", title, error)
        self._progress.count_retry()
        self._progress.wait_until(deadline)
        return True

    def call(self, title: str, action: Callable[[], T]) -> T:
        """Calls `action`, and retries it as a task would."""
        pauses = islice(chain(DELAYS, repeat(DELAYS[-1])), RETRIES)
        delays = (jittered(pause, JITTER) for pause in pauses)
        return retry(action, delays, lambda error: self.should_retry(title, error))
