"""The ranged HTTP reader that carries the bytes for S3, HTTP and the Hub.

No byte is taken until the answer's headers show which version it is of, and at which offset.
"""

import re
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from copy import copy

from stagein.errors import SourceError
from stagein.model import SourceObject
from stagein.sources.base import ObjectReader
from stagein.sources.connections import Response
from stagein.sources.failures import TransientError, changed, resized
from stagein.sources.meter import Meter
from stagein.sources.retry import retrying
from stagein.sources.sequential import SequentialReader

# After this many wrong answers to ranges in a row, the object is read as one stream.
MOST_WRONG_ANSWERS = 3
_CONTENT_RANGE = re.compile(r"bytes[ =](?:([0-9]{1,20})-([0-9]{1,20})|\*)/(?:([0-9]{1,20})|\*)")


def content_range(response: Response) -> list[int | None]:
    """The first byte, the last byte and the object's size, as far as the response states them."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    return [int(n) if n else None for n in match.groups()] if match else [None] * 3


def bare_etag(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def tag_of(response: Response) -> str | None:
    return bare_etag(response.headers.get("etag", "")) or response.headers.get("last-modified")


class RangedReader(ObjectReader):
    """Reads one object through `get`, which takes headers and gives a 200, 206 or 416."""

    def __init__(
        self,
        get: Callable[[Mapping[str, str]], Response],
        stored: SourceObject,
        subject: str,
        meter: Meter,
        is_immutable: bool,
    ) -> None:
        self._subject = subject
        self._get = get
        self._size = stored.size or 0
        self._tag = stored.tag
        self._meter = meter
        # Then tags are not compared: a balancer's backends may each give their own.
        self._is_verifiable = is_immutable or bool(stored.digests)
        self._lock = threading.Lock()
        self._ranges_work = False
        self._wrong_answers = 0
        self._first_failure = TransientError()
        self._sequential: SequentialReader | None = None
        self._whole: Response | None = None  # an answer that ignored Range, for the stream to use

    def read_into(self, offset: int, buffer: memoryview) -> None:
        retrying(lambda: self.read_once(offset, buffer), self._subject)

    def read_once(self, offset: int, buffer: memoryview) -> None:
        """One attempt, for a caller that has somewhere else to turn."""
        if not self._size:
            self._open_whole().close()
        while buffer:
            answer = self._request_range(offset, len(buffer))
            if isinstance(answer, SequentialReader):
                answer.read_into(offset, buffer)
                return
            response, length = answer
            with closing(response):
                if self._meter.fill(buffer[:length], response.read_into) < length:
                    raise TransientError("the data ended early")
            offset, buffer = offset + length, buffer[length:]

    def close(self) -> None:
        for held in (self._whole, self._sequential):
            if held:
                held.close()

    def _request_range(self, offset: int, length: int) -> tuple[Response, int] | SequentialReader:
        """Sends the first request alone, since it finds the version and whether ranges work."""
        earlier_failure = self._first_failure
        with self._lock:
            if not self._ranges_work and not self._sequential:
                if self._first_failure is not earlier_failure:
                    raise copy(self._first_failure)  # or else each waiter times out in its turn
                try:
                    if answer := self._ask(offset, length):
                        return answer
                except TransientError as failure:
                    self._first_failure = failure
                    raise
        if not self._sequential and (answer := self._ask(offset, length)):
            return answer
        with self._lock:
            return self._sequential or self._use_one_stream()

    def _ask(self, offset: int, length: int) -> tuple[Response, int] | None:
        """An answer that starts at `offset`, and its length. None if only a stream will do."""
        with ExitStack() as unless_used:
            response = self._get({"Range": f"bytes={offset}-{offset + length - 1}"})
            unless_used.callback(response.close)
            first, last, total = content_range(response)
            if response.status == 200 and first is None and response.length == self._size:
                first, last, total = 0, self._size - 1, self._size
            is_data = first is not None and response.status != 416
            self._check_version(response, total, is_data)
            given = last - offset + 1 if is_data and first == offset and last is not None else 0
            if 0 < given <= length and response.length in (None, given):
                if self._tag or self._is_verifiable or given == self._size:
                    self._ranges_work, self._wrong_answers = True, 0
                    unless_used.pop_all()
                    return response, given
            elif self._ranges_work or response.status != 200 or response.length == 0:
                self._wrong_answers += 1
                if self._wrong_answers < MOST_WRONG_ANSWERS:
                    raise TransientError("the server answered with other bytes than were asked for")
            elif first == 0 and response.length == self._size:
                self._whole = response
                unless_used.pop_all()
        if not self._ranges_work:
            self._use_one_stream()
        return None

    def _use_one_stream(self) -> SequentialReader:
        compare = not (self._tag or self._is_verifiable)
        self._sequential = SequentialReader(
            self._open_whole, self._size, self._subject, self._meter, compare
        )
        return self._sequential

    def _open_whole(self) -> Response:
        response, self._whole = self._whole or self._get({}), None
        with ExitStack() as unless_used:
            unless_used.callback(response.close)
            if response.status != 200 or (response.length == 0 and self._size):
                raise TransientError(f"the server answered HTTP {response.status} without the data")
            self._check_version(response, response.length, is_data=True)
            unless_used.pop_all()
        return response

    def _check_version(self, response: Response, size: int | None, is_data: bool) -> None:
        if size is not None and size != self._size:
            if response.headers.get("content-type", "").startswith("text/html") and is_data:
                raise SourceError(
                    f"{self._subject} is an HTML page, such as a login page, and not the data. "
                    "Check the URL and the credentials."
                )
            raise resized(self._subject, size, self._size)
        if is_data and not self._is_verifiable:
            tag = tag_of(response)
            if self._tag and tag != self._tag:
                raise changed(self._subject)
            self._tag = self._tag or tag
