"""The errors of sources, and the one boundary at which a dependency's errors become ours."""

import errno
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stagein.errors import SourceChanged, SourceError, SourceUnavailable, StageinError, UsageError
from stagein.model import SourceObject
from stagein.sources.redaction import redact, scrub

Transient = TypeVar("Transient", bound=SourceUnavailable)
_REMOTE_IO = getattr(errno, "EREMOTEIO", errno.EIO)
_BUSY_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ESTALE, _REMOTE_IO}
_NETWORK_ERRNOS = {errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}
# Known by name, so that telling them apart imports neither botocore, aiohttp nor httpx.
_NETWORK_CLASSES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "EOFError",
    "HTTPClientError",
    "TimeoutError",
    "TransportError",
    "gaierror",
}
# The `max_wait` that each outcome earns. A gateway's error does not prove that the source exists.
NO_ANSWER, ERROR_ANSWER, REAL_ANSWER = 0.0, 60.0, math.inf
_outcomes: defaultdict[Hashable, set[float]] = defaultdict(set)  # by host


class Missing(SourceError):
    pass


class Denied(SourceError):
    found: dict[str, SourceObject] | None = None  # by a `stat` that asked for all its names


class Unconfirmed(SourceUnavailable):
    """The mirrors that answered lack something, and another is out of reach."""

    found: dict[str, SourceObject] | None = None


class TransientError(SourceUnavailable):
    """One attempt failed, and the next may not. The retry loop adds the subject and next step."""


def waiting(max_wait: float, error: Transient) -> Transient:
    """`error`, to be retried for `max_wait` seconds at most."""
    error.max_wait = max_wait
    return error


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


def missing(subject: str) -> Missing:
    return Missing(f"{subject} does not exist. Check the URL, or name another source with --from.")


def changed(subject: str, how: str = "was replaced while it was being read") -> SourceChanged:
    return SourceChanged(f"{subject} {how}. Run the command again once the source is complete.")


def resized(subject: str, size: int, expected: int | None) -> SourceChanged:
    return changed(subject, f"has {size:,} bytes where {expected:,} were expected")


def describe(error: BaseException, *urls: str) -> str:
    """A dependency's words for what went wrong, on one line and free of secrets."""
    words = error.strerror if isinstance(error, OSError) and error.strerror else error
    return " ".join(scrub(str(words), *urls).split()).rstrip(".") or type(error).__name__


@contextmanager
def source_errors(subject: str) -> Iterator[None]:
    """Turns what fsspec, botocore and the OS raise into stagein's errors, about `subject`."""
    try:
        yield
    except StageinError:
        raise
    except Exception as error:
        # The original stays out of tracebacks, since its text may hold a signed URL.
        raise _translate(error, subject) from None


def _translate(error: Exception, url: str) -> StageinError:
    subject = redact(url)
    said = f"{subject}: {describe(error, url)}."
    if isinstance(error, ImportError):
        return UsageError(f"{said} Install that package beside stagein.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Missing(f"{subject} does not exist. Check the URL.")
    if isinstance(error, PermissionError):
        return Denied(f"{said} Check the credentials and permissions.")
    classes = {kind.__name__ for kind in type(error).__mro__}
    number = getattr(error, "errno", None)
    is_silent = classes & _NETWORK_CLASSES or number in _NETWORK_ERRNOS
    if is_silent or number in _BUSY_ERRNOS:
        unavailable = SourceUnavailable(f"{said} Check the connection, then run the command again.")
        return waiting(NO_ANSWER if is_silent else ERROR_ANSWER, unavailable)
    return SourceError(f"{said} Check the URL and its settings.")
