"""A staged folder as something to read from, and the kind that lies on a disk of this machine."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import IO, Literal

from stagein.destination.layout import Destination
from stagein.errors import DestinationError
from stagein.hashing import piece_hash
from stagein.model import PIECE_BYTES
from stagein.peers import protocol
from stagein.peers.holdings import Holdings
from stagein.peers.protocol import HASH_DIGITS, NotYet, Rotted, Span
from stagein.runtime.cancellation import POLL_SECONDS, sleep
from stagein.sources import ReadPolicy, redact, source_errors
from stagein.sources.meter import Meter
from stagein.sources.urls import LOCAL, WEB, protocol_of

Form = Literal["file", "archive"]  # of an item: its one staged file, or what the origin sends
SILENT_SECONDS = 12.0  # a share says "not yet" sooner than this
SLOWEST_RATE = 500_000  # bytes a second, of a peer that a tracker gave
_STEP_BYTES = 256 << 10  # so that a slow peer shows soon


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


def open_peer(url: str, policy: ReadPolicy) -> Peer:
    """One that the user named."""
    return FolderPeer(url, policy) if protocol_of(url) == LOCAL else _share(url, policy, True)


def open_tracked_peer(url: str, policy: ReadPolicy) -> Peer:
    """One that a tracker gave. There are others, so it gets less patience."""
    return _share(url, replace(policy, stall_timeout=SILENT_SECONDS), False)


def _share(url: str, policy: ReadPolicy, may_be_slow: bool) -> Peer:
    from stagein.peers.share_peer import SharePeer  # ssl and http.client are slow to import

    return SharePeer(url, policy, may_be_slow)


def is_staged(url: str, policy: ReadPolicy) -> bool:
    """Whether this is a folder that a sync has written to, or a share."""
    if protocol_of(url) == LOCAL:
        state = Destination(Path(url))
        return any(map(os.path.exists, (state.receipt, state.records, state.journal, state.work)))
    if protocol_of(url) not in WEB or not protocol.read_token() or url.lower().endswith(".json"):
        return False
    from stagein.peers.share_peer import is_share

    return is_share(url, policy)


def _has_hash(content: memoryview, stated: str) -> bool:
    return stated in (protocol.NO_HASH, piece_hash(content))
