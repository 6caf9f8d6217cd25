"""Which way of repair suits which damage."""

from typing import Literal

from stagein.audit.disk import piece_length
from stagein.audit.inspector import Damage
from stagein.audit.result import Finding
from stagein.destination.receipt import Origin
from stagein.destination.records import RecordHeader
from stagein.paths import matches
from stagein.units import format_size

Way = Literal["receipt", "ranges", "item"]


def way_for(damage: Damage) -> Way:
    """As far as the receipt tells. The manifest may yet say that "ranges" cannot be had."""
    entry = damage.entry
    if damage.kind == "touched" or entry.kind != "file":
        return "receipt"
    return "ranges" if entry.offset is not None or entry.path == damage.item else "item"


def bytes_in(damage: Damage) -> int:
    return sum(piece_length(damage.entry.size, number) for number in damage.pieces)


def finding_of(damage: Damage, header: RecordHeader | None, origin: Origin) -> Finding:
    return Finding(damage.entry.path, damage.problem, damage.kind, _fix(damage, header, origin))


def _fix(damage: Damage, header: RecordHeader | None, origin: Origin) -> str:
    entry, way = damage.entry, way_for(damage)
    if matches(entry.path, origin.mutable):
        return "None: jobs may change it."
    if way == "receipt":
        action = "Restore its mtime" if damage.kind == "touched" else f"Make the {entry.kind} again"
        return f"{action}; nothing to fetch."
    if header and header.role == "derived":
        return "Build it again from the data."
    if way == "item":
        return f"Unpack {damage.item} again."
    size = format_size(bytes_in(damage))
    if entry.offset is not None:
        return f"Fetch {size} of {damage.item}."
    if origin.kind in ("mds", "webdataset"):  # it may have been decompressed or cut on its way
        return "Fetch from this shard alone."
    return f"Fetch {size}."
