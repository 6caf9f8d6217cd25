"""Builds a version's indexes and catalogs in the work area, and records them like any file."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.destination.first_part import indexes_set_apart
from stagein.destination.hidden import location, spelled_in
from stagein.destination.inventory import Listing
from stagein.destination.layout import Destination
from stagein.destination.publish import Version
from stagein.destination.receipt import Origin
from stagein.destination.records import Record, RecordHeader
from stagein.destination.work import Attempt, notes_of
from stagein.formats.registry import (
    COMMON_ENDINGS,
    ENDINGS,
    NAMING_ENDINGS,
    could_hold_samples,
    is_index,
)
from stagein.formats.shard import StagedFile
from stagein.hashing import entry_of_file
from stagein.manifest_kinds import traits_of
from stagein.model import STATE_FOLDER, Copy, Manifest
from stagein.paths import matches, printable
from stagein.runtime.processes import Processes
from stagein.shards import Indexed
from stagein.shards.files import StagedFiles
from stagein.spool import Spool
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
    destination: Destination,
    origin: Origin,
    manifest: Manifest,
    records: Sequence[Record],
    allow_damage: bool,
) -> Version:
    """Builds the version of `records`, which are those of the manifest's items, in their order."""
    from stagein.shards.found import index_found  # pyarrow is slow to import
    from stagein.shards.indexes import index_stated

    attempt = Attempt(destination.work)
    try:
        files, own_indexes = _shard_candidates(destination, origin, manifest, records)
        with disk_errors("The catalog"), closing(Processes()) as processes:
            if traits_of(manifest.kind).states_shards:
                indexed = index_stated(manifest, files, attempt.data, processes)
            else:
                indexed = index_found(
                    manifest, files, own_indexes, attempt.data, processes, allow_damage
                )
        for warning in indexed.warnings:
            _log.warning("%s", warning)
        with indexes_set_apart(attempt.data, origin):
            return finish_version(attempt, origin, records, indexed)
    except BaseException:
        attempt.close()
        raise


def finish_version(
    attempt: Attempt, origin: Origin, records: Sequence[Record], indexed: Indexed
) -> Version:
    """Adds the catalog of files to the indexes and catalogs in `attempt`, and records them all."""
    header = RecordHeader(DERIVED_ITEM, "", "derived", "generated", int(time.time()))
    made = [
        entry_of_file(attempt.data, path)._replace(path=spelled_in(attempt.data, path))
        for path in files_under(attempt.data)
    ]
    indexes = [entry for entry in made if not entry.path.startswith(f"{STATE_FOLDER}/")]
    listings = chain(((record.header, record.entries()) for record in records), [(header, indexes)])
    file = Destination(attempt.data).table("files")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_files_catalog(file, origin, listings)
    made.append(entry_of_file(attempt.data, str(file.relative_to(attempt.data))))
    attempt.record_files(header, made)
    [derived] = attempt.seal()
    if not traits_of(origin.kind).states_shards:
        # The same files are the same version, however they came.
        derived = derived._replace(header=derived.header._replace(digest="0"))
    return Version(origin, records, derived, indexed.shards, indexed.samples, indexed.warnings)


def _shard_candidates(
    destination: Destination, origin: Origin, manifest: Manifest, records: Sequence[Record]
) -> tuple[StagedFiles, StagedFiles]:
    """The files that may be shards or describe them, and the source's own indexes."""
    indexes, states_shards = Spool[StagedFile](), traits_of(manifest.kind).states_shards

    def candidates(endings: tuple[str, ...], with_stated: bool) -> Iterator[StagedFile]:
        for item, record in zip(manifest.items, records, strict=True):
            is_stated = bool(item.shard) or states_shards
            may_matter = not isinstance(item.sink, Copy) or item.path.endswith(endings)
            if not (with_stated if is_stated else may_matter):
                continue  # without parsing its record
            facts = item.shard, notes_of(record, destination)
            named = (
                entry for entry in record.entries() if is_stated or entry.path.endswith(endings)
            )
            for path, kind, size, _, sha256, *_ in named:
                is_candidate = kind == "file" and (is_stated or is_shard_candidate(path, origin))
                if is_candidate or is_index(path):
                    file = StagedFile(
                        path, Path(location(record.root, path)), size, str(sha256), *facts
                    )
                    indexes.extend([file] if is_index(path) else ())
                    yield from [file] if is_candidate else ()

    def all_candidates() -> Iterator[StagedFile]:
        """A *.bin is a shard only by another file's word, and most are plain data."""
        may_name_one = bool(manifest.fitted_indexes)
        for file in candidates(ENDINGS, with_stated=True):
            may_name_one |= file.path.endswith(NAMING_ENDINGS)
            yield file
        yield from candidates(COMMON_ENDINGS, with_stated=False) if may_name_one else ()

    files = StagedFiles(all_candidates())
    return files, StagedFiles(indexes)


def is_shard_candidate(path: str, origin: Origin) -> bool:
    return could_hold_samples(path) and not matches(path, (STATE_FOLDER, *origin.mutable))


def write_files_catalog(file: Path, origin: Origin, listings: Iterable[Listing]) -> None:
    """The catalog of files: one row for each staged file or link, written as a stream."""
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
