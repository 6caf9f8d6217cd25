"""A staged folder behind `stagein share`, or at a node of a fleet."""

import hmac
import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO
from urllib.parse import SplitResult, unquote

from stagein.errors import SourceError
from stagein.model import PIECE_BYTES, SourceObject
from stagein.peers import protocol
from stagein.peers.peer import SLOWEST_RATE, Form, Peer
from stagein.peers.protocol import Full, Lacking, NotYet, Slow, Span, Unpacked
from stagein.runtime.cancellation import POLL_SECONDS
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy
from stagein.sources.client import parse_url, without_userinfo
from stagein.sources.connections import Connections, Response
from stagein.sources.failures import Denied, TransientError, contacting
from stagein.sources.ranged import RangedReader

_PACE_SECONDS = 10.0
_CHILD = secrets.token_hex(8)  # names this process, which takes one place at a share


class SharePeer(Peer):
    """It uses no proxy and follows no redirect, and it signs requests with the token."""

    def __init__(self, url: str, policy: ReadPolicy, may_be_slow: bool) -> None:
        is_limited = (policy.limit_rate or 2 * SLOWEST_RATE) < 2 * SLOWEST_RATE
        self._pace = _Pace(0 if may_be_slow or is_limited else SLOWEST_RATE)

        def on_bytes(count: int) -> None:
            policy.on_bytes(count)
            self._pace.add(count)

        super().__init__(url, replace(policy, on_bytes=on_bytes))
        self._base = parse_url(url)
        self._connections = Connections(policy, uses_proxies=False)
        self._token = protocol.read_token()

    def close(self) -> None:
        self._connections.close()

    def _piece(self, form: Form, identity: str, number: int, buffer: memoryview) -> str:
        stated: list[str] = []
        with ExitStack() as receiving:

            def get(headers: Mapping[str, str]) -> Response:
                receiving.close()
                response = self._request(f"{form}/{identity}", headers)
                stated.append(response.headers.get(protocol.PIECE_HEADER, ""))
                receiving.enter_context(self._pace.receiving())
                return response

            offset = number * PIECE_BYTES
            stored = SourceObject(identity, offset + len(buffer))
            with closing(RangedReader(get, stored, self.url, self._meter, True)) as reader:
                reader.read_once(offset, buffer)
        return stated[-1]

    def _spans(self, spans: Sequence[Span], buffer: memoryview) -> None:
        body = protocol.json_line(spans)
        with closing(self._request("spans", {}, body)) as response, self._pace.receiving():
            if self._meter.fill(buffer, response.read_into) < len(buffer):
                raise TransientError("the data ended early")

    def _lines(self, route: str, out: IO[bytes]) -> None:
        signature = protocol.signer(self._token, "answer", f"{protocol.ROUTES}/{route}")
        rest, step = b"", memoryview(bytearray(1 << 20))
        with closing(self._request(route, {})) as response:
            while count := response.read_into(step):
                lines, end, rest = (rest + step[:count]).rpartition(b"\n")
                signature.update(lines + end)
                out.write(lines + end)
        if not hmac.compare_digest(rest, signature.hexdigest().encode()):
            raise TransientError("its records are cut short, or not signed with the token")

    def _request(self, route: str, headers: Mapping[str, str], body: bytes = b"") -> Response:
        signed = (f"{protocol.ROUTES}/{route}", headers.get("Range", ""), body)
        proof = {"Authorization": protocol.authorization(self._token, *signed)}
        response = self._send(route, {**headers, **proof, protocol.CHILD_HEADER: _CHILD}, body)
        if response.status in (200, 206):
            return response
        with closing(response):
            raise self._refusal(response)

    def _send(self, route: str, headers: Mapping[str, str], body: bytes = b"") -> Response:
        url = _address(self._base, route)
        sent = {"User-Agent": "stagein", **headers}
        sent |= {"Content-Length": str(len(body))} if body else {}
        with contacting(url.netloc):
            return self._connections.send("POST" if body else "GET", url, sent, body)

    def _refusal(self, response: Response) -> Exception:
        if kind := {202: NotYet, 410: Unpacked, 503: Full}.get(response.status):
            return kind()
        if (versions := response.headers.get(protocol.VERSIONS_HEADER)) is not None:
            return Lacking(os.fsdecode(response.read()), tuple(versions.split()))
        if response.status == 401:
            return Denied(
                f"{self.url} refuses the token. Set {protocol.TOKEN_VARIABLE} to the one it has."
            )
        if response.status == 404:
            name = unquote(self._base.path.strip("/"))
            return SourceError(
                f"{self.url} is a share, but has no data set {name!r}. Give the URL that "
                "`stagein share` printed, or a node's with the data set's name after it."
            )
        return TransientError(f"the server answered HTTP {response.status}")


class _Pace:
    """Raises Slow once a peer has been sending at under `slowest` for a while."""

    def __init__(self, slowest: int) -> None:
        self._slowest, self._mutex = slowest, threading.Lock()
        self._answers = self._bytes = 0
        self._seconds = self._counted_to = 0.0

    @contextmanager
    def receiving(self) -> Iterator[None]:
        with self._mutex:
            self._counted_to = self._counted_to if self._answers else time.monotonic()
            self._answers += 1
        try:
            yield
        finally:
            with self._mutex:
                self._answers -= 1

    def add(self, count: int) -> None:
        with self._mutex:
            if self._answers:
                now = time.monotonic()
                self._seconds += now - self._counted_to
                self._bytes, self._counted_to = self._bytes + count, now
            if self._seconds > _PACE_SECONDS:
                if self._bytes < self._slowest * self._seconds:
                    raise Slow
                self._bytes, self._seconds = 0, 0.0


def is_share(url: str, policy: ReadPolicy) -> bool:
    """Asks as any client would, with no proof of who is asking, since it may be an origin."""
    address = _address(parse_url(url), "inventory")
    with suppress(SourceError), closing(Connections(policy)) as connections:
        ask = partial(connections.send, "GET", address, {"User-Agent": "stagein"})
        with closing(retry(ask, [POLL_SECONDS], lambda e: isinstance(e, TransientError))) as answer:
            return answer.headers.get("www-authenticate") == protocol.CHALLENGE
    return False


def _address(share: SplitResult, route: str) -> SplitResult:
    path = f"{share.path.rstrip('/')}/{protocol.ROUTES}/{route}"
    return without_userinfo(share)._replace(path=path, query="")
