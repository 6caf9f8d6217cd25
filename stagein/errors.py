"""Every error that stagein reports.

StageinError
├── NotReady             the destination cannot be used yet
│   └── Held             an update is verified, but a job holds the destination
├── UsageError           bad arguments or config
│   └── ManifestError
├── SourceError          missing or denied
│   ├── SourceUnavailable    may pass: resets, time-outs, 5xx
│   └── SourceChanged        replaced while it was being read
├── DataError            does not match its manifest, or is unsafe
│   └── HashMismatch
├── DestinationError     full, unwritable or in the way
├── Cancelled
└── ItemsFailed          some of the above, one for each item

A message names the object, the cause and the next step, and holds no secret.
"""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

SHOWN_IN_A_MESSAGE = 20


class StageinError(Exception):
    @property
    def may_pass(self) -> bool:
        """Whether trying again later can succeed."""
        return False


class NotReady(StageinError):
    pass


class Held(NotReady):
    pass


class UsageError(StageinError):
    pass


class ManifestError(UsageError):
    pass


class SourceError(StageinError):
    pass


class SourceUnavailable(SourceError):
    @property
    def may_pass(self) -> bool:
        return True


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

    @property
    def may_pass(self) -> bool:
        return any(error.may_pass for error in self.failures.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures,)


def raise_if_set(stop: threading.Event) -> None:
    if stop.is_set():
        raise Cancelled


def bullets(lines: Iterable[str], most: int = SHOWN_IN_A_MESSAGE) -> str:
    """An indented list to end a message with."""
    listed = list(lines)
    if len(listed) > most:
        listed[most:] = [f"and {len(listed) - most:,} more"]
    return "".join(f"\n  {line}" for line in listed)
