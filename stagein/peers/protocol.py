"""What the two sides of a share say to each other, over HTTP or within one process."""

import hmac
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from stagein.destination.records import RecordHeader
from stagein.model import STATE_FOLDER, FileEntry

ROUTES = f"{STATE_FOLDER}/share/1"  # the number is the protocol's version
TOKEN_VARIABLE = "STAGEIN_SHARE_TOKEN"
CHALLENGE = 'Bearer realm="stagein share"'
CHILD_HEADER, PIECE_HEADER, VERSIONS_HEADER = "stagein-child", "stagein-piece", "stagein-versions"
HASH_DIGITS = 16  # of a piece's hash
NO_HASH = "-" * HASH_DIGITS  # in a record that was restored from the catalog
MOST_SPANS = 1000  # in one request, and together no longer than a piece


class NotYet(Exception):
    """The peer is still fetching it, or is busy with earlier requests."""


class Full(Exception):
    """The peer has as many children as it takes."""


class Rotted(Exception):
    """What the peer sent does not match its own record."""


class Slow(Exception):
    """The peer sends, but too little."""


class Unpacked(Exception):
    """The peer no longer has the archive, but has the files that came out of it."""


@dataclass
class Lacking(Exception):
    """The peer does not have it, and is not about to."""

    what: str
    versions: tuple[str, ...] = ()  # of the manifests that it holds or fetches


class Span(NamedTuple):
    """A piece of one of an item's staged files. In an answer, its bytes follow its hash."""

    identity: str
    path: str
    offset: int
    length: int


class Member(NamedTuple):
    """A record's entry, with what only the disk knows."""

    entry: FileEntry
    mode: int | None  # None if it is gone
    hard_link_to: str | None = None  # an earlier member


@dataclass
class Listing:
    """A record as a peer sent it: its header, and then its members, many to a line."""

    file: IO[bytes]

    def __post_init__(self) -> None:
        self.file.seek(0)
        self.header = RecordHeader._make(json.loads(self.file.readline()))
        self._start = self.file.tell()

    def members(self) -> Iterator[Member]:
        """Several of these may be under way at once, in one thread."""
        position = self._start
        while self.file.seek(position) and (line := self.file.readline()):
            position += len(line)
            yield from (Member(FileEntry._make(entry), *rest) for entry, *rest in json.loads(line))

    def close(self) -> None:
        self.file.close()


def derived_identity(version: str) -> str:
    """Names a version's indexes and catalogs, whose record has no identity."""
    return f"derived-{version}"


def piece_hash_in(entry: FileEntry, number: int) -> str:
    return entry.pieces[number * HASH_DIGITS : (number + 1) * HASH_DIGITS] or NO_HASH


def json_line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def read_token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())


def signer(token: bytes, *facts: str) -> hmac.HMAC:
    """Proves that a request or an answer is from one who has the token, which thus stays home."""
    return hmac.new(token, json_line(facts), "sha256")


def authorization(token: bytes, route: str, byte_range: str, body: bytes) -> str:
    signature = signer(token, "request", route, byte_range)
    signature.update(body)
    return f"Stagein {signature.hexdigest()}"
