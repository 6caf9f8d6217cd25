"""HTTP requests: redirects, whom credentials go to, and answers that mean "ask again later"."""

import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import lru_cache
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from stagein.errors import SourceError, UsageError
from stagein.runtime.cancellation import sleep
from stagein.sources.base import ReadPolicy
from stagein.sources.connections import Connections, HttpOrigin, Response
from stagein.sources.failures import ERROR_ANSWER, TransientError, contacting, waiting
from stagein.sources.redaction import redact
from stagein.sources.retry import Throttled

MOST_REDIRECTS = 10
LONGEST_RETRY_AFTER = 600.0
REDIRECTS = {301, 302, 303, 307, 308}
_URL_CHARACTERS = "%/:=&?~+!$,;'@()*[]"

# Gives the headers that prove who is asking, for a method and a URL.
Credentials = Callable[[str, SplitResult], Mapping[str, str]]

# For the whole process, since a host does not care which source a request belongs to.
_throttled_until: dict[HttpOrigin, float] = {}
_throttle_lock = threading.Lock()


@lru_cache(maxsize=16)
def parse_url(url: str) -> SplitResult:
    """An HTTP URL that a person wrote, checked and escaped."""
    try:
        return _escaped(url, "utf-8")
    except ValueError:
        raise UsageError(
            f"{redact(url)} is not a valid HTTP URL. Check its host and port, "
            "and write special characters in a password as %XX."
        ) from None


def _escaped(url: str, encoding: str) -> SplitResult:
    parts = urlsplit(url)
    if re.search(r"[\0- \x7f]", HttpOrigin.of(parts).host):
        raise ValueError("a host cannot hold spaces")
    path, query = (quote(text, _URL_CHARACTERS, encoding, "surrogateescape") for text in parts[2:4])
    return parts._replace(path=path, query=query, fragment="")


def without_userinfo(url: SplitResult) -> SplitResult:
    return url._replace(netloc=url.netloc.rpartition("@")[2])


class Client:
    def __init__(
        self, policy: ReadPolicy, ca_bundle: str | None, logins: Mapping[str, str]
    ) -> None:
        self._logins = logins  # by host
        self._connections = Connections(policy, ca_bundle)

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        trusted: HttpOrigin,
        credentials: Credentials,
        stop_at: Callable[[Response], object] = lambda redirect: False,
    ) -> Response:
        """Follows redirects, and sends `credentials` to `trusted` alone. Raises for a 5xx."""
        target = urlsplit(url)
        for _ in range(MOST_REDIRECTS + 1):
            origin = HttpOrigin.of(target)
            _wait_while_throttled(origin)
            with contacting(origin):
                auth = credentials(method, target) if _is_trusted(origin, trusted) else {}
                is_downgrade = (trusted.scheme, origin.scheme) == ("https", "http")
                if not (auth or is_downgrade) and origin.host in self._logins:
                    auth = {"Authorization": self._logins[origin.host]}
                sent = {"User-Agent": "stagein", **headers, **auth}
                response = self._connections.send(method, target, sent)
                if transient := _transient_error(origin, response.status, response.headers):
                    response.close()
                    raise waiting(ERROR_ANSWER, transient)
            is_redirect = response.status in REDIRECTS and "location" in response.headers
            if not is_redirect or stop_at(response):
                return response
            with closing(response):
                target = _redirect_target(response)
        raise SourceError(f"{redact(url)} redirects without end. Check the URL, and any login.")

    def close(self) -> None:
        self._connections.close()


def _wait_while_throttled(origin: HttpOrigin) -> None:
    while (seconds := _throttled_until.get(origin, 0) - time.monotonic()) > 0:
        sleep(seconds)


def _transient_error(
    origin: HttpOrigin, status: int, headers: Mapping[str, str]
) -> TransientError | None:
    """The error for a transient failure. Its Retry-After holds all requests to `origin`."""
    if status not in (408, 429) and (status < 500 or status == 501):
        return None
    cause = f"the server answered HTTP {status}"
    if (seconds := _retry_after(status, headers)) is None:
        return TransientError(cause)
    until = time.monotonic() + min(seconds, LONGEST_RETRY_AFTER)
    with _throttle_lock:
        _throttled_until[origin] = max(until, _throttled_until.get(origin, 0))
    return Throttled(cause)


def _retry_after(status: int, headers: Mapping[str, str]) -> float | None:
    stated = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", stated):
        return float(stated)
    # The Hub's way: RateLimit: "resolvers";r=0;t=SECONDS
    if status == 429 and (reset := re.search(r"\bt=([0-9]+)", headers.get("ratelimit", ""))):
        return float(reset[1])
    try:
        return parsedate_to_datetime(stated).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


def _is_trusted(origin: HttpOrigin, trusted: HttpOrigin) -> bool:
    return origin == trusted or (trusted.port == 80 and origin == ("https", trusted.host, 443))


def _redirect_target(response: Response) -> SplitResult:
    try:
        # http.client reads a header's bytes as Latin-1.
        location = _escaped(urljoin(response.url, response.headers["location"]), "latin-1")
    except ValueError:
        raise SourceError(
            f"{redact(response.url)} redirects to something that is not an HTTP URL. Check the URL."
        ) from None
    return without_userinfo(location)
