"""`stagein index`: indexes and catalogs for shards that are already here. No shard is changed."""

import hashlib
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stagein.destination import journal, work
from stagein.destination.durable import disk_errors, flush, flush_tree, make_folders
from stagein.destination.layout import Destination
from stagein.destination.lock import Lease, locked
from stagein.destination.publish import publish
from stagein.destination.readiness import entry_problem, is_intact, record_problems
from stagein.destination.receipt import Origin, Receipt, published_records, read_marks, read_receipt
from stagein.destination.records import Record, RecordHeader
from stagein.errors import DestinationError, ManifestError, UsageError
from stagein.manifests.locate import load
from stagein.model import STATE_FOLDER, FileEntry, ShardSpec
from stagein.paths import matches
from stagein.progress import Progress
from stagein.shards import Indexed, StagedFile, could_hold_samples
from stagein.shards.folder import Folder
from stagein.shards.indexes import write_files
from stagein.shards.reading import chunks_of
from stagein.shards.workers import Workers
from stagein.sources import ReadPolicy
from stagein.staging.catalog import finish_version
from stagein.staging.files_catalog import write_files_catalog
from stagein.staging.index_files import place_index_files

# Manifests whose counts and order hold for the shards beside them. An MDS index is found anyway.
_MANIFEST_NAMES = ("manifest.json", "merged_info.json")
_log = logging.getLogger(__name__)


class IndexResult(NamedTuple):
    indexed: Indexed
    written: list[str]  # the index files that are new or changed


def index(
    folder: str | os.PathLike[str],
    overwrite: bool = False,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
) -> IndexResult:
    """Raises DataError, and writes nothing, if a shard is damaged."""
    destination, stop = Destination.at(folder), stop or threading.Event()
    if not os.path.isdir(destination.root):
        raise UsageError(f"{destination.root} is not a folder. Give the one that holds the shards.")
    with locked(destination, stop) as lease, disk_errors(f"Cannot index {destination.root}"):
        journal.replay(destination)
        with _work_folder(destination) as attempt, Workers(stop) as workers:
            run = _Indexing(destination, attempt, workers, progress or Progress(), overwrite)
            receipt = read_receipt(destination)
            result = run.of_staged(receipt, lease) if receipt else run.of_plain(stop)
    for warning in result.indexed.warnings:
        _log.warning("%s", warning)
    return result


@contextmanager
def _work_folder(destination: Destination) -> Iterator[work.Attempt]:
    """Under a fixed name, so that the next run clears what a killed one left."""
    attempt = work.Attempt(destination.work, resumes="index")
    try:
        with closing(attempt):
            attempt.empty()
            yield attempt
    finally:
        shutil.rmtree(attempt.folder, ignore_errors=True)
        work.clear_if_empty(destination)


