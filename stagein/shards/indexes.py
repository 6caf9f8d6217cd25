"""From shards to their catalogs, and to the index files of a manifest's kind."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from stagein.destination.durable import disk_errors
from stagein.errors import DataError
from stagein.model import Manifest
from stagein.runtime.processes import Processes
from stagein.runtime.threads import cpu_map
from stagein.shards import datacomp, mds_entries, webdataset
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards
from stagein.shards.files import MDS_INDEX, Indexed, Scan, Shard, StagedFile, damaged
from stagein.shards.scanning import scan_shard


def index_manifest(manifest: Manifest, staged: Sequence[StagedFile], out: Path) -> Indexed:
    """Writes the loaders' indexes and the catalogs under `out`, a stand-in for the destination."""
    files = {file.path: file for file in staged}
    warnings: list[str] = []

    def leave_out(damage: str) -> None:
        warnings.append(f"{damage} It is staged as it is, but left out of the catalog of samples.")

    with disk_errors("The catalog"), closing(Processes()) as processes:
        if manifest.kind in ("transfer", "hub"):
            # Hashes have vouched for these files, so what is wrong in them is only a warning.
            found = find_shards(files, every_tar=False)
            warnings += found.missing + found.warnings
            sound = scan_found(found.shards, files, processes, leave_out)
            return Indexed.of(write_catalog(sound, out, warnings), warnings)
        shards = list(_stated_shards(manifest, files, warnings))
        scans = cpu_map(lambda shard: (shard, scan_shard(shard, processes)), shards)
        if manifest.kind == "datacomp":
            scanned = list(scans)
            write_catalog(scanned, out, warnings, datacomp.first_indexes(scanned, warnings))
        else:
            scanned = write_catalog(scans, out, warnings)
        indexed = Indexed.of(scanned, warnings)
        if manifest.samples not in (None, indexed.samples):
            cause = f"has {indexed.samples:,} samples, but its manifest says {manifest.samples:,}"
            raise damaged("The data set", cause)
        if manifest.kind == "webdataset":
            write_files(out, webdataset.index_files(scanned, warnings))
        elif manifest.kind == "mds":
            write_files(out, {MDS_INDEX: mds_entries.staged_index(scanned, files)})
    return indexed


def scan_found(
    shards: Iterable[Shard],
    files: Mapping[str, StagedFile],
    processes: Processes,
    on_damage: Callable[[str], None],
    prepare: Callable[[Shard], None] = lambda shard: None,
) -> Iterator[tuple[Shard, Scan]]:
    """The sound ones among shards that were found, and that nothing has checked yet."""

    def examine(shard: Shard) -> tuple[Shard, Scan | str]:
        prepare(shard)
        try:
            if shard.format == "mds" and (entry := mds_entries.unpack(shard.spec)[0]):
                mds_entries.check_files(entry, files)
            return shard, scan_shard(shard, processes)
        except DataError as error:
            return shard, str(error)

    for shard, outcome in cpu_map(examine, shards):
        if isinstance(outcome, str):
            on_damage(outcome)
        else:
            yield shard, outcome


def write_files(out: Path, contents: Mapping[str, bytes]) -> None:
    for path, content in contents.items():
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        (out / path).write_bytes(content)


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
