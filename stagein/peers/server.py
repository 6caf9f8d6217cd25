"""Serves destinations to peers, read-only, from a thread of its own."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from stagein.destination.layout import Destination
from stagein.errors import UsageError
from stagein.peers.protocol import TOKEN_VARIABLE, read_token
from stagein.runtime.cancellation import POLL_SECONDS, detached
from stagein.runtime.threads import spawn
from stagein.sources.redaction import SHORTEST_SECRET

_TIDY_SECONDS = 10.0
_LARGEST_REQUEST_BYTES = 32 << 20  # a thousand of the longest paths, escaped


@dataclass(frozen=True)
class ShareOptions:
    listen: str  # HOST:PORT
    limit_rate: int | None = None  # bytes a second, to all children together
    max_children: int = 4
    certificate: str | None = None  # a PEM file, for TLS
    key: str | None = None  # unless it is in that file

    def __post_init__(self) -> None:
        _host_and_port(self.listen)
        if self.limit_rate is not None and self.limit_rate < 1:
            raise UsageError("A share's rate must be above 0. Leave it out for no limit.")
        if self.max_children < 1:
            raise UsageError("A share must take at least 1 child.")
        if self.key and not self.certificate:
            raise UsageError("A key for TLS is given without its certificate. Give both.")


@contextmanager
def serving(shared: Mapping[str, Destination], options: ShareOptions) -> Iterator[str]:
    """Yields the server's URL. Each destination is under its name, which may be "" for one."""
    token, tls, stop = _require_token(), _tls_context(options), threading.Event()
    with _listening(options.listen) as listener:
        with detached():
            ended = spawn(lambda: asyncio.run(_serve(shared, options, token, listener, tls, stop)))
        try:
            host = options.listen.strip().rpartition(":")[0]
            yield f"http{'s' * bool(tls)}://{host}:{listener.getsockname()[1]}"
        finally:
            stop.set()
            ended.result()


async def _serve(
    shared: Mapping[str, Destination],
    options: ShareOptions,
    token: bytes,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    stop: threading.Event,
) -> None:
    from aiohttp import web  # it is slow to import

    from stagein.peers.limits import Children, Pacer
    from stagein.peers.routes import Routes

    routes = Routes(shared, token, Children(options.max_children), Pacer(options.limit_rate))
    application = web.Application(client_max_size=_LARGEST_REQUEST_BYTES)
    application.router.add_route("*", r"/{path:[\s\S]*}", routes.answer)
    # aiohttp's report of a malformed request quotes it, with any token.
    (silent := logging.getLogger(f"{__name__}.aiohttp")).disabled = True
    runner = web.AppRunner(application, access_log=None, logger=silent, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=tls).start()
        while not stop.is_set():
            await routes.tidy()
            for _ in range(int(_TIDY_SECONDS / POLL_SECONDS)):
                if not stop.is_set():
                    await asyncio.sleep(POLL_SECONDS)
    finally:
        await runner.cleanup()
        await routes.tidy(is_last=True)


def _require_token() -> bytes:
    if len(token := read_token()) < SHORTEST_SECRET:
        fault = f"has under {SHORTEST_SECRET} characters" if token else "is not set"
        raise UsageError(
            f"Nothing is shared without a token, and {TOKEN_VARIABLE} {fault}. Set it to the same "
            "secret here and on each peer, such as one from `openssl rand -hex 16`."
        )
    return token


def _host_and_port(listen: str) -> tuple[str, int]:
    try:
        address = urlsplit(f"//{listen.strip()}")
        if address.hostname and address.port is not None and address.netloc == listen.strip():
            return address.hostname, address.port
    except ValueError:
        pass
    raise UsageError(f"Cannot listen on {listen!r}. Write HOST:PORT, such as 0.0.0.0:7070.")


def _listening(listen: str) -> socket.socket:
    host, port = _host_and_port(listen)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {listen}: {cause}. Give an address of this machine and a free port."
        ) from None


def _tls_context(options: ShareOptions) -> ssl.SSLContext | None:
    if not options.certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.certificate, options.key, password="")
    except OSError as error:
        files = " and ".join(filter(None, (options.certificate, options.key)))
        raise UsageError(
            f"Cannot use {files} for TLS: {error.strerror}. Give a certificate and its key as PEM "
            "files, with no passphrase."
        ) from None
    return context
