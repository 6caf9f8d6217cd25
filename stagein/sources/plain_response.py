"""A fast parser for the usual response.

http.client reads headers with the e-mail parser, which is a sixth of what a tiny object costs.
"""

import re
from http.client import HTTPException, HTTPResponse
from typing import Any

_PLAIN_HEAD = re.compile(
    rb"HTTP/1\.1 (20[06]) [ -~]*\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n){1,90})\r\n"
).match
_MOST_INTERIM = 100
_LENGTH = re.compile(r"[0-9]{1,19}").fullmatch
_SPECIAL = {"connection", "content-length", "transfer-encoding", "set-cookie"}
_PLAIN = (["content-length"], ["connection", "content-length"])


class PlainResponse(HTTPResponse):
    """Leaves to http.client any head that is not whole at hand, or is unusual in any way."""

    _method: str

    def begin(self) -> None:
        head = _PLAIN_HEAD(self.fp.peek(1))
        lines = [line.partition(":") for line in head[2].decode().splitlines()] if head else []
        pairs = [(name.lower(), value.strip()) for name, _, value in lines]
        headers: Any = dict(pairs)
        special = sorted(name for name, _ in pairs if name in _SPECIAL)
        if not (head and special in _PLAIN and _LENGTH(headers["content-length"])):
            self._begin_in_full()
            return
        self.fp.read(head.end())
        self.status, self.headers = int(head[1]), headers
        self.length = 0 if self._method == "HEAD" else int(headers["content-length"])
        self.chunked = False
        self.will_close = "close" in headers.get("connection", "").lower()

    def _begin_in_full(self) -> None:
        """Also skips interim responses such as 103, of which http.client knows only 100."""
        for _ in range(_MOST_INTERIM):
            self.headers = None  # type: ignore[assignment]
            super().begin()
            if not 102 <= self.status < 200:
                return
        raise HTTPException("the server sent only interim responses")
