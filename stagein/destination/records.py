"""Records: what each item left on disk. The work area and the receipt keep them in one format.

A records file is JSON lines. Each record is one header line, then its entries, up to a thousand
to a line. The header gives the entries' length, so that a reader can step over them. Both are
arrays, in the order of the fields of RecordHeader and FileEntry: that order is the format.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal, NamedTuple, get_args

from stagein.destination.layout import DamagedState
from stagein.model import STATE_FOLDER, FileEntry

_ENTRIES_IN_A_LINE = 1000
_SHORT_LIST_BYTES = 512
_DIGEST_MODULUS = 1 << 256
_decode = json.JSONDecoder().raw_decode
_encode = json.JSONEncoder(separators=(",", ":")).encode

# data: an item of this version. derived: its indexes and catalogs.
# spare: no part of this version, but left in the tree by format 1. The next publish takes it out.
Role = Literal["data", "derived", "spare"]


class RecordHeader(NamedTuple):
    item: str  # the item's path
    identity: str  # "" if these files can stand for no item
    role: Role
    verified_by: str  # sha256, another hash's name, count or size
    staged_at: int = 0  # seconds since 1970
    archive_sha256: str | None = None  # of the tarball that the entries came from
    files: int = 0
    size: int = 0
    digest: str = "0"  # the sum of its entries' digests, so that their order does not matter
    list_bytes: int = 0


class Record(NamedTuple):
    header: RecordHeader
    root: Path  # the folder under which its entries lie now
    list_file: Path
    list_offset: int
    stored_bytes: int  # in `list_file`, with its header
    short_list: bytes | None = None  # kept at hand, so that a plain file costs no second read

    def entries(self) -> Iterator[FileEntry]:
        try:
            for line in self._lines():
                yield from _entries_in(line)
        except (ValueError, TypeError):
            raise DamagedState(self.list_file) from None

    def with_role(self, role: Role) -> "Record":
        return self._replace(header=self.header._replace(role=role))

    def copy_to(self, out: IO[bytes]) -> None:
        out.write(_line(self.header))
        out.writelines(self._lines())

    def _lines(self) -> Iterator[bytes]:
        if self.short_list is not None:
            yield from self.short_list.splitlines(True)
            return
        with self.list_file.open("rb") as file:
            file.seek(self.list_offset)
            left = self.header.list_bytes
            while left:
                if not (line := file.readline(left)):
                    raise DamagedState(self.list_file)
                left -= len(line)
                yield line


class EntryBlock(NamedTuple):
    """One line of a record's entries, with what they add to its header."""

    line: bytes
    files: int
    size: int
    digest: int

    @classmethod
    def of(cls, entries: Sequence[FileEntry]) -> "EntryBlock":
        files = [entry for entry in entries if entry.kind != "folder"]
        data = (entry for entry in files if not entry.path.startswith(f"{STATE_FOLDER}/"))
        size, digest = sum(entry.size for entry in files), sum(map(entry_digest, data))
        return cls(_line(entries) if entries else b"", len(files), size, digest)

    def entries(self) -> Iterator[FileEntry]:
        return _entries_in(self.line) if self.line else iter(())


