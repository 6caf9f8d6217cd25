"""Finding shards among files that no manifest describes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from stagein.model import ShardSpec
from stagein.shards import datacomp, mds_entries
from stagein.shards.files import (
    LENGTHS_ENDING,
    MDS_INDEX,
    MDS_NAME,
    TAR_ENDINGS,
    Shard,
    StagedFile,
    folder_of,
    natural_order,
)
from stagein.shards.tar_samples import looks_like_shard

_MAX_INDEX_BYTES = 256 << 20


@dataclass
class Discovery:
    shards: list[Shard] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # shards that an index names in vain
    warnings: list[str] = field(default_factory=list)


def find_shards(files: Mapping[str, StagedFile], every_tar: bool) -> Discovery:
    """Finds shards by names and indexes; a tar also by its content, unless `every_tar`."""
    found = Discovery()
    ordered = [files[path] for path in sorted(files, key=natural_order)]
    named = _add_indexed_mds(found, ordered, files)
    _add_unindexed_mds(found, [file for file in ordered if file.path not in named])
    # Sets go by their folders, whether or not each still has its index.
    found.shards.sort(key=lambda s: natural_order(named.get(s.data.path, folder_of(s.data.path))))
    found.shards += (
        Shard(file, file, ShardSpec("webdataset"))
        for file in ordered
        if file.path.endswith(TAR_ENDINGS)
        and (every_tar or looks_like_shard(file.location, file.path))
    )
    found.shards += _datacomp_shards(ordered)
    for file in ordered:
        if file.path.endswith(LENGTHS_ENDING):
            stream = f"{file.path.removesuffix(LENGTHS_ENDING)}.bin"
            if stream in files:
                found.shards.append(Shard(files[stream], file, None))
    return found


def _add_indexed_mds(
    found: Discovery, ordered: list[StagedFile], files: Mapping[str, StagedFile]
) -> dict[str, str]:
    """Returns the paths that they name, each with the folder of its first index."""
    indexes = [file for file in ordered if file.path.rpartition("/")[2] == MDS_INDEX]
    indexes.sort(key=lambda file: file.path.count("/"))  # an outer one decides the order
    named: dict[str, str] = {}
    for index in indexes:
        if index.size > _MAX_INDEX_BYTES:
            continue
        if not (entries := mds_entries.parse_index(index.location.read_bytes())):
            continue
        for written in entries:
            entry = mds_entries.renamed(written, folder_of(index.path), "")
            paths = mds_entries.paths_of(entry)
            if paths[0] not in named:
                if shard := mds_entries.shard_of(entry, files):
                    found.shards.append(shard)
                else:
                    size = f"{entry['samples']:,} samples in {entry['raw_data']['bytes']:,} bytes"
                    found.missing.append(
                        f"{paths[0]} is missing, but {index.path} lists its {size}."
                    )
            for path in paths:
                named.setdefault(path, folder_of(index.path))
    return named


def _add_unindexed_mds(found: Discovery, files: list[StagedFile]) -> None:
    forms: dict[str, StagedFile] = {}
    for file in files:  # a raw shard sorts before its compressed form
        if match := MDS_NAME.fullmatch(file.path):
            forms.setdefault(match[1], file)
    found.shards += (Shard(f, f, mds_entries.spec_without_entry(f.path)) for f in forms.values())
    numbers = defaultdict(list)
    for name in forms:
        if match := re.fullmatch(r"(.*\bshard\.)([0-9]{5})\.mds", name):
            numbers[match[1]].append(int(match[2]))
    for stem, present in numbers.items():
        if gaps := sorted(set(range(min(present), max(present))) - set(present)):
            found.warnings.append(f"{stem}{gaps[0]:05}.mds is not here, though later shards are")


def _datacomp_shards(ordered: list[StagedFile]) -> Iterator[Shard]:
    """Folders in the order of their numbers, and the files of each in the order of their names."""
    folders = defaultdict(list)
    for file in ordered:
        if file.path.endswith(".parquet"):
            folders[folder_of(file.path)].append(file)
    for folder, files in folders.items():
        if any(map(datacomp.has_keys, files)):
            spec = ShardSpec("datacomp", group=folder or None)
            # One that cannot be read is taken for a damaged shard.
            chosen = (file for file in files if datacomp.has_keys(file) is not False)
            yield from (Shard(f, f, spec) for f in sorted(chosen, key=lambda file: file.path))
