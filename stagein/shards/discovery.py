"""Finding shards among files that no manifest describes."""

import heapq
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from stagein.model import ShardSpec
from stagein.shards import datacomp, mds, mds_entries, tar_samples
from stagein.shards.files import (
    LENGTHS_ENDING,
    MAX_INDEX_BYTES,
    MDS_CODECS,
    MDS_INDEX,
    MDS_NAME,
    STREAM_ENDING,
    TAR_ENDINGS,
    Shard,
    StagedFile,
    StagedFiles,
    folder_of,
    name_of,
    natural_order,
    series_of,
)
from stagein.shards.shares import stem_of
from stagein.spool import Keys, Spool, sorted_spool
from stagein.units import counted

MOST_NAMED = 1000  # findings of one kind; the rest are counted
_NUMBERED_MDS = re.compile(r"(.*\bshard\.)([0-9]{5})\.mds")


class Absence(NamedTuple):
    """A shard that should be here, and is not."""

    paths: Sequence[str]  # of its files, in any form
    finding: str


@dataclass
class Discovery:
    shards: Sequence[Shard] = ()
    absent: list[Absence] = field(default_factory=list)  # those that an index names in vain
    gaps: Sequence[Absence] = ()  # in the numbers of shards that have no index
    dropped: list[str] = field(default_factory=list)  # findings of an index that is rebuilt

    @property
    def missing(self) -> list[str]:
        return [absence.finding for absence in self.absent]

    @property
    def warnings(self) -> list[str]:
        return self.dropped + first_findings((gap.finding for gap in self.gaps), "gap")


def find_shards(
    files: Mapping[str, StagedFile], every_tar: bool, rebuilt: Container[str] = ()
) -> Discovery:
    """Finds shards by names and indexes; unless `every_tar`, also by their content.

    An index that is to be `rebuilt` counts only where it still fits the disk. A name alone costs
    no memory, since any number of files may have such a name and be something else.
    """
    found = Discovery()

    def unstated(is_wanted: Callable[[str], object]) -> Iterator[StagedFile]:
        return (file for path in files if is_wanted(path) and not (file := files[path]).spec)

    indexes = unstated(lambda path: name_of(path) == MDS_INDEX)
    indexed, named = _indexed_mds(found, indexes, files, rebuilt)
    unindexed = Spool(_unindexed_mds(unstated(MDS_NAME.fullmatch), files, named))
    unindexed = unindexed if every_tar else Spool(_recognised(unindexed, files, _is_mds_shard))
    found.gaps = Spool(_gaps(unindexed))

    def place_in_sets(path: str) -> list[list[tuple[int, str]]]:
        """Sets go by their folders, whether or not each still has its index."""
        return natural_order(named.get(path, folder_of(path)))

    def mds_shards() -> Iterator[Shard]:
        listed = sorted(indexed, key=lambda shard: place_in_sets(shard.data.path))
        paths = sorted_spool(unindexed, lambda path: (place_in_sets(path), natural_order(path)))
        others = (Shard(f := files[p], f, mds_entries.spec_without_entry(p)) for p in paths)
        return heapq.merge(listed, others, key=lambda shard: place_in_sets(shard.data.path))

    tars = Spool(file.path for file in unstated(lambda path: path.endswith(TAR_ENDINGS)))
    of_samples = tars if every_tar else _recognised(tars, files, tar_samples.looks_like_shard)
    tars = sorted_spool(of_samples, natural_order)
    # img2dataset's 7.parquet describes the samples of 7.tar, which must not count twice.
    sidecars = Keys(f"{stem_of(path)}.parquet" for path in tars)
    tables = unstated(lambda path: path.endswith(".parquet") and path not in sidecars)
    lengths = unstated(lambda path: path.endswith(LENGTHS_ENDING) and _stream_of(path) in files)
    found.shards = Spool(
        chain(
            mds_shards(),
            (Shard(file, file, file.spec) for file in _stated(files) if file.spec),
            (Shard(file := files[path], file, ShardSpec("webdataset")) for path in tars),
            _datacomp_shards(Spool(file.path for file in tables), files),
            (
                Shard(files[_stream_of(path)], files[path], None)
                for path in sorted_spool((file.path for file in lengths), natural_order)
            ),
        )
    )
    return found


def first_findings(findings: Iterable[str], noun: str) -> list[str]:
    """The first of them and a count of the rest, since a receipt holds every warning."""
    rest = iter(findings)
    named = list(islice(rest, MOST_NAMED))
    more = sum(1 for _ in rest)
    return named + [f"{counted(more, f'more {noun}')} of this kind."] * bool(more)


def _stated(files: Mapping[str, StagedFile]) -> Iterable[StagedFile]:
    return files.stated() if isinstance(files, StagedFiles) else files.values()


def _stream_of(lengths: str) -> str:
    return lengths.removesuffix(LENGTHS_ENDING) + STREAM_ENDING


