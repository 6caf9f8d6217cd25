"""The state of what is published: the receipt and its records, damage marks, and added indexes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from stagein.destination.durable import flush, replacing, write_atomically
from stagein.destination.layout import DamagedState, Destination, encode_state, read_state
from stagein.destination.part import Part
from stagein.destination.records import Record, Records, read_records
from stagein.hashing import sha256_of
from stagein.model import Kind
from stagein.paths import matches
from stagein.tree import has_no_link, lstat

# They change which files a source gives, other than by taking a part.
FORM_OPTIONS = ("extract", "decompress", "keep_compressed", "no_manifest")


@dataclass(frozen=True)
class Origin:
    """Which data was asked for, and from where. URLs are kept without their secrets."""

    source: str
    mirrors: list[str]
    node: str
    kind: Kind
    host: str
    created: str
    manifest_digest: str
    only: list[str]  # empty if the whole manifest is staged
    mutable: list[str]
    keep_compressed: bool
    # Older receipts lack the rest.
    no_manifest: bool = False
    extract: list[str] = field(default_factory=list)
    decompress: bool = False
    exclude: list[str] = field(default_factory=list)
    split: str | None = None  # "I/N"
    is_first: bool = False  # `only` is what --first chose, and the rest is to follow
    # The version of the whole, if `pack` has stated it and a part or a rollback needs it.
    whole_version: str | None = field(default=None, compare=False)

    @property
    def part(self) -> Part:
        return Part.of(self.only, self.exclude, self.split)

    @property
    def selection(self) -> dict[str, Any]:
        """The options by which one source gives different files."""
        return {name: getattr(self, name) for name in ("only", "exclude", "split", *FORM_OPTIONS)}

    def names_same_version(self, other: "Origin") -> bool:
        return (self.host, self.created) == (other.host, other.created)


@dataclass(frozen=True)
class Receipt:
    origin: Origin
    version: str
    published_at: int  # seconds since 1970
    files: int
    size: int
    shards: int
    samples: int
    warnings: list[str]
    records_bytes: int = 0  # so that a list cut short is noticed
    former_records_bytes: int | None = None  # for a crash just before their mtimes were renewed

    def is_same_publish(self, other: "Receipt | None") -> bool:
        """Whether they differ at most by the mtimes that were recorded anew since."""
        facts = attrgetter("origin", "version", "published_at")
        return other is not None and facts(self) == facts(other)

    def encode(self) -> bytes:
        return encode_state(asdict(self))


def read_receipt(destination: Destination) -> Receipt | None:
    stored = read_state(destination.receipt)
    if stored is None:
        return None
    try:
        return receipt_of(stored)
    except (KeyError, TypeError):
        raise DamagedState(destination.receipt) from None


def receipt_of(stored: Mapping[str, Any]) -> Receipt:
    """Raises KeyError or TypeError if a field is missing."""
    known = _known(Receipt, stored)
    known["origin"] = Origin(**_known(Origin, stored["origin"]))
    return Receipt(**known)


def _known(kind: type[Origin | Receipt], stored: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def published_records(destination: Destination, receipt: Receipt | None) -> list[Record]:
    """The records of what is published, even if its receipt is gone. Valid until a publish."""
    if receipt:
        return list(stream_records(destination, receipt))
    file = destination.records
    return list(read_records(file, destination.root)) if file.is_file() else []


def stream_records(destination: Destination, receipt: Receipt) -> Records:
    """The records of what is published, in flat memory. Valid until a publish."""
    file, sizes = destination.records, (receipt.records_bytes, receipt.former_records_bytes)
    if not file.is_file() or file.stat().st_size not in sizes:
        raise DamagedState(file)
    return Records(file, destination.root)


@contextmanager
def rewriting_records(destination: Destination, file: Path) -> Iterator[IO[bytes]]:
    """Yields the stream whose content replaces `file`. The caller holds the lock.

    If those are the published records, the receipt is made to fit both the old and the new, so
    that a crash leaves either whole.
    """
    receipt = read_receipt(destination) if file == destination.records else None
    with replacing(file) as temporary, temporary.open("wb") as out:
        yield out
        if receipt:
            former = found.st_size if (found := lstat(file)) else None
            receipt = replace(receipt, records_bytes=out.tell(), former_records_bytes=former)
            write_atomically(destination.receipt, receipt.encode())


def read_marks(destination: Destination) -> dict[str, str]:
    """From a damaged file's path to its problem."""
    stored = read_state(destination.marks) or {"problems": {}}
    if not isinstance(stored.get("problems"), dict):
        raise DamagedState(destination.marks)
    return dict(stored["problems"])


def has_marks(destination: Destination, mutable: Sequence[str]) -> bool:
    """Whether any mark counts. That of a mutable file does only once the file no longer is."""
    return any(path == "." or not matches(path, mutable) for path in read_marks(destination))


def write_marks(destination: Destination, problems: Mapping[str, str]) -> None:
    """Replaces all marks. The caller holds the lock."""
    if problems:
        write_atomically(destination.marks, encode_state({"problems": dict(problems)}))
    elif destination.marks.exists():
        destination.marks.unlink()
        flush(destination.state)


def added_indexes(destination: Destination) -> dict[str, str]:
    """The sha256 of each unchanged file that `stagein index` wrote outside any receipt."""
    listed = (read_state(destination.indexed) or {}).get("sha256", {})
    return {
        path: sha256
        for path, sha256 in listed.items()
        if (file := destination.root / path).is_file()
        if has_no_link(file) and sha256_of(file) == sha256
    }


def write_added_indexes(destination: Destination, hashes: Mapping[str, str]) -> None:
    write_atomically(destination.indexed, encode_state({"sha256": dict(hashes)}))
