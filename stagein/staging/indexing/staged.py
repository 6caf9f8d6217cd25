"""Indexing a staged destination: only what its receipt lists. What is intact stays as it is."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain

from stagein.destination import work
from stagein.destination.hold import without_holders
from stagein.destination.layout import CATALOG_ENDING, CATALOG_FOLDER
from stagein.destination.lock import Lease
from stagein.destination.publish import publish
from stagein.destination.readiness import record_problems
from stagein.destination.receipt import Receipt, read_marks, stream_records
from stagein.destination.records import Record
from stagein.errors import DestinationError
from stagein.formats.registry import is_index
from stagein.formats.shard import StagedFile
from stagein.manifest_kinds import traits_of
from stagein.model import FileEntry
from stagein.paths import matches
from stagein.progress import current_progress
from stagein.shards import Indexed
from stagein.shards.files import StagedFiles
from stagein.shards.folder import FolderIndexer
from stagein.shards.indexes import write_files
from stagein.spool import Spool
from stagein.staging.catalog import finish_version, is_shard_candidate
from stagein.staging.indexing.placing import Indexing, place_index_files


def index_staged(run: Indexing, receipt: Receipt, lease: Lease) -> tuple[Indexed, list[str]]:
    origin, marks = receipt.origin, read_marks(run.destination)
    data, derived = (
        Spool(r for r in stream_records(run.destination, receipt) if r.header.role == role)
        for role in ("data", "derived")
    )
    lost = {found.path for record in derived for found in record_problems(record, marks)}
    kept = [entry for entry in _entries(derived) if entry.path not in lost]

    def candidates() -> Iterator[StagedFile]:
        for path, kind, _, _, sha256, *_ in chain(kept, _entries(data)):
            if kind == "file" and is_shard_candidate(path, origin):
                location = run.destination.root / path
                if location.is_file():
                    yield StagedFile(
                        path, location, location.stat().st_size, str(sha256), None, None
                    )

    files = StagedFiles(candidates())
    current_progress().start("index")
    folder = FolderIndexer(files, run.processes, current_progress())
    folder.damage += (
        f"{found.path} is not as it was staged ({found.problem}). Run `stagein sync`."
        for record in data
        for found in record_problems(record, marks)
        if not matches(found.path, origin.mutable)
    )
    traits = traits_of(origin.kind)
    is_stated, is_ordered = traits.states_shards, traits.orders_shards
    folder.catalog(run.attempt.data, dict.fromkeys(files) if is_ordered else {}, is_ordered)
    contents, written = folder.index_files(as_staged=is_stated), []
    ours = {entry.path: entry for entry in _entries(derived)}
    restored = {path: contents[path] for path in lost & contents.keys()}
    if lost:
        is_exact = is_stated or all(
            hashlib.sha256(restored.get(path, b"")).hexdigest() == ours[path].sha256
            for path in filter(is_index, lost)
        )
        _require_restorable(run, receipt, is_exact and folder.indexed.samples == receipt.samples)
    if not is_stated:  # what `sync` did not write is no part of the receipt
        others = {path: content for path, content in contents.items() if path not in ours}
        written = _place_beside(run, others, data, origin.mutable)
    if lost:
        write_files(run.attempt.data, restored)
        for entry in kept:
            if entry.path != f"{CATALOG_FOLDER}/files{CATALOG_ENDING}":  # it is written anew
                shutil.copyfile(
                    run.destination.root / entry.path, run.attempt.place_for(entry.path)
                )
        version = finish_version(run.attempt, origin, data, folder.indexed)
        publish(run.destination, lease, version, overwrite=run.overwrite)
    return folder.indexed, written + sorted(restored)


def _place_beside(
    run: Indexing, contents: dict[str, bytes], data: Sequence[Record], mutable: Sequence[str]
) -> list[str]:
    """Places the indexes. Only replacing one waits for jobs, which may be reading it."""
    staged = {e.path for e in _entries(data) if e.path in contents and not matches(e.path, mutable)}
    waiting = "--overwrite may not replace an index"
    with without_holders(run.destination, waiting) if run.overwrite else nullcontext():
        return place_index_files(run, contents, staged)


def _entries(records: Sequence[Record]) -> Iterator[FileEntry]:
    return chain.from_iterable(record.entries() for record in records)


def _require_restorable(run: Indexing, receipt: Receipt, is_exact: bool) -> None:
    if any(work.finished_records(run.destination)):  # a publish would clear the work area
        reason = "has an update that is not published yet"
    elif not is_exact or (traits_of(receipt.origin.kind).numbers_samples and receipt.origin.part):
        reason = "has lost an index that the shards alone cannot give"
    else:
        return
    raise DestinationError(f"{run.destination.root} {reason}. Run `stagein sync`.")