def _recognised(
    paths: Sequence[str], files: Mapping[str, StagedFile], is_shard: Callable[[Path, str], bool]
) -> Iterator[str]:
    """Those of a numbered series go together, since a damaged one may look like nothing."""
    known: set[str] = set()
    for path in paths:
        if series_of(path) not in known and is_shard(files[path].location, path):
            known.add(series_of(path))
    return (path for path in paths if known and series_of(path) in known)


def _is_mds_shard(file: Path, path: str) -> bool:
    has_usual_name = _NUMBERED_MDS.fullmatch(MDS_NAME.sub(r"\1", path))
    return bool(has_usual_name) or mds.looks_like_shard(file, path)


def _indexed_mds(
    found: Discovery,
    indexes: Iterable[StagedFile],
    files: Mapping[str, StagedFile],
    rebuilt: Container[str],
) -> tuple[list[Shard], dict[str, str]]:
    """Their shards, and the paths that they name, each with the folder of its first index."""
    listed = [
        (index.path, entry["raw_data"]["basename"], entry)
        for index in indexes
        if index.size <= MAX_INDEX_BYTES
        for entry in mds_entries.entries_in(index.path, index.location.read_bytes())
    ]
    # An outer one decides the order.
    listed.sort(key=lambda each: (each[0].count("/"), natural_order(each[0])))
    binding = {raw: (index, entry) for index, raw, entry in listed[::-1] if index not in rebuilt}
    named: dict[str, str] = {}
    shards, dropped = list[Shard](), set[str]()
    for first, raw, written in listed:
        index, entry = binding.get(raw, (first, written))
        shard = mds_entries.shard_of(entry, files)
        if index in rebuilt and not (shard and _has_stated_sizes(entry, files)):
            dropped.update(() if shard else [raw])
            continue
        if raw not in named and shard:
            shards.append(shard)
        elif raw not in named:
            size = f"{counted(entry['samples'], 'sample')} in {entry['raw_data']['bytes']:,} bytes"
            finding = f"{raw} is missing, but {index} lists its {size}."
            found.absent.append(Absence(mds_entries.paths_of(entry), finding))
        for path in (*mds_entries.paths_of(entry), *mds_entries.paths_of(written)):
            named.setdefault(path, folder_of(first))
    if dropped:
        gone = counted(len(dropped), "shard")
        found.dropped.append(f"The last index had {gone} that this lacks, such as {min(dropped)}")
    return shards, named


def _has_stated_sizes(entry: mds_entries.Entry, files: Mapping[str, StagedFile]) -> bool:
    infos = [info for info in mds_entries.infos_of(entry).values() if info["basename"] in files]
    return all(files[info["basename"]].size == info["bytes"] for info in infos)


def _unindexed_mds(
    candidates: Iterable[StagedFile], files: Mapping[str, StagedFile], named: Container[str]
) -> Iterator[str]:
    """One form of each shard that no index names: the raw one, if it is here."""
    for path in (file.path for file in candidates if file.path not in named):
        raw = MDS_NAME.sub(r"\1", path)
        forms = [raw, *(f"{raw}.{codec}" for codec in sorted(MDS_CODECS))]
        better = (form for form in forms[: forms.index(path)] if form not in named)
        if not any(form in files and not files[form].spec for form in better):
            yield path


def _gaps(paths: Iterable[str]) -> Iterator[Absence]:
    matches = filter(None, (_NUMBERED_MDS.fullmatch(MDS_NAME.sub(r"\1", path)) for path in paths))
    numbered = sorted_spool((match[1], int(match[2])) for match in matches)
    for stem, present in groupby(numbered, itemgetter(0)):
        steps = pairwise(number for _, number in present)
        if gap := next((one + 1 for one, following in steps if following > one + 1), None):
            raw = f"{stem}{gap:05}.mds"
            forms = [raw, *(f"{raw}.{codec}" for codec in MDS_CODECS)]
            yield Absence(forms, f"{raw} is not here, though later shards are")


def _datacomp_shards(tables: Sequence[str], files: Mapping[str, StagedFile]) -> Iterator[Shard]:
    """Folders in the order of their numbers, and the files of each in the order of their names."""
    keyed: set[str] = set()
    for path in tables:
        if folder_of(path) not in keyed and datacomp.has_keys(files[path]):
            keyed.add(folder_of(path))
    chosen = sorted_spool((path for path in tables if folder_of(path) in keyed), natural_order)
    ranks = {folder: rank for rank, folder in enumerate(dict.fromkeys(map(folder_of, chosen)))}
    for path in sorted_spool(chosen, lambda path: (ranks[folder_of(path)], path)):
        # One that cannot be read is taken for a damaged shard.
        if datacomp.has_keys(file := files[path]) is not False:
            yield Shard(file, file, ShardSpec("datacomp", group=folder_of(path) or None))
