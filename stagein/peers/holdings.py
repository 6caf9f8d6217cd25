"""What a destination can give to others: the files that its records name, and a run's pieces.

Everything is asked for by its item's identity, and a file is checked against its record once it is
open. So an update in mid-read gives the old bytes or none, and a job's file is never given.
"""

import hashlib
import os
import re
import socket
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache, partial
from io import FileIO
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from stagein.destination import work
from stagein.destination.activity import writer_of
from stagein.destination.hidden import location
from stagein.destination.layout import Destination
from stagein.destination.part import Part
from stagein.destination.readiness import check
from stagein.errors import DestinationError
from stagein.hashing import is_piece_of
from stagein.model import PIECE_BYTES, FileEntry
from stagein.peers.known import KnownRecord, KnownRecords
from stagein.peers.offer import relay_folder
from stagein.peers.protocol import (
    HASH_DIGITS,
    MOST_SPANS,
    Lacking,
    Member,
    NotYet,
    Span,
    Unpacked,
    json_line,
    piece_hash_in,
)
from stagein.peers.tracker import Wanted
from stagein.tree import files_under, has_no_link, lstat, stamp_of

T = TypeVar("T")
_MOST_PROBLEMS = 20
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Extent(NamedTuple):
    """Bytes of an open file, which is the caller's to close."""

    file: FileIO
    offset: int
    length: int
    piece_hash: str = ""  # as it was when the piece was written


