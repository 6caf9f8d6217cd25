"""Which repair strategy suits which damage."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from stagein.auditing.disk import piece_length
from stagein.auditing.inspector import Damage
from stagein.auditing.result import Finding
from stagein.destination.receipt import Origin
from stagein.destination.records import Record
from stagein.manifest_kinds import traits_of
from stagein.paths import matches
from stagein.units import format_size

Strategy = Literal["receipt", "ranges", "item"]
# Each costs a request and some flushes, so beyond this the tarball's one stream is quicker.
_MOST_MEMBERS_BY_RANGE = 2000


def strategy_for(damage: Damage) -> Strategy:
    """The cheapest repair, as far as the receipt tells. The manifest may rule out "ranges"."""
    entry = damage.entry
    if damage.kind == "touched" or entry.kind != "file":
        return "receipt"
    return "ranges" if entry.offset is not None or entry.path == damage.item else "item"


def beyond_ranges(damage: Iterable[Damage]) -> set[str]:
    """The items that are staged again whole."""
    counts = Counter((each.item, strategy_for(each)) for each in damage)
    return {
        item
        for (item, strategy), count in counts.items()
        if strategy == "item" or (strategy == "ranges" and count > _MOST_MEMBERS_BY_RANGE)
    }


def bytes_in(damage: Damage) -> int:
    return sum(piece_length(damage.entry.size, number) for number in damage.pieces)


def findings_of(
    damage: Collection[Damage], records: Iterable[Record], origin: Origin
) -> list[Finding]:
    if not damage:
        return []
    derived = {record.header.item for record in records if record.header.role == "derived"}
    whole = beyond_ranges(damage)
    return [
        Finding(each.entry.path, each.problem, each.kind, _fix(each, derived, whole, origin))
        for each in damage
    ]


def _fix(damage: Damage, derived: set[str], whole: set[str], origin: Origin) -> str:
    entry, strategy = damage.entry, strategy_for(damage)
    if matches(entry.path, origin.mutable):
        return "None: jobs may change it."
    if strategy == "receipt":
        action = "Record its mtime" if damage.kind == "touched" else f"Make the {entry.kind} again"
        return f"{action}; nothing to fetch."
    if damage.item in derived:
        return "Build it again from the data."
    if damage.item in whole:
        return f"Unpack {damage.item} again."
    size = format_size(bytes_in(damage))
    if entry.offset is not None:
        return f"Fetch {size} of {damage.item}."
    if traits_of(origin.kind).alters_shards or origin.decompress:
        return "Fetch from this shard alone."
    return f"Fetch {size}."
