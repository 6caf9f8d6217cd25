"""Every error that stagein reports.

StageinError
├── NotReady             the destination cannot be used yet
│   ├── Held             an update is verified, but a job holds the destination
│   └── RotFound         a sync marks that file, and begins again
├── UsageError           bad arguments or config
│   └── ManifestError
├── SourceError          missing or denied
│   ├── SourceUnavailable    transient: resets, time-outs, 5xx
│   └── SourceChanged        replaced while it was being read
├── DataError            does not match its manifest, or is unsafe
│   └── HashMismatch
├── DestinationError     full, unwritable or in the way
├── Cancelled
└── ItemsFailed          some of the above, one for each item

A message names the object, the cause and the next step, and holds no secret.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar, cast

SHOWN_IN_A_MESSAGE = 20
R = TypeVar("R")


class StageinError(Exception):
    is_transient = False  # whether a retry can succeed
    max_wait = math.inf  # seconds for which a transient error is worth retrying
    result: Any = None  # what the run had done, if it failed after planning


class NotReady(StageinError):
    pass


class Held(NotReady):
    pass


class RotFound(NotReady):
    """A file that the run took from this disk is not as its record says."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} has changed on this disk. `stagein audit --repair` mends it."


class UsageError(StageinError):
    pass


class ManifestError(UsageError):
    pass


class SourceError(StageinError):
    pass


class SourceUnavailable(SourceError):
    is_transient = True


class SourceChanged(SourceError):
    pass


class DataError(StageinError):
    pass


class HashMismatch(DataError):
    pass


class DestinationError(StageinError):
    pass


class Cancelled(StageinError):
    def __init__(self, message: str = "Stopped. Run the same command to resume.") -> None:
        super().__init__(message)


class ItemsFailed(StageinError):
    def __init__(self, failures: Mapping[str, StageinError]) -> None:
        self.failures = dict(failures)
        causes = list(dict.fromkeys(map(str, self.failures.values())))
        heading = f"{len(self.failures)} items failed:"
        super().__init__(causes[0] if len(causes) == 1 else heading + bullets(causes))
        waits = [error.max_wait for error in self.failures.values() if error.is_transient]
        self.is_transient, self.max_wait = bool(waits), max(waits, default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures,)


def result_or_raise(run: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Calls `run`. Of an error that carries the run's result, that result is returned."""
    try:
        return run(*args, **kwargs)
    except StageinError as error:
        if error.result is None:
            raise
        return cast("R", error.result)


def bullets(lines: Iterable[str], most: int = SHOWN_IN_A_MESSAGE) -> str:
    """An indented list to end a message with."""
    rest = iter(lines)
    listed = list(islice(rest, most))
    if more := sum(1 for _ in rest):
        listed.append(f"and {more:,} more")
    return "".join(f"\n  {line}" for line in listed)
