"""Finding MDS shards by the indexes that name them, or else by their own names."""

import heapq
import posixpath
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from operator import itemgetter

from stagein.formats.mds import entries
from stagein.formats.mds.names import MDS_INDEX, MDS_NAME, forms_of
from stagein.formats.names import folder_of, name_of, natural_order
from stagein.formats.search import Search
from stagein.formats.shard import MAX_INDEX_BYTES, Absence, Shard, StagedFile
from stagein.spool import Spool, sorted_spool
from stagein.units import counted

_NUMBERED_MDS = re.compile(r"(.*\bshard\.)([0-9]{5})\.mds")


def find(search: Search, claims: Callable[[StagedFile, bool], bool]) -> Iterator[Shard]:
    files = search.files
    indexed, named = _indexed(search)
    candidates = Spool(_unindexed(search.named(MDS_NAME.fullmatch), files, named))
    unindexed = Spool(search.claimed(candidates, claims))
    search.gaps.extend(_gaps(unindexed))

    def place_in_sets(path: str) -> list[list[tuple[int, str]]]:
        """Sets go by their folders, whether or not each still has its index."""
        return natural_order(named.get(path, folder_of(path)))

    listed = sorted(indexed, key=lambda shard: place_in_sets(shard.data.path))
    paths = sorted_spool(unindexed, lambda path: (place_in_sets(path), natural_order(path)))
    others = (Shard(f := files[p], f, entries.spec_without_entry(p)) for p in paths)
    return heapq.merge(listed, others, key=lambda shard: place_in_sets(shard.data.path))


def has_usual_name(path: str) -> bool:
    return bool(_NUMBERED_MDS.fullmatch(MDS_NAME.sub(r"\1", path)))


def _indexed(search: Search) -> tuple[list[Shard], dict[str, str]]:
    """Their shards, and the paths that they name, each with the folder of its first index."""
    files, rebuilt = search.files, search.rebuilt
    listed = [
        (index.path, entry["raw_data"]["basename"], entry)
        for index in search.named(lambda path: name_of(path) == MDS_INDEX)
        if index.size <= MAX_INDEX_BYTES
        for entry in entries.entries_in(index.path, index.location.read_bytes())
    ]
    # An outer one decides the order.
    listed.sort(key=lambda each: (each[0].count("/"), natural_order(each[0])))
    binding = {raw: (index, entry) for index, raw, entry in listed[::-1] if index not in rebuilt}
    named: dict[str, str] = {}
    shards, dropped = list[Shard](), set[str]()
    for first, raw, written in listed:
        index, entry = binding.get(raw, (first, written))
        shard = entries.shard_of(entry, files)
        if index in rebuilt and not (shard and _has_stated_sizes(entry, files)):
            dropped.update(() if shard else [raw])
            continue
        if raw not in named and shard:
            shards.append(shard)
        elif raw not in named:
            size = f"{counted(entry['samples'], 'sample')} in {entry['raw_data']['bytes']:,} bytes"
            finding = f"{raw} is missing, but {index} lists its {size}."
            search.absent.append(Absence(entries.paths_of(entry), finding))
        for path in (*entries.paths_of(entry), *entries.paths_of(written)):
            named.setdefault(path, folder_of(first))
    if dropped:
        gone = counted(len(dropped), "shard")
        search.dropped.append(f"The last index had {gone} that this lacks, such as {min(dropped)}")
    return shards, named


def _has_stated_sizes(entry: entries.Entry, files: Mapping[str, StagedFile]) -> bool:
    infos = [info for info in entries.infos_of(entry).values() if info["basename"] in files]
    return all(files[info["basename"]].size == info["bytes"] for info in infos)


def _unindexed(
    candidates: Iterable[StagedFile], files: Mapping[str, StagedFile], named: Container[str]
) -> Iterator[str]:
    """One form of each shard that no index names: the raw one, if it is here."""
    for path in (file.path for file in candidates if file.path not in named):
        forms = forms_of(path)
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
            index = posixpath.join(folder_of(raw), MDS_INDEX)
            yield Absence([*forms_of(raw), index], f"{raw} is not here, though later shards are")
