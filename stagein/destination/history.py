"""The versions that a destination has held. The list is published with each new receipt."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from stagein.destination.layout import Destination, encode_state, read_state
from stagein.destination.ownership import Ownership
from stagein.destination.receipt import Origin, Receipt, read_receipt
from stagein.destination.records import Record
from stagein.errors import DestinationError
from stagein.model import FileEntry
from stagein.spool import Keys, json_list, sorted_spool

_VERSIONS_LISTED = 1000
_PATHS_NAMED = 3
Action = Literal["stage", "update", "rollback"]


class Difference(NamedTuple):
    """Counts of files, against the version before."""

    added: int
    changed: int
    removed: int
    examples: list[str]  # a few paths of each kind, after `+`, `~` or `-`


class Abandoned(NamedTuple):
    """The version that a rollback left, and how to tell that a source still offers it."""

    version: str
    host: str
    created: str
    manifest_digest: str
    part: str
    fingerprint: str
    selection: dict[str, Any] | None = None  # the options that chose its files; format 1 has none
    whole_version: str | None = None  # of the source, if it was a part and that is known


class HistoryEntry(NamedTuple):
    version: str
    published_at: int  # seconds since 1970
    action: Action
    source: str
    created: str
    files: int
    size: int
    difference: Difference | None = None  # None if a release without a history published it
    abandoned: Abandoned | None = None

    def as_fields(self) -> dict[str, Any]:
        nested = {"difference": self.difference, "abandoned": self.abandoned}
        return self._asdict() | {key: value and value._asdict() for key, value in nested.items()}


def read_history(destination: Destination) -> list[HistoryEntry]:
    """Oldest first, and ending in the receipt's version. A list that is unreadable is empty."""
    entries = []
    with suppress(DestinationError, KeyError, TypeError):
        stored = read_state(destination.history) or {"versions": []}
        entries = [_entry_of(fields) for fields in stored["versions"]]
    receipt = read_receipt(destination)
    if receipt and not (entries and entries[-1].version == receipt.version):
        entries.append(_entry_for(receipt, "update" if entries else "stage"))
    return entries


def abandoned_version(destination: Destination) -> Abandoned | None:
    """What a rollback left, if nothing has been published since."""
    return entries[-1].abandoned if (entries := read_history(destination)) else None


def fingerprint(origin: Origin, identities: Iterable[str]) -> str:
    """The digest of a JSON list: the manifest's digest, `created`, and the sorted identities."""
    opening = json.dumps([origin.manifest_digest, origin.created]).removesuffix("]")
    digest = hashlib.sha256()
    for text in chain([opening, ", "], json_list(sorted_spool(identities)), "]"):
        digest.update(text.encode())
    return digest.hexdigest()[:32]


def staged_fingerprint(origin: Origin, records: Iterable[Record]) -> str:
    return fingerprint(origin, (r.header.identity for r in records if r.header.role == "data"))


def abandoning(receipt: Receipt, records: Iterable[Record]) -> Abandoned:
    origin = receipt.origin
    facts = origin.host, origin.created, origin.manifest_digest, origin.part.flags
    identity = staged_fingerprint(origin, records), origin.selection, origin.whole_version
    return Abandoned(receipt.version, *facts, *identity)


def next_history(
    destination: Destination, receipt: Receipt, change: Difference, abandoned: Abandoned | None
) -> bytes:
    """The list as it will be once `receipt` is published."""
    entries = read_history(destination)
    if not (entries and entries[-1].version == receipt.version):
        action: Action = "rollback" if abandoned else "update" if entries else "stage"
        entries.append(_entry_for(receipt, action)._replace(difference=change, abandoned=abandoned))
    return encode_state({"versions": [entry.as_fields() for entry in entries[-_VERSIONS_LISTED:]]})


def difference(
    outgoing: Sequence[Record], incoming: Sequence[Record], owners: Ownership
) -> Difference:
    """Between the data records that the two versions do not share. `owners` knows the old."""
    before, after = (sum(r.header.files for r in records) for records in (outgoing, incoming))
    if not before:
        paths = islice(_files_of(incoming), _PATHS_NAMED)
        return Difference(after, 0, 0, [f"+{entry.path}" for entry in paths])
    counts, examples = {"+": 0, "~": 0}, []
    for entry, old in owners.with_outgoing(_files_of(incoming)):
        if old is None:
            sign = "+"
        elif (old.sha256, old.link_target) == (entry.sha256, entry.link_target):
            continue
        else:
            sign = "~"
        counts[sign] += 1
        if counts[sign] <= _PATHS_NAMED:
            examples.append(sign + entry.path)
    if removed := before - after + counts["+"]:
        new = Keys(entry.path for entry in _files_of(incoming))
        gone = (entry.path for entry in _files_of(outgoing) if entry.path not in new)
        examples += (f"-{path}" for path in islice(gone, min(removed, _PATHS_NAMED)))
    return Difference(counts["+"], counts["~"], removed, examples)


def _files_of(records: Iterable[Record]) -> Iterator[FileEntry]:
    return (entry for record in records for entry in record.entries() if entry.kind != "folder")


def _entry_for(receipt: Receipt, action: Action) -> HistoryEntry:
    facts = receipt.origin.source, receipt.origin.created, receipt.files, receipt.size
    return HistoryEntry(receipt.version, receipt.published_at, action, *facts)


def _entry_of(fields: dict[str, Any]) -> HistoryEntry:
    change, abandoned = fields["difference"], fields["abandoned"]
    return HistoryEntry(**fields)._replace(
        difference=change and Difference(**change), abandoned=abandoned and Abandoned(**abandoned)
    )
