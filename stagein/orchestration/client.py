"""Talking to a Prefect server that may be down, slow or locked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from stagein.runtime.cancellation import detached
from stagein.runtime.retry import retry
from stagein.sources import scrub

T = TypeVar("T")
ANSWER_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 20.0
_BUSY_DELAYS = (0.2, 0.5, 1.0)
_ADVICE = {
    401: "check PREFECT_API_AUTH_STRING or PREFECT_API_KEY",
    403: "check PREFECT_API_AUTH_STRING or PREFECT_API_KEY",
    404: "check that PREFECT_API_URL ends in /api",
}


@contextmanager
def quick_client() -> Iterator[SyncPrefectClient]:
    """A client that fails at once. Prefect's usual one retries a dead server for over a minute."""
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": ANSWER_SECONDS}, sync_client=True) as client,
    ):
        yield client


def retry_busy(method: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Calls the server again after a 503: its database was busy, and it did nothing."""
    with detached():  # a run that is cancelled has still to say so
        return retry(lambda: method(*args, **kwargs), _BUSY_DELAYS, lambda e: status_of(e) == 503)


def pause_between_looks(age: float, took: float, shortest: float, longest: float) -> float:
    """How long to leave the server alone after a look at a run that is `age` seconds old.

    A young run is watched closely. A server that `took` long to answer is busy with other nodes.
    """
    return max(min(max(shortest, age / 10), longest), min(10 * took, _LONGEST_PAUSE_SECONDS))


def server_answers() -> bool:
    with suppress(Exception), quick_client() as client:
        return client.hello().is_success
    return False


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of the client's."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code
    return status_of(error.__cause__) if error else None


def explain(error: BaseException) -> str:
    """Why the server is of no use, and what to check, in a few words."""
    if status := status_of(error):
        return f"it answers {status}; {_ADVICE.get(status, 'see its log')}"
    while error.__cause__ and not isinstance(error, httpx.TransportError):
        error = error.__cause__
    if isinstance(error, httpx.TimeoutException):
        return "it does not answer"
    cause = scrub(str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    return f"{cause}; check PREFECT_API_URL, and that the server runs"
