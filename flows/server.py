"""Talking to a Prefect server that may be down, slow or locked."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from stagein.sources import redact

ANSWER_SECONDS = 10.0


@contextmanager
def impatient_client() -> Iterator[SyncPrefectClient]:
    """Prefect's usual client tries a dead server for over a minute."""
    with (
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        get_client({"timeout": ANSWER_SECONDS}, sync_client=True) as client,
    ):
        yield client


def explain(error: BaseException) -> str:
    """Why the server is of no use, in a few words."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, httpx.HTTPStatusError):
            status = cause.response.status_code
            advice = "; check PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
            return f"it answered {status}{advice if status in (401, 403) else ''}"
        if isinstance(cause, httpx.TimeoutException):
            return "it does not answer"
        if isinstance(cause, httpx.TransportError):
            error = cause
        cause = cause.__cause__
    return redact(str(error) or type(error).__name__).splitlines()[0].rstrip(".")
