"""`files.parquet`: one row for each staged file or link, written as a stream."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stagein.destination.inventory import Listing
from stagein.destination.receipt import Origin
from stagein.parquet import write_rows
from stagein.paths import printable

_COLUMNS = {
    "path": "string",
    "bytes": "int64",
    **dict.fromkeys(["sha256", "link_target", "item", "verified_by"], "string"),
    **dict.fromkeys(["node", "host", "created"], "string"),
    "staged_at": "timestamp[ms]",  # UTC; with a zone, DuckDB would need pytz to fetch it
}


def write_files_catalog(file: Path, origin: Origin, listings: Iterable[Listing]) -> None:
    of_origin = {name: printable(getattr(origin, name)) for name in ("node", "host", "created")}
    repeated = ["item", "verified_by", *of_origin, "staged_at"]
    write_rows(file, _COLUMNS, _rows(listings), of_origin, use_dictionary=repeated)


def _rows(listings: Iterable[Listing]) -> Iterator[tuple[object, ...]]:
    for header, entries in listings:
        of_item = printable(header.item), header.verified_by, header.staged_at * 1000
        for path, kind, size, _, sha256, _, target, _ in entries:
            if kind != "folder":
                yield printable(path), size, sha256, target and printable(target), *of_item
