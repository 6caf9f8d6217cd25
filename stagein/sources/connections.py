"""Kept-alive HTTP connections.

This is `http.client`, because urllib3 costs more for each request and copies each body once more.
"""

import re
import ssl
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import repeat
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from stagein.errors import Cancelled, SourceError
from stagein.runtime.retry import retry
from stagein.runtime.threads import interruptibly
from stagein.sources.base import ReadPolicy
from stagein.sources.failures import NO_ANSWER, TransientError, describe, waiting
from stagein.sources.logins import Cookies, basic_credentials
from stagein.sources.plain_response import PlainResponse
from stagein.sources.proxies import proxy_for
from stagein.sources.tls import named_bundle, tls_context
from stagein.sources.watched_socket import WatchedSocket, set_poll_timeout

CONNECT_SECONDS = 5.0
# An unread body up to this size is cheaper to drain than a new connection is to make.
DRAINED_BYTES = 64 << 10
_DEFAULT_PORTS = {"http": 80, "https": 443}
_CLOSED = (ConnectionError, ssl.SSLError)


class HttpOrigin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: SplitResult) -> "HttpOrigin":
        return _origin_of(url.scheme, url.netloc)

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"


@lru_cache(maxsize=64)
def _origin_of(scheme: str, netloc: str) -> HttpOrigin:
    url = SplitResult(scheme, netloc, "", "", "")
    if scheme not in _DEFAULT_PORTS or not url.hostname:
        raise ValueError("not an http:// or https:// URL with a host")
    host = url.hostname if url.hostname.isascii() else url.hostname.encode("idna").decode()
    return HttpOrigin(scheme, host, url.port or _DEFAULT_PORTS[scheme])


class Response:
    """A response whose body is never decoded. Closing it returns its connection to the pool."""

    def __init__(
        self, url: str, sent: Mapping[str, str], raw: HTTPResponse, release: Callable[[bool], None]
    ) -> None:
        self.url = url
        self.request_headers = sent
        self.status = raw.status
        self.headers = {name.lower(): value.strip() for name, value in raw.headers.items()}
        self._raw = raw
        self._release: Callable[[bool], None] | None = release
        self._is_broken = False

    @property
    def length(self) -> int | None:
        stated = self.headers.get("content-length", "")
        return int(stated) if stated.isdecimal() and not self._raw.chunked else None

    @cached_property
    def error_text(self) -> str:
        try:
            return self.read().decode(errors="replace")
        except TransientError:
            return ""

    def read_into(self, buffer: memoryview) -> int:
        """Returns 0 at the end of the body, and raises TransientError if that comes early."""
        self._is_broken = True
        try:
            count = self._raw.readinto(buffer)
        except (OSError, HTTPException, ValueError) as error:
            raise TransientError(describe(error)) from None
        if not count and self._raw.length:
            raise TransientError("the connection closed before the end of the data")
        self._is_broken = False
        return count

    def read(self, most: int = DRAINED_BYTES) -> bytes:
        body = bytearray()
        step = memoryview(bytearray(min(most, DRAINED_BYTES)))
        while len(body) < most and (count := self.read_into(step)):
            body += step[:count]
        return bytes(body)

    def close(self) -> None:
        release, self._release = self._release, None
        if not release:
            return
        try:
            rest = self._raw.length
            if not (self._is_broken or self._raw.isclosed()) and (rest or 0) <= DRAINED_BYTES:
                self.read()
        except (TransientError, Cancelled):
            pass
        finally:
            is_reusable = self._raw.isclosed() and not (self._is_broken or self._raw.will_close)
            self._raw.close()
            release(is_reusable)