class Holdings:
    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._known = KnownRecords(destination)
        self._awaited_logs: set[Path] = set()

    def activity(self) -> object:
        """A value that changes when something that was not there yet may have come."""
        folders = (self.destination.work, relay_folder(self.destination))
        return tuple(map(stamp_of, (*folders, *self._awaited_logs.copy())))

    def inventory(self) -> Iterator[bytes]:
        """Lines of JSON: the state, and then for each item its header and its one file or top."""
        known = self._known
        known.refresh()
        receipt, records = known.receipt, known.published.records
        part = receipt.origin.part if receipt else Part()
        split = str(part.split) if part.split else None
        readiness = check(self.destination, part.only, exclude=part.exclude, split=split)
        problems = [problem.text for problem in readiness.problems[:_MOST_PROBLEMS]]
        if not problems and not (receipt and receipt.is_same_publish(readiness.receipt)):
            raise NotYet
        try:
            coming = known.announcement()
        except ValueError:
            raise NotYet from None
        state: dict[str, object] = {"receipt": receipt and asdict(receipt), "problems": problems}
        state["folder"] = folder_id(self.destination)
        yield json_line(state | {"coming": list(coming.identities) if coming else []})
        data = (self._summary(each) for each in records if each.record.header.role == "data")
        while block := list(islice(data, MOST_SPANS)):
            yield json_line(block)

    def listing(self, identity: str) -> Iterator[bytes]:
        """The lines of a `Listing`."""

        def opened(known: KnownRecord | None) -> tuple[KnownRecord, Iterator[FileEntry]] | None:
            return (known, known.entries()) if known else None

        known, entries = self._look(identity, opened)
        yield json_line(known.record.header)
        first_names: dict[int, str] = {}
        members = (self._member(known, entry, first_names) for entry in entries)
        while block := list(islice(members, MOST_SPANS)):
            yield json_line(block)

    def file_piece(self, identity: str, number: int) -> Extent:
        """A piece of an item's one file, which may still be unfinished."""

        def find(known: KnownRecord | None) -> Extent | None:
            entry = known and self._known.entry(known, known.record.header.item)
            offset = number * PIECE_BYTES
            if known and entry and offset < entry.size:
                length = min(PIECE_BYTES, entry.size - offset)
                if file := self._open(known.record.root, entry, offset, length):
                    return Extent(file, offset, length, piece_hash_in(entry, number))
            return self._unfinished_piece(identity, number)

        return self._look(identity, find)

    def archive_piece(self, identity: str, number: int) -> Extent:
        """A piece of the archive that is being unpacked, or was a moment ago."""

        def find(known: KnownRecord | None) -> Extent | None:
            with suppress(FileNotFoundError):
                file = _open_plain(relay_folder(self.destination) / f"{identity}.{number}")
                length = os.fstat(file.fileno()).st_size - HASH_DIGITS
                return Extent(file, HASH_DIGITS, length, file.read(HASH_DIGITS).decode())
            if known and not self._is_marked(known):
                raise Unpacked
            return None

        return self._look(identity, find)

    def spans(self, spans: Sequence[Span]) -> bytes:
        """The hash and the bytes of each, end to end."""
        is_real = cache(has_no_link)

        def read(known: KnownRecord | None, span: Span) -> bytes | None:
            entry = known and self._known.entry(known, span.path)
            if not (known and entry and span.offset + span.length <= entry.size):
                return None
            if not (file := self._open(known.record.root, entry, *span[2:], is_real)):
                return None
            with file:
                content = os.pread(file.fileno(), span.length, span.offset)
            stated = piece_hash_in(entry, span.offset // PIECE_BYTES).encode()
            return stated + content if len(content) == span.length else None

        contents: list[bytes] = []
        for identity, group in groupby(spans, lambda span: span.identity):
            known = self._known.record(identity)
            for span in group:
                content = None
                with suppress(OSError, DestinationError):
                    content = read(known, span)
                if content is None:
                    content = self._look(identity, partial(read, span=span), span.path)
                contents.append(content)
        return b"".join(contents)

    def published_file(self, path: str) -> tuple[FileIO, FileEntry]:
        self._known.refresh()
        with suppress(OSError, DestinationError):
            entry = self._known.by_path(path)
            if entry and (file := self._open(self.destination.root, entry, 0, entry.size)):
                return file, entry
        raise Lacking(path)

    def _look(
        self, identity: str, find: Callable[[KnownRecord | None], T | None], path: str = ""
    ) -> T:
        """Calls `find` with the item's record, and once more if a publish may have moved it."""
        try:
            coming = self._known.announcement()  # first, since its run may end meanwhile
        except ValueError:
            raise NotYet from None
        for _ in range(2):
            known = self._known.record(identity)
            with suppress(OSError, DestinationError):
                if (found := find(known)) is not None:
                    return found
            if known and known.record.root != self.destination.root:
                self._known.forget_work()
            elif not known and coming and identity in coming.identities:
                break
            if self.destination.journal.exists() and writer_of(self.destination):
                raise NotYet  # its record has left the work area, and is not yet published
        if coming and identity in coming.identities:
            raise NotYet
        receipt = self._known.receipt
        versions = [Wanted.of(receipt.origin).version] if receipt else []
        raise Lacking(path, (*versions, coming.version) if coming else tuple(versions))

    def _open(
        self,
        root: Path,
        entry: FileEntry,
        offset: int,
        length: int,
        is_real: Callable[[str], bool] = has_no_link,
    ) -> FileIO | None:
        """Opens the file, if those bytes are still the record's as far as its metadata tells."""
        published = self.destination.root
        if entry.kind != "file" or (root == published and entry.path in self._known.marks):
            return None
        for folder in dict.fromkeys((root, published)):  # a publish moves it from one to the other
            place = location(folder, entry.path)
            with suppress(OSError), ExitStack() as unless_used:
                if is_real(os.path.dirname(place)):
                    file = unless_used.enter_context(_open_plain(place))
                    if _is_unchanged(file, entry, offset, length):
                        unless_used.pop_all()
                        return file
        return None

    def _unfinished_piece(self, identity: str, number: int) -> Extent | None:
        data, log = work.partial_paths(self.destination, identity)
        try:
            logged = log.read_bytes()
        except FileNotFoundError:
            self._awaited_logs.discard(log)
            return None
        self._awaited_logs.add(log)
        line = logged[max(0, logged.rfind(b"\n%d " % number)) :]
        if not (match := re.match(rb"\n%d ([0-9a-f]{16})" % number, line)):
            return None
        for path in files_under(data)[:1]:
            file, offset = _open_plain(data / path), number * PIECE_BYTES
            # Reading ahead would cache the zeros of pieces that are yet to be written.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            length = min(PIECE_BYTES, os.fstat(file.fileno()).st_size - offset)
            return Extent(file, offset, length, match[1].decode())
        return None

    def _is_marked(self, known: KnownRecord) -> bool:
        marks = self._known.marks
        is_published = known.record.root == self.destination.root
        return bool(marks) and is_published and any(e.path in marks for e in known.entries())

    def _member(self, known: KnownRecord, entry: FileEntry, first_names: dict[int, str]) -> Member:
        roots = (known.record.root, self.destination.root)
        if not (found := next(filter(None, (lstat(location(r, entry.path)) for r in roots)), None)):
            return Member(entry, None)
        is_linked = entry.kind == "file" and found.st_nlink > 1
        first = first_names.setdefault(found.st_ino, entry.path) if is_linked else entry.path
        return Member(entry, found.st_mode & 0o777, None if first == entry.path else first)

    def _summary(self, known: KnownRecord) -> tuple[object, ...]:
        header, entries = known.record.header, known.entries()
        first = list(islice(entries, 2))
        if [(e.path, e.kind, e.offset) for e in first] == [(header.item, "file", None)]:
            mode = self._member(known, first[0], {}).mode or 0
            return header, first[0].sha256, bool(mode & stat.S_IXUSR), None
        top = first[0].path.partition("/")[0] if first and first[0].kind == "folder" else None
        is_top = all(entry.path.partition("/")[0] == top for entry in chain(first, entries))
        return header, None, False, top if is_top else None


def folder_id(destination: Destination) -> str | None:
    """Tells a folder from all others, so that a run can know a share of its own DEST.

    Machines from one image may agree in name and inodes, but not in the id of their boot.
    """
    try:
        found = os.stat(destination.root)
    except OSError:
        return None
    machine = socket.gethostname()
    with suppress(OSError):
        machine = _BOOT_ID.read_text()
    return hashlib.sha256(json_line([machine, found.st_dev, found.st_ino])).hexdigest()[:32]


def _open_plain(path: Path | str) -> FileIO:
    """Follows no link, and does not wait for a pipe."""
    return FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))


def _is_unchanged(file: FileIO, entry: FileEntry, offset: int, length: int) -> bool:
    """A file with another mtime may only have been touched, so then its pieces decide."""
    found = os.fstat(file.fileno())
    if not stat.S_ISREG(found.st_mode) or found.st_size != entry.size:
        return False
    return found.st_mtime_ns == entry.mtime_ns or all(
        is_piece_of(
            entry, start // PIECE_BYTES, memoryview(os.pread(file.fileno(), PIECE_BYTES, start))
        )
        for start in range(offset - offset % PIECE_BYTES, offset + length, PIECE_BYTES)
    )
