"""The errors of sources, and the one boundary at which a dependency's errors become ours."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from stagein.errors import (
    SourceChanged,
    SourceError,
    SourceUnavailable,
    StageinError,
    UsageError,
)
from stagein.model import SourceObject
from stagein.sources.redaction import redact

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESTALE,
    getattr(errno, "EREMOTEIO", errno.EIO),
}
# Known by name, so that telling them apart imports neither botocore, aiohttp nor httpx.
_TRANSIENT_CLASSES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "EOFError",
    "HTTPClientError",
    "TimeoutError",
    "TransportError",
    "gaierror",
}


class Missing(SourceError):
    pass


class Denied(SourceError):
    found: dict[str, SourceObject] | None = None  # by a `stat` that asked for all its names


class TransientError(SourceUnavailable):
    """One attempt failed, and the next may not. The retry loop adds the subject and next step."""


def missing(subject: str) -> Missing:
    return Missing(f"{subject} does not exist. Check the URL, or name another source with --from.")


def changed(subject: str, how: str = "was replaced while it was being read") -> SourceChanged:
    return SourceChanged(f"{subject} {how}. Run the command again once the source is complete.")


def resized(subject: str, size: int, expected: int | None) -> SourceChanged:
    return changed(subject, f"has {size:,} bytes where {expected:,} were expected")


def describe(error: BaseException) -> str:
    """A dependency's words for what went wrong, on one line and free of secrets."""
    words = error.strerror if isinstance(error, OSError) and error.strerror else error
    return redact(" ".join(str(words).split())).rstrip(".") or type(error).__name__


@contextmanager
def source_errors(subject: str) -> Iterator[None]:
    """Turns what fsspec, botocore and the OS raise into stagein's errors, about `subject`."""
    try:
        yield
    except StageinError:
        raise
    except Exception as error:
        # The original stays out of tracebacks, since its text may hold a signed URL.
        raise _translate(error, redact(subject)) from None


def _translate(error: Exception, subject: str) -> StageinError:
    said = f"{subject}: {describe(error)}."
    if isinstance(error, ImportError):
        return UsageError(f"{said} Install that package beside stagein.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Missing(f"{subject} does not exist. Check the URL.")
    if isinstance(error, PermissionError):
        return Denied(f"{said} Check the credentials and permissions.")
    classes = {kind.__name__ for kind in type(error).__mro__}
    if classes & _TRANSIENT_CLASSES or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return SourceUnavailable(f"{said} Check the connection, then run the command again.")
    return SourceError(f"{said} Check the URL and its settings.")
