"""The fast parser reads an answer as http.client does."""

import io
from http.client import HTTPException, HTTPResponse
from types import SimpleNamespace

from hypothesis import example, given, settings
from hypothesis import strategies as st

from stagein.sources.plain_response import PlainResponse

STATUSES = [
    "HTTP/1.1 200 OK",
    "HTTP/1.1 206 ",
    "HTTP/1.0 200 OK",
    "HTTP/1.1 404 No",
    "HTTP/1.1 200",
]
LINES = [
    *(f"Content-Length:{value}" for value in (" 3", "0", " 30 ", " -1", " 3, 3", "", " 1_0")),
    *(f"connection: {value}" for value in ("Close", "keep-alive")),
    "Transfer-Encoding: chunked",
    'ETag: "a:b"',
    "Vary: a",
    "vary: b",
    " folded",
    "no colon",
    "X-Name: \xe9",
]


def read(kind, answer, method):
    socket = SimpleNamespace(makefile=lambda _: io.BufferedReader(io.BytesIO(answer)))
    with kind(socket, method=method) as response:
        try:
            response.begin()
            headers = {name.lower(): value.strip() for name, value in response.headers.items()}
            body = bytearray(20)
            facts = response.status, headers, response.will_close, response.chunked
            return facts, response.readinto(body), body, response.isclosed()
        except HTTPException as error:
            return type(error)


@settings(max_examples=1000)
@given(
    st.sampled_from(STATUSES),
    st.lists(st.sampled_from(LINES), max_size=4),
    st.sampled_from(["GET", "HEAD"]),
)
@example("HTTP/1.1 200 OK", ["Content-Length: 3", "Vary: a", "vary: b"], "GET")
def test_it_agrees_with_the_standard_library(status, lines, method):
    answer = "\r\n".join([status, *lines, "", "3\r\nabc\r\n0\r\n\r\n"]).encode("latin-1")
    assert read(PlainResponse, answer, method) == read(HTTPResponse, answer, method)