class EntryList:
    """Collects one item's entries in flat memory."""

    def __init__(self, spill_folder: Path, first: Iterable[FileEntry] = ()) -> None:
        self._spill_folder = spill_folder
        self._spill: IO[bytes] | None = None
        self._pending: list[FileEntry] = []
        self._superseded: dict[str, int] = {}
        self._files = self._size = self._digest = 0
        for entry in first:
            self.add(entry)

    @classmethod
    def write(
        cls, header: RecordHeader, entries: Iterable[FileEntry], out: IO[bytes], spill_folder: Path
    ) -> None:
        """Writes one record of these entries."""
        with closing(cls(spill_folder, entries)) as listed:
            listed.write_record(header, out)

    def add(self, entry: FileEntry, replaces: bool = False) -> None:
        """Adds an entry, which `replaces` an earlier one when a tarball repeats a name."""
        if replaces:
            self._superseded[entry.path] = self._superseded.get(entry.path, 0) + 1
        self._pending.append(entry)
        if len(self._pending) == _ENTRIES_IN_A_LINE:
            self.spill()

    def spill(self, *following: EntryBlock) -> None:
        """Spills the pending entries, and then blocks in which no entry replaces another."""
        self._spill = self._spill or tempfile.TemporaryFile(dir=self._spill_folder)  # noqa: SIM115
        for block in (EntryBlock.of(self._pending), *following):
            self._spill.write(block.line)
            self._files += block.files
            self._size += block.size
            self._digest += block.digest
        self._pending = []

    def entries(self) -> Iterator[FileEntry]:
        """Yields those that are not replaced. Add none until the iteration ends."""
        superseded = dict(self._superseded)
        for entry in self._all_added():
            if superseded.get(entry.path):
                superseded[entry.path] -= 1
            else:
                yield entry

    @property
    def digest(self) -> str:
        """What its record's header will say, if no entry replaces another."""
        return f"{(self._digest + EntryBlock.of(self._pending).digest) % _DIGEST_MODULUS:x}"

    def write_record(self, header: RecordHeader, out: IO[bytes]) -> None:
        if self._superseded:
            self.write(header, self.entries(), out, self._spill_folder)
            return
        tail = EntryBlock.of(self._pending)
        spilled = self._spill.seek(0, 2) if self._spill else 0
        header = header._replace(
            files=self._files + tail.files,
            size=self._size + tail.size,
            digest=f"{(self._digest + tail.digest) % _DIGEST_MODULUS:x}",
            list_bytes=spilled + len(tail.line),
        )
        out.write(_line(header))
        if self._spill:
            self._spill.seek(0)
            shutil.copyfileobj(self._spill, out)
        out.write(tail.line)

    def clear(self) -> None:
        """Forgets all that was added."""
        self.close()
        self._spill, self._pending, self._superseded = None, [], {}
        self._files = self._size = self._digest = 0

    def close(self) -> None:
        if self._spill:
            self._spill.close()

    def _all_added(self) -> Iterator[FileEntry]:
        if self._spill:
            self._spill.seek(0)
            for line in self._spill:
                yield from _entries_in(line)
        yield from self._pending


def read_records(list_file: Path, root: Path) -> Iterator[Record]:
    offset = 0
    with list_file.open("rb") as file:
        while line := file.readline():
            offset += len(line)
            try:
                header = RecordHeader._make(_decode(line.decode())[0])
                short_list = None
                if header.list_bytes > _SHORT_LIST_BYTES:
                    file.seek(offset + header.list_bytes)
                elif len(short_list := file.read(header.list_bytes)) != header.list_bytes:
                    raise DamagedState(list_file)
            except (ValueError, TypeError):
                raise DamagedState(list_file) from None
            yield Record(header, root, list_file, offset, len(line) + header.list_bytes, short_list)
            offset += header.list_bytes


@dataclass(frozen=True)
class Records:
    """The records of one file. Each pass reads them anew, so that any number take no memory."""

    file: Path
    root: Path
    without: Collection[Role] = ()  # the roles that are passed over

    def __iter__(self) -> Iterator[Record]:
        return (r for r in read_records(self.file, self.root) if r.header.role not in self.without)

    def having(self, *roles: Role) -> "Records":
        return replace(self, without=[role for role in get_args(Role) if role not in roles])

    def entries(self) -> Iterator[FileEntry]:
        return (entry for record in self for entry in record.entries())


def version_of(records: Iterable[Record]) -> str:
    """A digest of the paths and contents alone, so equal on all nodes and for any packing."""
    return version_from(sum(int(record.header.digest, 16) for record in records))


def version_from(total: int) -> str:
    """The version of entries whose digests have this sum."""
    return hashlib.sha256((total % _DIGEST_MODULUS).to_bytes(32)).hexdigest()[:12]


def _entries_in(line: bytes) -> Iterator[FileEntry]:
    return map(FileEntry._make, _decode(line.decode())[0])


def entry_digest(entry: FileEntry) -> int:
    """What a file or link adds to a version."""
    facts = f"{entry.path}\0{entry.sha256}\0{entry.link_target}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(facts).digest())


def _line(value: object) -> bytes:
    return f"{_encode(value)}\n".encode()
