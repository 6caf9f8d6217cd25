"""Builds a version's indexes and catalogs in the work area, and records them like any file."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stagein.destination.inventory import Listing
from stagein.destination.layout import Destination
from stagein.destination.publish import Version
from stagein.destination.receipt import Origin
from stagein.destination.records import Record, RecordHeader
from stagein.destination.work import Attempt, notes_of
from stagein.hashing import entry_of_file
from stagein.model import STATE_FOLDER, Manifest, Untar
from stagein.paths import matches, printable
from stagein.shards import Indexed, StagedFile, could_hold_samples
from stagein.tree import files_under

DERIVED_ITEM = "(indexes)"
_log = logging.getLogger(__name__)
_FILE_COLUMNS = {
    "path": "string",
    "bytes": "int64",
    **dict.fromkeys(["sha256", "link_target", "item", "verified_by"], "string"),
    **dict.fromkeys(["node", "host", "created"], "string"),
    "staged_at": "timestamp[ms]",  # UTC; with a zone, DuckDB would need pytz to fetch it
}


def catalog(
    destination: Destination, origin: Origin, manifest: Manifest, records: Sequence[Record]
) -> Version:
    """Builds the version of `records`, which are those of the manifest's items, in their order."""
    from stagein.shards.indexes import index_manifest  # pyarrow is slow to import

    attempt = Attempt(destination.work)
    try:
        files = list(_shard_candidates(destination, origin, manifest, records))
        indexed = index_manifest(manifest, files, attempt.data)
        for warning in indexed.warnings:
            _log.warning("%s", warning)
        return finish_version(attempt, origin, records, indexed)
    except BaseException:
        attempt.close()
        raise


def finish_version(
    attempt: Attempt, origin: Origin, records: Sequence[Record], indexed: Indexed
) -> Version:
    """Adds `files.parquet` to the indexes and catalogs in `attempt`, and records them all."""
    header = RecordHeader(DERIVED_ITEM, "", "derived", "generated", int(time.time()))
    made = [entry_of_file(attempt.data, path) for path in files_under(attempt.data)]
    indexes = [entry for entry in made if not entry.path.startswith(f"{STATE_FOLDER}/")]
    listings = [*((record.header, record.entries()) for record in records), (header, indexes)]
    file = Destination(attempt.data).catalog / "files.parquet"
    file.parent.mkdir(parents=True, exist_ok=True)
    write_files_catalog(file, origin, listings)
    made.append(entry_of_file(attempt.data, str(file.relative_to(attempt.data))))
    attempt.record_files(header, made)
    [derived] = attempt.seal()
    return Version(origin, records, derived, indexed.shards, indexed.samples, indexed.warnings)


def _shard_candidates(
    destination: Destination, origin: Origin, manifest: Manifest, records: Sequence[Record]
) -> Iterator[StagedFile]:
    discovered = manifest.kind in ("transfer", "hub")
    for item, record in zip(manifest.items, records, strict=True):
        is_stated = item.shard or not discovered
        if not (is_stated or isinstance(item.sink, Untar) or could_hold_samples(item.path)):
            continue  # without parsing its record
        for path, kind, size, _, sha256, *_ in record.entries():
            if kind == "file" and (is_stated or is_shard_candidate(path, origin)):
                notes = notes_of(record, destination)
                yield StagedFile(path, record.root / path, size, str(sha256), item.shard, notes)


def is_shard_candidate(path: str, origin: Origin) -> bool:
    return could_hold_samples(path) and not matches(path, [STATE_FOLDER, *origin.mutable])


def write_files_catalog(file: Path, origin: Origin, listings: Iterable[Listing]) -> None:
    """`files.parquet`: one row for each staged file or link, written as a stream."""
    from stagein.parquet import write_rows  # pyarrow is slow to import

    of_origin = {name: printable(getattr(origin, name)) for name in ("node", "host", "created")}
    repeated = ["item", "verified_by", *of_origin, "staged_at"]
    write_rows(file, _FILE_COLUMNS, _rows(listings), of_origin, use_dictionary=repeated)


def _rows(listings: Iterable[Listing]) -> Iterator[tuple[object, ...]]:
    for header, entries in listings:
        of_item = printable(header.item), header.verified_by, header.staged_at * 1000
        for path, kind, size, _, sha256, _, target, _ in entries:
            if kind != "folder":
                yield printable(path), size, sha256, target and printable(target), *of_item
