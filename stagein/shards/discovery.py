"""Finding shards among files that no manifest describes."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

from stagein.model import ShardSpec
from stagein.shards import datacomp, mds_entries
from stagein.shards.files import (
    LENGTHS_ENDING,
    MAX_INDEX_BYTES,
    MDS_INDEX,
    MDS_NAME,
    TAR_ENDINGS,
    Shard,
    StagedFile,
    folder_of,
    name_of,
    natural_order,
)
from stagein.shards.shares import stem_of
from stagein.shards.tar_samples import looks_like_shard
from stagein.units import counted


@dataclass
class Discovery:
    shards: list[Shard] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # shards that an index names in vain
    warnings: list[str] = field(default_factory=list)


def find_shards(
    files: Mapping[str, StagedFile], every_tar: bool, rebuilt: Container[str] = ()
) -> Discovery:
    """Finds shards by names and indexes; a tar also by its content, unless `every_tar`.

    An index that is to be `rebuilt` counts only where it still fits the disk.
    """
    found = Discovery()
    unstated = (path for path, file in files.items() if not file.spec)
    ordered = [files[path] for path in sorted(unstated, key=natural_order)]
    named = _add_indexed_mds(found, ordered, files, rebuilt)
    _add_unindexed_mds(found, [file for file in ordered if file.path not in named])
    # Sets go by their folders, whether or not each still has its index.
    found.shards.sort(key=lambda s: natural_order(named.get(s.data.path, folder_of(s.data.path))))
    found.shards += (Shard(file, file, file.spec) for file in files.values() if file.spec)
    tars = [file for file in ordered if file.path.endswith(TAR_ENDINGS)]
    tars = tars if every_tar else _tars_of_samples(tars)
    found.shards += (Shard(file, file, ShardSpec("webdataset")) for file in tars)
    # img2dataset's 7.parquet describes the samples of 7.tar, which must not count twice.
    sidecars = {f"{stem_of(file.path)}.parquet" for file in tars}
    found.shards += _datacomp_shards([file for file in ordered if file.path not in sidecars])
    for file in ordered:
        if file.path.endswith(LENGTHS_ENDING):
            stream = f"{file.path.removesuffix(LENGTHS_ENDING)}.bin"
            if stream in files:
                found.shards.append(Shard(files[stream], file, None))
    return found


def _tars_of_samples(tars: list[StagedFile]) -> list[StagedFile]:
    """Those of a numbered series go together, since a damaged one may look like nothing."""
    series = {file.path: re.sub("[0-9]+", "0", file.path) for file in tars}
    recognised = set()
    for file in tars:
        if series[file.path] not in recognised and looks_like_shard(file.location, file.path):
            recognised.add(series[file.path])
    return [file for file in tars if series[file.path] in recognised]


def _add_indexed_mds(
    found: Discovery,
    ordered: list[StagedFile],
    files: Mapping[str, StagedFile],
    rebuilt: Container[str],
) -> dict[str, str]:
    """Returns the paths that they name, each with the folder of its first index."""
    indexes = [f for f in ordered if name_of(f.path) == MDS_INDEX and f.size <= MAX_INDEX_BYTES]
    indexes.sort(key=lambda file: file.path.count("/"))  # an outer one decides the order
    listed = [
        (index.path, entry["raw_data"]["basename"], entry)
        for index in indexes
        for entry in mds_entries.entries_in(index.path, index.location.read_bytes())
    ]
    binding = {raw: (index, entry) for index, raw, entry in listed[::-1] if index not in rebuilt}
    named: dict[str, str] = {}
    dropped = set[str]()
    for first, raw, written in listed:
        index, entry = binding.get(raw, (first, written))
        shard = mds_entries.shard_of(entry, files)
        if index in rebuilt and not (shard and _has_stated_sizes(entry, files)):
            dropped.update(() if shard else [raw])
            continue
        if raw not in named and shard:
            found.shards.append(shard)
        elif raw not in named:
            size = f"{counted(entry['samples'], 'sample')} in {entry['raw_data']['bytes']:,} bytes"
            found.missing.append(f"{raw} is missing, but {index} lists its {size}.")
        for path in (*mds_entries.paths_of(entry), *mds_entries.paths_of(written)):
            named.setdefault(path, folder_of(first))
    if dropped:
        gone = counted(len(dropped), "shard")
        found.warnings.append(f"The last index had {gone} that this lacks, such as {min(dropped)}")
    return named


def _has_stated_sizes(entry: mds_entries.Entry, files: Mapping[str, StagedFile]) -> bool:
    infos = [info for info in mds_entries.infos_of(entry).values() if info["basename"] in files]
    return all(files[info["basename"]].size == info["bytes"] for info in infos)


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
