"""The script that the servers of `tests.support.faulty` follow, and the faults that it can hold.

A fault is a function of the request and the honest reply, which it changes in place.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
LOGIN_PAGE = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>\n"


@dataclass
class Request:
    method: str  # GET, HEAD, LIST (an S3 listing), API (the Hub's), PUT, ...
    name: str  # the path, unescaped and without its first slash
    query: str
    headers: dict[str, str]  # names in lower case
    port: int  # the client's: one for each connection
    at: float = field(default_factory=time.monotonic)
    status: int = 0
    served: int = 0  # bytes of the body

    def is_for(self, name):
        return name is None or self.name == name or self.name.endswith(f"/{name}")


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)  # names in lower case
    body: bytes = b""
    framing: str = "length"  # or "chunked", or "close"
    cut_at: int | None = None  # after this many bytes of the body, or -1 for before the headers,
    then: str = "close"  # "close", "reset", "stall" or "trickle"
    interim: bytes = b""  # sent before the head

    def become(self, status, body=b"", **headers):
        self.status, self.body = status, body
        self.headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}


@dataclass
class Fault:
    after: Callable[[Request, Reply], None] = lambda request, reply: None
    before: Callable[[Request], None] = lambda request: None  # runs before the honest reply is made
    methods: tuple[str, ...] = ("GET",)
    lasting: bool = False  # a trait of the server, not an event: by default it hits every time


@dataclass
class Rule:
    fault: Fault
    name: str | None
    methods: tuple[str, ...]
    first: int
    times: float
    seen: int = 0
    hits: int = 0  # assert on it, so that a test cannot pass because its fault never happened


class Script:
    def __init__(self):
        self.log: list[Request] = []
        self._rules: list[Rule] = []
        self._lock = threading.Lock()

    def add(self, fault, name=None, *, nth=1, times=None, methods=None):
        """Hit `times` requests (math.inf for all) for `name` (None for any), from the `nth` on."""
        default_times = float("inf") if fault.lasting else 1
        rule = Rule(fault, name, methods or fault.methods, nth, times or default_times)
        self._rules.append(rule)
        return rule

    def clear(self):
        """Forget the faults and the log."""
        self._rules, self.log = [], []

    def requests(self, name=None, method="GET"):
        return [r for r in self.log if r.is_for(name) and method in (None, r.method)]

    def bytes_served(self, name=None):
        return sum(r.served for r in self.requests(name) if r.status in (200, 206))

    def faults_for(self, request):
        due = []
        with self._lock:
            self.log.append(request)
            for rule in self._rules:
                if request.is_for(rule.name) and request.method in rule.methods:
                    rule.seen += 1
                    if rule.first <= rule.seen < rule.first + rule.times:
                        rule.hits += 1
                        due.append(rule.fault)
        return due


EVERY_METHOD = ("GET", "HEAD", "LIST", "API", "PUT", "POST", "DELETE")
_READS = ("GET", "HEAD")


def s3_error(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def status(code, body=b"", **headers):
    """For example `status(503)` or `status(429, retry_after=1)`."""
    return Fault(lambda request, reply: reply.become(code, body, **headers))


def _cut(then, after):
    def cut(request, reply):
        reply.cut_at, reply.then = (len(reply.body) // 2 if after is None else after), then

    return Fault(cut)


def reset(after=None):
    """`after` counts bytes of the body: half of them by default, and -1 is before the headers."""
    return _cut("reset", after)


def short_body(after=None):
    return _cut("close", after)


def stall(after=None):
    return _cut("stall", after)


def trickle(after=None):
    return _cut("trickle", after)


def flip_byte(at=0):
    """`at` counts from the start of the reply's body."""

    def flip(request, reply):
        reply.body = reply.body[:at] + bytes([reply.body[at] ^ 1]) + reply.body[at + 1 :]

    return Fault(flip)


def empty_body():
    return status(200)


def ignore_range():
    return Fault(before=lambda request: request.headers.pop("range", None), lasting=True)


def slice_as_200():
    def hide_range(request, reply):
        if reply.headers.pop("content-range", None):
            reply.status = 200

    return Fault(hide_range, lasting=True)


def wrong_offset():
    """An honest 206 for other bytes than were asked for."""

    def shift(request):
        if "range" in request.headers:
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            step = -1 if first else 1
            request.headers["range"] = f"bytes={first + step}-{last + step}"

    return Fault(before=shift)


def refuse_range():
    def refuse(request, reply):
        if reply.status == 206:
            reply.become(
                416, content_range="bytes */" + reply.headers["content-range"].split("/")[1]
            )

    return Fault(refuse)


def _trait(change, methods=_READS):
    return Fault(change, methods=methods, lasting=True)


def gzip_label():
    """Calls the stored bytes gzip, as S3 does for an object uploaded with that header."""
    return _trait(lambda request, reply: reply.headers.update({"content-encoding": "gzip"}))


def no_length(framing="chunked"):
    """No Content-Length: a body is "chunked", or ends at the "close"."""
    return _trait(lambda request, reply: setattr(reply, "framing", framing))


def no_tags():
    def drop(request, reply):
        reply.headers.pop("etag", None)
        reply.headers.pop("last-modified", None)

    return _trait(drop)


def early_hints():
    interim = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"
    return _trait(lambda request, reply: setattr(reply, "interim", interim))


def ever_new_tags():
    """A balancer whose backends each have their own ETag for one object."""
    return _trait(lambda request, reply: reply.headers.update(etag=f'"{request.at}"'))


def refuse_head(code=405):
    return _trait(status(code).after, ("HEAD",))


def refuse_listing():
    return _trait(status(403, s3_error("AccessDenied")).after, ("LIST",))


def _refuse_if(applies, code):
    def refuse(request, reply):
        if applies(request):
            reply.become(code, s3_error("AccessDenied"))

    return _trait(refuse)


def refuse_if_match():
    return _refuse_if(lambda request: "if-match" in request.headers, 501)


def refuse_signed_urls():
    return _refuse_if(lambda request: "Signature=" in request.query, 403)


def expired():
    return status(400, s3_error("ExpiredToken", "The provided token has expired."))


def redirect(url, code=302):
    """To the same name under another server's `url`."""
    return _trait(lambda request, reply: reply.become(code, location=f"{url}/{request.name}"))


def lfs_pointer():
    return _trait(status(200, LFS_POINTER, etag='"pointer"', content_type="text/plain").after)


def login_page():
    return _trait(status(200, LOGIN_PAGE, content_type="text/html").after)


def call(action):
    """Runs `action()` before the request is answered: replace the object, kill the client, ..."""
    return Fault(before=lambda request: action())


def down():
    """Resets every connection without an answer."""
    return _trait(reset(-1).after, EVERY_METHOD)
