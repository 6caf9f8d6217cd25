"""Misbehaving servers on loopback: for files, in front of S3, and (in `mock_hub`) as the Hub.

    from tests.support import faults
    from tests.support.faulty import FileServer, S3Proxy

    with FileServer(folder) as server:                  # the source is server.url
        rule = server.script.add(faults.reset(), "a.bin", nth=2, times=3)
        server.script.add(faults.ignore_range())        # any object, every time
        server.script.add(faults.call(replace_it), "b.bin", nth=2)
        ...
        assert rule.hits == 3
        assert server.script.bytes_served("b.bin") == size
        assert not server.script.requests("c.bin")

    with S3Proxy(s3.endpoint) as proxy:                 # s3:// URLs, with os.environ | proxy.env
        proxy.script.add(faults.status(503, retry_after=1), "a.bin")

A name matches the end of a request's path. Faults hit GETs unless they say otherwise, or `add` is
given `methods`. Replies are held in memory, so keep objects small. `faults` lists what there is.
"""

import contextlib
import re
import socket
import struct
import threading
from email.utils import formatdate
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.support.faults import Reply, Request, Script

TRICKLE_SECONDS = 0.05


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def answer(self):
        target = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        name = unquote(target.path, errors="surrogateescape").removeprefix("/")
        method = self.server.method_of(self.command, target)
        request = Request(method, name, target.query, headers, self.client_address[1])
        due = self.server.script.faults_for(request)
        for fault in due:
            fault.before(request)
        reply = self.server.reply_to(request, self)
        for fault in due:
            fault.after(request, reply)
        request.status = reply.status
        self.send(request, reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    def send(self, request, reply):
        body = b"" if self.command == "HEAD" else reply.body
        if reply.cut_at != -1:
            self.send_head(reply)
            self.send_part(request, reply, body[: reply.cut_at])
        if reply.cut_at is not None:
            self.break_off(request, reply, body[max(0, reply.cut_at) :])
        elif reply.framing == "chunked" and self.command != "HEAD":
            self.wfile.write(b"0\r\n\r\n")

    def send_head(self, reply):
        headers = dict(reply.headers)
        length = headers.pop("content-length", len(reply.body))
        headers |= {
            "length": {"content-length": length},
            "chunked": {"transfer-encoding": "chunked"},
            "close": {"connection": "close"},
        }[reply.framing]
        self.wfile.write(reply.interim)
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def send_part(self, request, reply, part):
        request.served += len(part)
        if part and reply.framing == "chunked":
            part = b"%x\r\n%s\r\n" % (len(part), part)
        self.wfile.write(part)

    def break_off(self, request, reply, rest):
        self.close_connection = True
        if reply.then == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif reply.then == "stall":
            self.server.closing.wait()
        elif reply.then == "trickle":
            for at in range(len(rest)):
                if self.server.closing.wait(TRICKLE_SECONDS):
                    return
                self.send_part(request, reply, rest[at : at + 1])


class ScriptedServer(ThreadingHTTPServer):
    """Serves while it is entered. `tls` is a server's SSLContext."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.script = Script()
        self.closing = threading.Event()
        self.connections = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.drop_connections()
        self.server_close()

    def drop_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def method_of(self, command, target):
        return command


def ranged_reply(request, size, read, headers):
    """The honest answer for an object, of which `read(offset, length)` gives bytes."""
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if request.method == "HEAD":
        return Reply(200, {**headers, "content-length": str(size)})
    if not asked:
        return Reply(200, headers, read(0, size))
    first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
    if first >= size:
        return Reply(416, {"content-range": f"bytes */{size}"})
    headers = {**headers, "content-range": f"bytes {first}-{last}/{size}"}
    return Reply(206, headers, read(first, last - first + 1))


class FileServer(ScriptedServer):
    """Serves a folder as it is at each request. Like most servers, it lists nothing."""

    def __init__(self, folder, tls=None):
        super().__init__(tls)
        self.folder = Path(folder)

    def reply_to(self, request, handler):
        path = self.folder / request.name
        if path.is_dir():
            is_bare = request.name and not request.name.endswith("/")
            return Reply(301, {"location": f"/{request.name}/"}) if is_bare else Reply(403)
        if not path.is_file():
            return Reply(404)
        status = path.stat()

        def read(offset, length):
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)

        headers = {
            "etag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"',
            "last-modified": formatdate(status.st_mtime, usegmt=True),
        }
        return ranged_reply(request, status.st_size, read, headers)


class S3Proxy(ScriptedServer):
    """Passes requests on with their Host header, so that signatures hold."""

    def __init__(self, endpoint, tls=None):
        super().__init__(tls)
        self._upstream = urlsplit(endpoint).netloc
        self.env = {"AWS_ENDPOINT_URL": self.url}

    def method_of(self, command, target):
        return "LIST" if "list-type=" in target.query else command

    def reply_to(self, request, handler):
        if "transfer-encoding" in request.headers:  # an upload with trailers
            while length := int(handler.rfile.readline(), 16):
                handler.rfile.read(length + 2)
            handler.rfile.readline()
            return Reply(501)
        body = handler.rfile.read(int(request.headers.get("content-length", 0)))
        with contextlib.closing(HTTPConnection(self._upstream)) as upstream:
            target = urlsplit(handler.path)._replace(scheme="", netloc="").geturl()
            upstream.request(handler.command, target, body or None, request.headers)
            answer = upstream.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            for name in ("connection", "transfer-encoding"):
                headers.pop(name, None)
            if handler.command != "HEAD":
                headers.pop("content-length", None)
            return Reply(answer.status, headers, answer.read())
