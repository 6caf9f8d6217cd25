"""Builds a version's indexes and catalogs in the work area, and records them like any file."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from stagein.destination.layout import Destination
from stagein.destination.publish import Version
from stagein.destination.receipt import Origin
from stagein.destination.records import EntryList, Record, RecordHeader
from stagein.destination.work import Attempt, notes_of
from stagein.hashing import entry_for
from stagein.model import STATE_FOLDER, FileEntry, Manifest
from stagein.paths import matches
from stagein.shards import Indexed, StagedFile, build_indexes, could_hold_samples

DERIVED_ITEM = "(indexes)"
_log = logging.getLogger(__name__)


def catalog(
    destination: Destination,
    origin: Origin,
    manifest: Manifest,
    records: Sequence[Record],
) -> Version:
    """`records` are those of the manifest's items, in their order."""
    attempt = Attempt(destination.work)
    try:
        files = list(_shard_candidates(destination, origin, manifest, records))
        indexed = build_indexes(manifest, files, attempt.data)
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
    from stagein.staging.files_catalog import write_files_catalog  # pyarrow is slow to import

    header = RecordHeader(DERIVED_ITEM, "", "derived", "generated", int(time.time()))
    made = [_entry_of(attempt.data, path) for path in _paths_under(attempt.data)]
    indexes = [entry for entry in made if not entry.path.startswith(f"{STATE_FOLDER}/")]
    listings = [*((record.header, record.entries()) for record in records), (header, indexes)]
    file = Destination(attempt.data).catalog / "files.parquet"
    file.parent.mkdir(parents=True, exist_ok=True)
    write_files_catalog(file, origin, listings)
    with closing(EntryList(attempt.folder)) as entries:
        for entry in [*made, _entry_of(attempt.data, str(file.relative_to(attempt.data)))]:
            entries.add(entry)
        attempt.record(header, entries)
    [derived] = attempt.seal()
    return Version(origin, records, derived, indexed.shards, indexed.samples, indexed.warnings)


def _shard_candidates(
    destination: Destination, origin: Origin, manifest: Manifest, records: Sequence[Record]
) -> Iterator[StagedFile]:
    discovered = manifest.kind in ("transfer", "hub")
    for item, record in zip(manifest.items, records, strict=True):
        for entry in record.entries():
            if entry.kind != "file" or not (
                item.shard or not discovered or _is_candidate(entry, origin)
            ):
                continue
            location, notes = record.root / entry.path, notes_of(record, destination)
            yield StagedFile(entry.path, location, entry.size, str(entry.sha256), item.shard, notes)


def _is_candidate(entry: FileEntry, origin: Origin) -> bool:
    return could_hold_samples(entry.path) and not matches(entry.path, origin.mutable)


def _paths_under(root: Path) -> list[str]:
    return sorted(str(file.relative_to(root)) for file in root.rglob("*") if file.is_file())


def _entry_of(root: Path, path: str) -> FileEntry:
    with (root / path).open("rb") as file:
        return entry_for(path, file)
