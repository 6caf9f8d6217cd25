"""A fast parser for the usual response to a GET.

http.client reads headers with the e-mail parser, which is a sixth of what a tiny object costs.
"""

import re
from http.client import HTTPResponse
from typing import Any

_PLAIN_HEAD = re.compile(
    rb"HTTP/1\.1 (20[06]) [ -~]*\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n){1,90})\r\n"
).match
_LENGTH = re.compile(r"[0-9]{1,19}").fullmatch
_FRAMING = {"connection", "content-length", "transfer-encoding"}
_PLAIN_FRAMING = (["content-length"], ["connection", "content-length"])


class PlainResponse(HTTPResponse):
    """Leaves to http.client any head that is not whole at hand, or is unusual in any way."""

    def begin(self) -> None:
        head = _PLAIN_HEAD(self.fp.peek(1))
        lines = [line.partition(":") for line in head[2].decode().splitlines()] if head else []
        pairs = [(name.lower(), value.strip()) for name, _, value in lines]
        headers: Any = dict(pairs)
        framing = sorted(name for name, _ in pairs if name in _FRAMING)
        if not (head and framing in _PLAIN_FRAMING and _LENGTH(headers["content-length"])):
            super().begin()
            return
        self.fp.read(head.end())
        self.status, self.headers = int(head[1]), headers
        self.length, self.chunked = int(headers["content-length"]), False
        self.will_close = "close" in headers.get("connection", "").lower()
