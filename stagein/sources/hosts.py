"""How long a host is worth waiting for, judged by the best answer that it gave this process."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from stagein.errors import SourceError, SourceUnavailable

# The `max_wait` that each outcome earns. A gateway's error does not prove that the source exists.
NO_ANSWER, ERROR_ANSWER, REAL_ANSWER = 0.0, 60.0, math.inf
_outcomes: defaultdict[Hashable, set[float]] = defaultdict(set)


@contextmanager
def contacting(host: Hashable) -> Iterator[None]:
    """Notes how one request ends, and raises a transient error's `max_wait` to the host's best."""
    outcomes = _outcomes[host]
    try:
        yield
    except SourceUnavailable as error:
        outcomes.add(error.max_wait)
        error.max_wait = max(outcomes)
        raise
    except SourceError:
        outcomes.add(REAL_ANSWER)
        raise
    outcomes.add(REAL_ANSWER)
