"""Which files a hash of the source proves, and --require-hashes."""

from collections.abc import Iterable
from itertools import compress

from stagein.destination.records import Record
from stagein.errors import DataError, bullets
from stagein.model import Decompress, Item
from stagein.paths import printable
from stagein.runtime.threads import parallel_map
from stagein.sources import Source
from stagein.sources.base import STAT_THREADS
from stagein.spool import Spool
from stagein.units import counted

UNPROVEN = ("size", "count")  # how `verified_by` begins where no hash proved a file


def is_unproven(record: Record) -> bool:
    return record.header.verified_by.startswith(UNPROVEN)


def is_proven_in_segments(record: Record) -> bool:
    """Whether its pieces or parts were checked, and the hash of the whole was taken on trust."""
    return record.header.verified_by.partition("@")[0].endswith(("-pieces", "-parts"))


def unproven_files(records: Iterable[Record]) -> int:
    return sum(record.header.files for record in records if is_unproven(record))


def require_hashes(items: Iterable[tuple[Item, Record | None]], source: Source) -> None:
    """Raises, before the first byte, for the items that no hash proves or would prove."""

    def lacks_hash(pair: tuple[Item, Record | None]) -> bool:
        item, record = pair
        if record:
            return is_unproven(record)
        if isinstance(item.sink, Decompress) and item.sink.digests:
            return False
        return not all(
            part.digests or (part.is_listed and source.stated_digests(part))
            for part in item.objects
        )

    doubtful = Spool(pair for pair in items if not pair[0].is_hashed)
    verdicts = parallel_map(lacks_hash, doubtful, STAT_THREADS, ahead=4 * STAT_THREADS)
    if paths := Spool(item.path for item, _ in compress(doubtful, verdicts)):
        is_listed = doubtful[0][0].objects[0].is_listed  # only then is the store asked
        advice = "upload them with a checksum" if is_listed else "give a checksum list"
        raise DataError(
            f"{source.url} has no hash for {counted(len(paths), 'file')}, and --require-hashes "
            f"refuses those. Write a manifest with `stagein manifest`, or {advice}:"
            + bullets(map(printable, paths))
        )
