"""From shards to their catalogs, and to the index files of a manifest's kind."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from stagein.destination.hidden import location
from stagein.errors import DataError
from stagein.formats.registry import FORMATS, by_format
from stagein.formats.shard import Scan, Scanned, Shard, StagedFile, damaged
from stagein.manifest_kinds import traits_of
from stagein.model import Manifest
from stagein.runtime.processes import Processes
from stagein.runtime.threads import cpu_map
from stagein.shards.catalog import write_catalog
from stagein.shards.files import UNCATALOGUED, Indexed, Tolerated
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

    scans, own = sound(), FORMATS[manifest.kind]
    if traits_of(manifest.kind).numbers_samples:
        scanned = list(scans)
        write_catalog(scanned, out, warnings, own.first_indexes(scanned, warnings))
    else:
        scanned = write_catalog(scans, out, warnings)
    indexed = Indexed.of(scanned, warnings)
    if len(scanned) == len(shards) and manifest.samples not in (None, indexed.samples):
        cause = f"has {indexed.samples:,} samples, but its manifest says {manifest.samples:,}"
        raise damaged("The data set", cause)
    write_files(out, own.stated_indexes(scanned, files) or own.indexes(scanned, files, warnings))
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
            FORMATS[shard.format].check_files(shard, files)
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
    """The loaders' indexes, by path. Those that are to be `rebuilt` are out of date."""
    contents: dict[str, bytes] = {}
    for kind, own in by_format(scanned):
        contents |= kind.indexes(own, files, warnings, rebuilt)
    return contents


def write_files(out: Path, contents: Mapping[str, bytes]) -> None:
    for path, content in contents.items():
        (file := Path(location(out, path))).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def _stated_shards(
    manifest: Manifest, files: Mapping[str, StagedFile], warnings: list[str]
) -> Iterator[Shard]:
    for item in manifest.items:
        if spec := item.shard:
            shard = FORMATS[spec.format].stated_shard(files[item.path], spec, files, warnings)
            yield from [shard] if shard else ()