class _Indexing:
    def __init__(
        self,
        destination: Destination,
        attempt: work.Attempt,
        workers: Workers,
        progress: Progress,
        overwrite: bool,
    ) -> None:
        self._destination, self._root, self._attempt = destination, destination.root, attempt
        self._workers, self._progress, self._overwrite = workers, progress, overwrite

    def of_plain(self, stop: threading.Event) -> IndexResult:
        """A folder that stagein did not stage. It gets no receipt: its files stay their owner's."""
        files, total = {}, 0
        for path, child in _walk(self._root):
            if child.is_file():  # or a link to one, as in a Hub cache
                total += (size := child.stat().st_size)
                if could_hold_samples(path):
                    files[path] = StagedFile(path, self._root / path, size, "", None, None)
        self._progress.start("index", total)
        folder, stated = Folder(files, self._workers, self._sha256_of), self._stated(stop)
        for path, spec in stated.items():
            if (location := self._root / path).is_file():
                files[path] = StagedFile(path, location, location.stat().st_size, "", None, None)
            else:
                count = "" if spec.samples is None else f" with {spec.samples:,} samples"
                folder.damage.append(f"{path} is missing, but the manifest lists it{count}.")
        folder.catalog(self._attempt.data, stated, shards_only=True)
        written = self._place(folder)
        hashes = {path: file.sha256 for path, file in files.items() if path not in written}
        self._catalog_files(hashes)
        return IndexResult(folder.indexed, written)

    def of_staged(self, receipt: Receipt, lease: Lease) -> IndexResult:
        """Only what the receipt lists. What is intact stays as it is, and so does the version."""
        origin, marks = receipt.origin, read_marks(self._destination)
        records = published_records(self._destination, receipt)
        data = [record for record in records if record.header.role == "data"]
        derived = [record for record in records if record.header.role == "derived"]
        discovered = origin.kind in ("transfer", "hub")
        kept = [e for r in derived for e in r.entries() if self._is_sound(e, marks)]
        entries = [
            entry
            for entry in (*kept, *(entry for record in data for entry in record.entries()))
            if entry.kind == "file" and could_hold_samples(entry.path)
            if not matches(entry.path, [STATE_FOLDER, *origin.mutable])
        ]
        files = {
            entry.path: StagedFile(
                entry.path, place, place.stat().st_size, entry.sha256 or "", None, None
            )
            for entry in entries
            if (place := self._root / entry.path).is_file()
        }
        self._progress.start("index")
        folder = Folder(files, self._workers, self._sha256_of)
        folder.damage += (
            f"{found.path} is not as it was staged ({found.problem}). Run `stagein sync`."
            for record in data
            for found in record_problems(record, marks)
            if not matches(found.path, origin.mutable)
        )
        order = {} if discovered else dict.fromkeys(files)
        folder.catalog(self._attempt.data, order, shards_only=not discovered)
        # `sync` writes no index among such files, so these are the user's, and no part of a version.
        written = self._place(folder) if discovered else []
        if not all(is_intact(record, marks, ()) for record in derived):
            contents = {} if discovered else folder.index_files(as_staged=True)
            written += sorted(contents.keys() - {entry.path for entry in kept})
            write_files(self._attempt.data, contents)
            self._publish(receipt, lease, records, kept, folder.indexed)
        return IndexResult(folder.indexed, written)

    def _publish(
        self,
        receipt: Receipt,
        lease: Lease,
        records: list[Record],
        kept: list[FileEntry],
        indexed: Indexed,
    ) -> None:
        if work.finished_records(self._destination):  # a publish would clear the work area
            raise DestinationError(
                f"{self._root} has an update that is not published yet. "
                "Finish it with `stagein sync`, which also writes the indexes."
            )
        for entry in kept:
            if entry.path != f"{STATE_FOLDER}/catalog/files.parquet":
                shutil.copyfile(self._root / entry.path, self._attempt.data / entry.path)
        data = [record for record in records if record.header.role == "data"]
        version = finish_version(self._attempt, receipt.origin, data, indexed)
        publish(self._destination, lease, version, overwrite=self._overwrite)

    def _is_sound(self, entry: FileEntry, marks: dict[str, str]) -> bool:
        return entry.path not in marks and not entry_problem(self._root, entry)

    def _place(self, folder: Folder) -> list[str]:
        contents = folder.index_files(as_staged=False)
        return place_index_files(self._destination, contents, self._attempt.folder, self._overwrite)

    def _stated(self, stop: threading.Event) -> dict[str, ShardSpec]:
        """What a WebDataset or DataComp manifest in the folder says, by each shard's path here."""
        for name in _MANIFEST_NAMES:
            if (file := self._root / name).is_file():
                with suppress(ManifestError):  # many other files have these names
                    manifest = load(str(file), ReadPolicy(stop=stop), [str(self._root)], False)
                    base = manifest.data_urls[0]
                    return {
                        os.path.relpath(f"{base}/{item.path}", self._root): item.shard
                        for item in manifest.items
                        if item.shard and item.shard.format != "mds"
                    }
        return {}

    def _catalog_files(self, hashes: dict[str, str]) -> None:
        def entry_of(found: tuple[str, os.DirEntry[str]]) -> FileEntry:
            path, child = found
            if child.is_symlink():
                return FileEntry(path, "link", link_target=os.readlink(child))
            sha256 = hashes.get(path) or self._sha256_of(Path(child))
            return FileEntry(path, "file", child.stat().st_size, sha256=sha256)

        now, made = int(time.time()), Destination(self._attempt.data).catalog
        origin = Origin(
            str(self._root), [], socket.gethostname(), "transfer", "", "", "", [], [], False
        )
        listings = (
            (RecordHeader(entry.path, "", "data", "found", now), [entry])
            for entry in self._workers.map(entry_of, _walk(self._root))
        )
        write_files_catalog(made / "files.parquet", origin, listings)
        flush_tree(made)
        make_folders(self._destination.catalog)
        for file in made.iterdir():
            file.replace(self._destination.catalog / file.name)
        flush(self._destination.catalog)

    def _sha256_of(self, location: Path) -> str:
        hasher = hashlib.sha256()
        for chunk in chunks_of(location):
            self._workers.check_stop()
            hasher.update(chunk)
            self._progress.advance(len(chunk))
        return hasher.hexdigest()


def _walk(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file and link with its path, less stagein's own folders."""
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(root / prefix) as listing:
            children = sorted(listing, key=lambda child: child.name)
        inner = [
            c.name for c in children if c.is_dir(follow_symlinks=False) and c.name != STATE_FOLDER
        ]
        prefixes += (f"{prefix}{name}/" for name in reversed(inner))
        yield from ((prefix + c.name, c) for c in children if c.is_symlink() or c.is_file())
