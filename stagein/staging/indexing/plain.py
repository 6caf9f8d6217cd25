"""Indexing a folder that stagein did not stage. It gets no receipt: its files are not ours."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from stagein.destination.durable import flush, flush_tree, make_folders
from stagein.destination.layout import Destination
from stagein.destination.receipt import Origin, added_indexes
from stagein.destination.records import RecordHeader
from stagein.errors import DataError, ManifestError, SourceError
from stagein.formats.mds.names import MDS_INDEX
from stagein.formats.names import folder_of
from stagein.formats.registry import could_hold_samples, listed_in
from stagein.formats.shard import MAX_INDEX_BYTES, StagedFile
from stagein.hashing import sha256_of
from stagein.manifests.locate import load
from stagein.model import STATE_FOLDER, FileEntry, ShardSpec
from stagein.progress import current_progress
from stagein.runtime.threads import cpu_map
from stagein.shards import Indexed
from stagein.shards.files import StagedFiles
from stagein.shards.folder import FolderIndexer
from stagein.sources import ReadPolicy
from stagein.staging.catalog import write_files_catalog
from stagein.staging.indexing.placing import Indexing, place_index_files
from stagein.tree import Child, walk

# Manifests whose counts and order hold for the shards beside them. An MDS index is found anyway.
_MANIFEST_NAMES = ("manifest.json", "merged_info.json")


def index_plain(run: Indexing) -> tuple[Indexed, list[str]]:
    root, total = run.destination.root, 0
    try:
        stated = _stated(root)
    except SourceError as error:  # the manifest's folders are not all here
        raise DataError(str(error)) from None

    def candidates() -> Iterator[StagedFile]:
        nonlocal total
        for path, child in _walk(root):
            if child.is_file():  # or a link to one, as in a Hub cache
                total += (size := child.stat().st_size)
                if could_hold_samples(path) or path in stated:
                    yield StagedFile(path, root / path, size, "", None, None)

    files = StagedFiles(candidates())
    current_progress().start("index", total)
    ours = added_indexes(run.destination).keys()
    rebuilt = ours | ({MDS_INDEX} if run.overwrite and _has_merged_index(files) else set())
    folder = FolderIndexer(files, run.processes, current_progress(), rebuilt)
    for path, spec in stated.items():
        if path not in files:
            count = "" if spec.samples is None else f" with {spec.samples:,} samples"
            folder.damage.append(f"{path} is missing, but the manifest lists it{count}.")
    folder.catalog(run.attempt.data, stated, shards_only=True)
    written = place_index_files(run, contents := folder.index_files(as_staged=False))
    for path in ours - contents.keys():  # its shards are all gone
        (root / path).unlink()
    _catalog_files(run, folder)
    _place_catalogs(run)
    return folder.indexed, written


def _has_merged_index(files: Mapping[str, StagedFile]) -> bool:
    """Whether the index at the top only repeats sets that have indexes of their own."""
    if not (index := files.get(MDS_INDEX)) or index.size > MAX_INDEX_BYTES:
        return False
    listed = listed_in(MDS_INDEX, index.location.read_bytes())
    folders = {folder_of(path) for paths in listed for path in paths if path in files}
    return bool(folders) and all(f"{folder}/{MDS_INDEX}" in files for folder in folders)


def _stated(root: Path) -> dict[str, ShardSpec]:
    """What a WebDataset or DataComp manifest in the folder says, by each shard's path here."""
    for name in _MANIFEST_NAMES:
        if (root / name).is_file():
            with suppress(ManifestError):  # many other files have these names
                manifest = load(str(root / name), ReadPolicy(), [str(root)], False)
                return {
                    os.path.relpath(f"{manifest.data_urls[0]}/{item.path}", root): item.shard
                    for item in manifest.items
                    if item.shard and item.shard.format != "mds"
                }
    return {}


def _catalog_files(run: Indexing, folder: FolderIndexer) -> None:
    def entry_of(found: tuple[str, Child]) -> FileEntry:
        path, child = found
        if child.is_symlink():
            return FileEntry(path, "link", link_target=os.readlink(child))
        known = folder.files.get(path)
        sha256 = (known and known.sha256) or sha256_of(child.path, current_progress().advance)
        return FileEntry(path, "file", child.stat().st_size, sha256=sha256)

    root, now = run.destination.root, int(time.time())
    origin = Origin(str(root), [], socket.gethostname(), "transfer", "", "", "", [], [], False)
    listings = (
        (RecordHeader(entry.path, "", "data", "found", now), [entry])
        for entry in cpu_map(entry_of, _walk(root))
    )
    write_files_catalog(Destination(run.attempt.data).table("files"), origin, listings)


def _place_catalogs(run: Indexing) -> None:
    made, final = Destination(run.attempt.data).catalog, run.destination.catalog
    flush_tree(made)
    make_folders(final)
    for file in made.iterdir():
        file.replace(final / file.name)
    flush(final)


def _walk(root: Path) -> Iterator[tuple[str, Child]]:
    """Every file and link with its path, less stagein's own folders."""
    found = walk(root, lambda folder: os.path.basename(folder) != STATE_FOLDER, ordered=True)
    return ((path, child) for path, child in found if child.is_symlink() or child.is_file())