class Connections:
    def __init__(
        self, policy: ReadPolicy, ca_bundle: str | None = None, uses_proxies: bool = True
    ) -> None:
        self._policy, self._uses_proxies = policy, uses_proxies
        self._ca_bundle = named_bundle(ca_bundle)
        self._idle: dict[HttpOrigin, list[HTTPConnection]] = defaultdict(list)
        self._proxies: dict[HttpOrigin, SplitResult | None] = {}
        self._cookies = Cookies()
        self._lock = threading.Lock()
        self._is_closed = False

    def send(
        self, method: str, url: SplitResult, headers: Mapping[str, str], body: bytes = b""
    ) -> Response:
        """One request. `url` is escaped, and has no user or password."""
        origin = HttpOrigin.of(url)
        if origin not in self._proxies:
            self._proxies[origin] = proxy_for(*origin) if self._uses_proxies else None
        proxy = self._proxies[origin]
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = {**headers, **self._cookies.headers_for(url)}
        if proxy and origin.scheme == "http":
            target, headers = url.geturl(), headers | _proxy_headers(proxy)
        head = _request_head(method, target, {"Host": origin.authority, **headers}) + body
        kept = None

        def attempt() -> Response:
            nonlocal kept
            with self._lock:
                kept = self._idle[origin].pop() if self._idle[origin] else None
            connection = kept or self._connect(origin, proxy)
            try:
                connection.send(head)
                watched: Any = WatchedSocket(connection.sock, self._policy)
                raw = PlainResponse(watched, method=method)
                raw.begin()
            except BaseException:
                connection.close()
                raise
            if "set-cookie" in raw.headers:
                self._cookies.keep(url.geturl(), raw)
            return Response(url.geturl(), headers, raw, partial(self._release, origin, connection))

        try:
            # A server may close a connection while it is idle, which is no failure.
            return retry(attempt, repeat(0), lambda e: bool(kept) and isinstance(e, _CLOSED))
        except (OSError, HTTPException) as error:
            raise waiting(NO_ANSWER, TransientError(describe(error))) from None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for idle in self._idle.values():
                while idle:
                    idle.pop().close()

    def _release(self, origin: HttpOrigin, connection: HTTPConnection, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and not self._is_closed:
                self._idle[origin].append(connection)
            else:
                connection.close()

    def _connect(self, origin: HttpOrigin, proxy: SplitResult | None) -> HTTPConnection:
        _, host, port = HttpOrigin.of(proxy) if proxy else origin
        timeout = min(CONNECT_SECONDS, self._policy.stall_timeout)
        if origin.scheme == "http":
            connection = HTTPConnection(host, port, timeout)
        else:
            connection = HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if proxy:
                connection.set_tunnel(origin.host, origin.port, _proxy_headers(proxy))
        try:
            interruptibly(connection.connect, discard=connection.close)
        except ssl.SSLCertVerificationError as error:
            remedy = "set SSL_CERT_FILE to that authority's file"
            if self._ca_bundle:  # which takes the place of SSL_CERT_FILE
                remedy = f"add that authority to {self._ca_bundle}"
            raise SourceError(
                f"The certificate of {origin.host} is not trusted: {error.verify_message}. "
                f"If a private authority signed it, {remedy}."
            ) from None
        except (OSError, HTTPException, UnicodeError) as error:
            peer = f"{'the proxy ' if proxy else ''}{host}:{port}"
            cause = f"no connection to {peer} ({describe(error)})"
            raise waiting(NO_ANSWER, TransientError(cause)) from None
        set_poll_timeout(connection.sock)
        return connection

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls_context(self._ca_bundle)


def _request_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    """Formats a request in one step, at a fraction of what `HTTPConnection.request` costs."""
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
    if " " in target or re.search(r"[\0\r\n]", "".join(lines)):
        raise SourceError(
            f"The request for {target.partition('?')[0]!r} holds a line break or a space. "
            "Check the URL and the credentials."
        )
    return "\r\n".join([*lines, "Accept-Encoding: identity", "", ""]).encode("latin-1")


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    credentials = basic_credentials(proxy)
    return {"Proxy-Authorization": credentials} if credentials else {}
