"""When a step is tried again. The Prefect tasks and --no-prefect share this policy.

A step fails only after each of its ranges has been retried. Its pauses are short, since Prefect
cannot cut one off, and Cancel must take effect within 5 s.
"""

import logging
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from stagein.errors import StageinError
from stagein.runtime.retry import backoff, retry

T = TypeVar("T")
RETRIES = 3
DELAYS = [1.0, 2.0, 3.0]  # the last one repeats
JITTER = 0.2
_log = logging.getLogger(__name__)


def should_retry(title: str, error: BaseException) -> bool:
    """Whether another try can help. If so, it logs why there will be one."""
    if not (isinstance(error, StageinError) and error.is_transient):
        return False
    _log.warning("%s failed, and will be tried again: %s", title, error)
    return True


def with_retries(title: str, action: Callable[[], T]) -> T:
    delays = islice(backoff(DELAYS[0], DELAYS[-1], JITTER), RETRIES)
    return retry(action, delays, lambda error: should_retry(title, error))
