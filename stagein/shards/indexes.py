"""From shards to their catalogs, and to the index files of a manifest's kind."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from stagein.destination.hidden import location
from stagein.errors import DataError
from stagein.model import Manifest
from stagein.runtime.processes import Processes
from stagein.runtime.threads import cpu_map
from stagein.shards import datacomp, mds_entries, webdataset
from stagein.shards.catalog import write_catalog
from stagein.shards.files import (
    MDS_INDEX,
    UNCATALOGUED,
    Indexed,
    Scan,
    Scanned,
    Shard,
    StagedFile,
    Tolerated,
    damaged,
    folder_of,
    name_of,
)
from stagein.shards.scanning import scan_shard


def index_stated(
    manifest: Manifest, files: Mapping[str, StagedFile], out: Path, processes: Processes
) -> Indexed:
    """Writes the loaders' indexes and the catalogs under `out`, a stand-in for the destination."""
    warnings: list[str] = []
    shards = list(_stated_shards(manifest, files, warnings))
    allows_damage = any(isinstance(item.shard, Tolerated) for item in manifest.items)

    def examine(shard: Shard) -> tuple[Shard, Scan] | str:
        try:
            return shard, scan_shard(shard, processes)
        except DataError as error:
            if not allows_damage:
                raise
            return f"{error} {UNCATALOGUED}"

    def sound() -> Iterator[tuple[Shard, Scan]]:
        for outcome in cpu_map(examine, shards):
            if isinstance(outcome, str):
                warnings.append(outcome)
            else:
                yield outcome

    scans = sound()
    if manifest.kind == "datacomp":
        scanned = list(scans)
        write_catalog(scanned, out, warnings, datacomp.first_indexes(scanned, warnings))
    else:
        scanned = write_catalog(scans, out, warnings)
    indexed = Indexed.of(scanned, warnings)
    if len(scanned) == len(shards) and manifest.samples not in (None, indexed.samples):
        cause = f"has {indexed.samples:,} samples, but its manifest says {manifest.samples:,}"
        raise damaged("The data set", cause)
    if manifest.kind == "webdataset":
        write_files(out, webdataset.index_files(scanned, warnings))
    elif manifest.kind == "mds":
        write_files(out, {MDS_INDEX: mds_entries.staged_index(scanned, files)})
    return indexed


def examine_found(
    shards: Iterable[Shard],
    files: Mapping[str, StagedFile],
    processes: Processes,
    prepare: Callable[[Shard], None] = lambda shard: None,
) -> Iterator[tuple[Shard, Scan | DataError]]:
    """Shards that nothing has checked yet, each with its scan or with what is wrong in it."""

    def examine(shard: Shard) -> tuple[Shard, Scan | DataError]:
        prepare(shard)
        try:
            if shard.format == "mds" and (entry := mds_entries.unpack(shard.spec)[0]):
                mds_entries.check_files(entry, files)
            return shard, scan_shard(shard, processes)
        except DataError as error:
            return shard, type(error)(str(error))  # without the frames that it keeps alive

    return cpu_map(examine, shards)


def scan_found(
    shards: Iterable[Shard],
    files: Mapping[str, StagedFile],
    processes: Processes,
    on_damage: Callable[[str], None],
    prepare: Callable[[Shard], None] = lambda shard: None,
) -> Iterator[tuple[Shard, Scan]]:
    """The sound ones among shards that were found."""
    for shard, outcome in examine_found(shards, files, processes, prepare):
        if isinstance(outcome, DataError):
            on_damage(str(outcome))
        else:
            yield shard, outcome


def found_indexes(
    scanned: Scanned,
    files: Mapping[str, StagedFile],
    warnings: list[str],
    rebuilt: Iterable[str] = (),
) -> dict[str, bytes]:
    """The loaders' indexes, by path.

    MDS has one at the top for all shards, and one in each folder that has a shard which no index
    names, or whose index is to be `rebuilt`.
    """
    mds, indexes = of_format(scanned, "mds"), defaultdict(list)
    lost = {folder_of(shard.data.path) for shard, _ in mds if not mds_entries.unpack(shard.spec)[0]}
    lost |= {folder_of(path) for path in rebuilt if name_of(path) == MDS_INDEX}
    for shard, scan in mds:
        entry = mds_entries.entry_on_disk(shard, scan, files)
        indexes[MDS_INDEX].append(entry)
        if (folder := folder_of(shard.data.path)) and folder in lost:
            indexes[f"{folder}/{MDS_INDEX}"].append(mds_entries.renamed(entry, "", folder))
    contents = webdataset.index_files(of_format(scanned, "webdataset"), warnings)
    return contents | {path: mds_entries.index_bytes(entries) for path, entries in indexes.items()}


def of_format(scanned: Scanned, kind: str) -> Scanned:
    return [(shard, scan) for shard, scan in scanned if shard.format == kind]


def write_files(out: Path, contents: Mapping[str, bytes]) -> None:
    for path, content in contents.items():
        (file := Path(location(out, path))).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def _stated_shards(
    manifest: Manifest, files: Mapping[str, StagedFile], warnings: list[str]
) -> Iterator[Shard]:
    for item in manifest.items:
        if not item.shard:
            continue
        file = files[item.path]
        if item.shard.format != "mds":
            yield Shard(file, file, item.shard)
            continue
        entry, role = mds_entries.unpack(item.shard)
        if not (shard := entry and mds_entries.shard_of(entry, files)):
            warnings.append(
                f"{item.path} is not indexed, as its shard's other file is not selected"
            )
        elif role.endswith("data"):
            yield shard
