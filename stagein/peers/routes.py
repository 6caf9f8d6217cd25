"""A share's answers to HTTP requests."""

import asyncio
import hmac
import json
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar
from urllib.parse import unquote

from aiohttp import web

from stagein.destination.layout import Destination
from stagein.errors import DestinationError
from stagein.model import PIECE_BYTES
from stagein.peers import protocol
from stagein.peers.holdings import Extent, Holdings
from stagein.peers.limits import Children, Pacer
from stagein.peers.offer import RELAY_SECONDS, sweep_relay
from stagein.peers.protocol import Full, Lacking, NotYet, Span, Unpacked

T = TypeVar("T")
WAIT_SECONDS = 2.0  # then the child is told to ask again, and so knows that its parent lives
_DISK_SECONDS = 4.0  # the same for a slow disk, whose caches are warm at the next request
_LOOK_SECONDS, _LONGEST_NAP = 0.025, 0.5
_STALLED_CHILD_SECONDS = 120.0
_ROUTE = re.compile(
    rf"{re.escape(protocol.ROUTES)}/(?:(inventory|spans)|(listing|file|archive)/([a-z0-9-]{{1,64}}))"
)


class Routes:
    """Serves each destination under its name, or at the top if that is empty."""

    def __init__(
        self, shared: Mapping[str, Destination], token: bytes, children: Children, pacer: Pacer
    ) -> None:
        self._shared, self._token, self._children, self._pacer = shared, token, children, pacer
        self._holdings: dict[str, tuple[Holdings, float]] = {}  # with the time of the last use
        self._watches: dict[tuple[Holdings, object], asyncio.Task[None]] = {}

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        name, route = self._name_and_route(request.rel_url.raw_path)
        if "authorization" not in request.headers or not await self._is_allowed(request, route):
            advice = f"Send the value of {protocol.TOKEN_VARIABLE} as a bearer token.\n"
            raise web.HTTPUnauthorized(
                headers={"WWW-Authenticate": protocol.CHALLENGE}, text=advice
            )
        methods = ("POST",) if route == f"{protocol.ROUTES}/spans" else ("GET", "HEAD")
        if request.method not in methods:
            raise web.HTTPMethodNotAllowed(request.method, methods)
        if name not in self._shared:
            raise web.HTTPNotFound
        holdings = kept[0] if (kept := self._holdings.get(name)) else Holdings(self._shared[name])
        self._holdings[name] = holdings, time.monotonic()
        try:
            return await self._dispatch(request, holdings, route)
        except NotYet:
            return web.Response(status=202)
        except Full:
            return web.Response(status=503, headers={"Retry-After": "1"})
        except Unpacked:
            return web.Response(status=410)
        except Lacking as lack:
            versions = {protocol.VERSIONS_HEADER: " ".join(lack.versions)}
            return web.Response(status=404, headers=versions, body=os.fsencode(lack.what))

    async def tidy(self, is_last: bool = False) -> None:
        """Frees the memory and the disk that no child has needed of late."""
        recent = time.monotonic() - RELAY_SECONDS
        self._holdings = {name: kept for name, kept in self._holdings.items() if kept[1] > recent}
        for destination in self._shared.values():
            await asyncio.to_thread(sweep_relay, destination, 0 if is_last else RELAY_SECONDS)

    def _name_and_route(self, path: str) -> tuple[str, str]:
        name, found, rest = path.partition(f"/{protocol.ROUTES}/")
        if found:
            return unquote(name.strip("/")), f"{protocol.ROUTES}/{rest}"
        name, _, rest = (path if "" in self._shared else path[1:]).partition("/")
        return unquote(name), unquote(rest, errors="surrogateescape")

    async def _is_allowed(self, request: web.BaseRequest, route: str) -> bool:
        given = os.fsencode(request.headers["authorization"])
        if given.startswith(b"Bearer "):
            return hmac.compare_digest(given, b"Bearer " + self._token)
        byte_range, body = request.headers.get("range", ""), await request.read()
        signed = protocol.authorization(self._token, route, byte_range, body)
        return hmac.compare_digest(given, signed.encode())

    async def _dispatch(
        self, request: web.BaseRequest, holdings: Holdings, route: str
    ) -> web.StreamResponse:
        match = _ROUTE.fullmatch(route)
        kind, identity = (match[1] or match[2], match[3]) if match else (None, "")
        if kind == "inventory":
            return await self._lines(request, route, holdings, holdings.inventory, None)
        with self._children.serving(
            request.headers.get(protocol.CHILD_HEADER, str(request.remote))
        ):
            if kind == "listing":
                return await self._lines(
                    request, route, holdings, partial(holdings.listing, identity)
                )
            if kind == "spans":
                return await self._spans(request, holdings)
            if kind:
                find = holdings.file_piece if kind == "file" else holdings.archive_piece
                return await self._piece(request, holdings, partial(find, identity))
            return await self._published(request, holdings, route)

    async def _piece(
        self, request: web.BaseRequest, holdings: Holdings, find: Callable[[int], Extent]
    ) -> web.StreamResponse:
        """A range, up to the end of the piece in which it starts."""
        deadline, (first, stop) = time.monotonic() + WAIT_SECONDS, _range_of(request)
        number, skipped = divmod(first or 0, PIECE_BYTES)
        extent = await self._when_there(holdings, lambda: _cached(find(number)))
        with extent.file:
            first = number * PIECE_BYTES + skipped
            if (length := min(extent.length - skipped, (stop or 1 << 63) - first)) <= 0:
                raise web.HTTPRequestRangeNotSatisfiable
            headers = {
                "Content-Range": f"bytes {first}-{first + length - 1}/*",
                protocol.PIECE_HEADER: extent.piece_hash,
            }
            response = web.StreamResponse(status=206, headers=headers)
            send = partial(_send_file, request, extent._replace(offset=extent.offset + skipped))
            return await self._send(request, response, length, send, first, deadline)

    async def _published(
        self, request: web.BaseRequest, holdings: Holdings, path: str
    ) -> web.StreamResponse:
        """A published file by its path, for any HTTP client."""
        file, entry = await asyncio.to_thread(holdings.published_file, path)
        with file:
            tag = f'"{entry.sha256}"'
            response = web.StreamResponse(headers={"ETag": tag, "Accept-Ranges": "bytes"})
            if request.headers.get("if-match", tag) not in (tag, "*"):
                raise web.HTTPPreconditionFailed
            first, stop = 0, entry.size
            if "range" in request.headers and request.headers.get("if-range", tag) == tag:
                first, stop, _ = slice(*_range_of(request)).indices(entry.size)
                if first >= stop:
                    whole = {"Content-Range": f"bytes */{entry.size}"}
                    raise web.HTTPRequestRangeNotSatisfiable(headers=whole)
                response.set_status(206)
                response.headers["Content-Range"] = f"bytes {first}-{stop - 1}/{entry.size}"

            async def send(start: int, size: int) -> None:
                extent = await asyncio.to_thread(_cached, Extent(file, first + start, size))
                await _send_file(request, extent, 0, size)

            return await self._send(request, response, stop - first, send, first)

    async def _spans(self, request: web.BaseRequest, holdings: Holdings) -> web.StreamResponse:
        deadline, spans = time.monotonic() + WAIT_SECONDS, _parse_spans(await request.read())
        content = await self._when_there(holdings, partial(holdings.spans, spans))
        response = web.StreamResponse()

        def send(start: int, size: int) -> Awaitable[None]:
            return response.write(memoryview(content)[start : start + size])

        return await self._send(request, response, len(content), send, spans[0].offset, deadline)

    async def _lines(
        self,
        request: web.BaseRequest,
        route: str,
        holdings: Holdings,
        make: Callable[[], Iterator[bytes]],
        patience: float | None = _DISK_SECONDS,
    ) -> web.StreamResponse:
        """Sends lines, and last their signature. Without it the child uses none of them."""

        def begun() -> tuple[bytes, Iterator[bytes]]:
            return next(lines := make()), lines

        line, lines = await self._when_there(holdings, begun, patience)
        signature, response = protocol.signer(self._token, "answer", route), web.StreamResponse()
        await response.prepare(request)
        try:
            while line and request.method != "HEAD":
                signature.update(line)
                await response.write(line)
                line = await asyncio.to_thread(next, lines, b"")
            await response.write(signature.hexdigest().encode())
        except (OSError, DestinationError):
            response.force_close()
        return response

    async def _send(
        self,
        request: web.BaseRequest,
        response: web.StreamResponse,
        length: int,
        send: Callable[[int, int], Awaitable[object]],
        offset: int,
        deadline: float = math.inf,
    ) -> web.StreamResponse:
        response.content_length = length
        try:
            due = self._pacer.steps(0 if request.method == "HEAD" else length, offset, deadline)
            async with aclosing(due) as steps:
                async for start, size in steps:
                    await response.prepare(request)
                    async with asyncio.timeout(_STALLED_CHILD_SECONDS):
                        await send(start, size)
        except OSError:
            if request.transport:
                request.transport.abort()
        return response

    async def _when_there(
        self, holdings: Holdings, find: Callable[[], T], patience: float | None = _DISK_SECONDS
    ) -> T:
        """Calls `find` in a thread, and again after each change while it raises NotYet."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            before = holdings.activity()
            try:
                return await asyncio.wait_for(asyncio.to_thread(find), patience)
            except TimeoutError:
                raise NotYet from None
            except NotYet:
                if time.monotonic() > deadline:
                    raise
            if (key := (holdings, before)) not in self._watches:  # one for all who wait
                self._watches[key] = asyncio.create_task(self._watch(*key))
            await asyncio.shield(self._watches[key])

    async def _watch(self, holdings: Holdings, before: object) -> None:
        deadline = time.monotonic() + _LONGEST_NAP
        while holdings.activity() == before and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_SECONDS)
        del self._watches[holdings, before]


def _range_of(request: web.BaseRequest) -> tuple[int | None, int | None]:
    try:
        return request.http_range.start, request.http_range.stop
    except ValueError:
        raise web.HTTPRequestRangeNotSatisfiable from None


def _parse_spans(body: bytes) -> list[Span]:
    try:
        spans = [Span(str(i), str(p), int(o), int(n)) for i, p, o, n in json.loads(body)]
        if (
            len(spans) <= protocol.MOST_SPANS
            and min(min(span.offset, span.length) for span in spans) >= 0
            and sum(span.length for span in spans) <= PIECE_BYTES
        ):
            return spans
    except (ValueError, TypeError, OverflowError):
        pass
    raise web.HTTPBadRequest


def _cached(extent: Extent) -> Extent:
    """Reads it into the page cache, or sendfile would wait for the disk in everybody's thread."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.sendfile(nowhere.fileno(), extent.file.fileno(), extent.offset, max(0, extent.length))
    return extent


async def _send_file(request: web.BaseRequest, extent: Extent, start: int, size: int) -> None:
    transport, offset = request.transport, extent.offset + start
    if transport is None or transport.is_closing():
        raise ConnectionResetError
    if request.secure:  # asyncio's own way reads 16 KiB at a time
        content = await asyncio.to_thread(os.pread, extent.file.fileno(), size, offset)
        await request.writer.write(content)
        sent = len(content)
    else:
        sent = await asyncio.get_running_loop().sendfile(transport, extent.file, offset, size)
    if sent < size:
        raise ConnectionAbortedError
