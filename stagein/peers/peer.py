"""A staged folder as something to read from: on a disk of this machine, or behind a share."""

import hmac
import os
import secrets
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Literal
from urllib.parse import SplitResult, unquote

from stagein.destination.layout import Destination
from stagein.errors import DestinationError, SourceError
from stagein.hashing import piece_hash
from stagein.model import PIECE_BYTES, SourceObject
from stagein.peers import protocol
from stagein.peers.holdings import Holdings
from stagein.peers.protocol import HASH_DIGITS, Full, Lacking, NotYet, Rotted, Slow, Span, Unpacked
from stagein.runtime.cancellation import POLL_SECONDS, sleep
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy, redact, source_errors
from stagein.sources.client import parse_url, without_userinfo
from stagein.sources.connections import Connections, Response
from stagein.sources.failures import Denied, TransientError, contacting
from stagein.sources.meter import Meter
from stagein.sources.ranged import RangedReader
from stagein.sources.urls import LOCAL, WEB, protocol_of

Form = Literal["file", "archive"]  # of an item: its one staged file, or what the origin sends
SILENT_SECONDS = 8.0  # a share says "not yet" sooner than this
SLOWEST_RATE, _PACE_SECONDS = 500_000, 10.0
_STEP_BYTES = 256 << 10  # so that a slow peer shows soon
_CHILD = secrets.token_hex(8)


class Peer(ABC):
    """Each method raises what `protocol` defines, or a SourceError if the peer is of no use."""

    def __init__(self, url: str, policy: ReadPolicy) -> None:
        self.url = redact(url)
        self._meter = Meter(policy, _STEP_BYTES)

    def piece(self, form: Form, identity: str, number: int, buffer: memoryview) -> None:
        if not _has_hash(buffer, self._piece(form, identity, number, buffer)):
            raise Rotted

    def spans(self, spans: Sequence[Span]) -> list[memoryview | None]:
        """The bytes of each, or None for one that has rotted."""
        rest = memoryview(bytearray(sum(HASH_DIGITS + span.length for span in spans)))
        self._spans(spans, rest)
        self._meter.policy.on_bytes(-HASH_DIGITS * len(spans))
        contents: list[memoryview | None] = []
        for span in spans:
            stated, content = bytes(rest[:HASH_DIGITS]), rest[HASH_DIGITS:][: span.length]
            contents.append(content if _has_hash(content, stated.decode("latin-1")) else None)
            rest = rest[HASH_DIGITS + span.length :]
        return contents

    def lines(self, route: str, scratch: Path | None = None) -> IO[bytes]:
        """`inventory` or `listing/IDENTITY`, in a file that is the caller's to close."""
        with ExitStack() as unless_used:
            file = unless_used.enter_context(
                tempfile.SpooledTemporaryFile(PIECE_BYTES, dir=str(scratch) if scratch else None)
            )
            self._lines(route, file)
            file.seek(0)
            unless_used.pop_all()
        return file

    def close(self) -> None:  # noqa: B027
        """Closes the connections."""

    @abstractmethod
    def _piece(self, form: Form, identity: str, number: int, buffer: memoryview) -> str:
        """Fills the buffer, and returns the hash that the piece had when the peer wrote it."""

    @abstractmethod
    def _spans(self, spans: Sequence[Span], buffer: memoryview) -> None: ...

    @abstractmethod
    def _lines(self, route: str, out: IO[bytes]) -> None: ...


class FolderPeer(Peer):
    def __init__(self, path: str, policy: ReadPolicy) -> None:
        super().__init__(path, policy)
        self._holdings = Holdings(Destination.at(path))

    def _piece(self, form: Form, identity: str, number: int, buffer: memoryview) -> str:
        find = self._holdings.file_piece if form == "file" else self._holdings.archive_piece
        with self._reading():
            extent = find(identity, number)
        with source_errors(self.url), extent.file:
            extent.file.seek(extent.offset)
            self._meter.fill(buffer, lambda step: extent.file.readinto(step) or 0)
        return extent.piece_hash

    def _spans(self, spans: Sequence[Span], buffer: memoryview) -> None:
        with self._reading():
            self._meter.fill(buffer, BytesIO(self._holdings.spans(spans)).readinto)

    def _lines(self, route: str, out: IO[bytes]) -> None:
        holdings, identity = self._holdings, route.partition("/")[2]
        with self._reading():
            out.writelines(holdings.listing(identity) if identity else holdings.inventory())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NotYet:
            sleep(POLL_SECONDS)
            raise
        except (OSError, DestinationError):  # to this run it is a source
            with source_errors(self.url):
                raise


class SharePeer(Peer):
    """It uses no proxy and follows no redirect, and it signs requests with the token."""

    def __init__(self, url: str, policy: ReadPolicy, may_be_slow: bool = True) -> None:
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


def open_peer(url: str, policy: ReadPolicy) -> Peer:
    return FolderPeer(url, policy) if protocol_of(url) == LOCAL else SharePeer(url, policy)


def is_staged(url: str, policy: ReadPolicy) -> bool:
    """Whether this is a folder that a sync has written to, or a share."""
    if protocol_of(url) == LOCAL:
        state = Destination(Path(url))
        return any(map(os.path.exists, (state.receipt, state.records, state.journal, state.work)))
    if protocol_of(url) not in WEB or not protocol.read_token() or url.lower().endswith(".json"):
        return False
    # It may be an origin, so this request is an ordinary one, with no proof of who is asking.
    address = _address(parse_url(url), "inventory")
    with suppress(SourceError), closing(Connections(policy)) as connections:
        ask = partial(connections.send, "GET", address, {"User-Agent": "stagein"})
        with closing(retry(ask, [POLL_SECONDS], lambda e: isinstance(e, TransientError))) as answer:
            return answer.headers.get("www-authenticate") == protocol.CHALLENGE
    return False


def _address(share: SplitResult, route: str) -> SplitResult:
    path = f"{share.path.rstrip('/')}/{protocol.ROUTES}/{route}"
    return without_userinfo(share)._replace(path=path, query="")


def _has_hash(content: memoryview, stated: str) -> bool:
    return stated in (protocol.NO_HASH, piece_hash(content))
