"""Finding shards among files that no manifest describes."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from stagein.formats.registry import FORMATS
from stagein.formats.search import Search
from stagein.formats.shard import Absence, Shard, StagedFile
from stagein.shards.files import StagedFiles
from stagein.spool import Keys, Spool
from stagein.units import counted

MOST_NAMED = 1000  # findings of one kind; the rest are counted


class Discovery(NamedTuple):
    shards: Sequence[Shard]
    absent: list[Absence]  # those that an index names in vain
    gaps: Sequence[Absence]  # in the numbers of shards that have no index
    dropped: list[str]  # findings of an index that is rebuilt

    @property
    def missing(self) -> list[str]:
        return [absence.finding for absence in self.absent]

    @property
    def warnings(self) -> list[str]:
        return self.dropped + first_findings((gap.finding for gap in self.gaps), "gap")


def find_shards(
    files: Mapping[str, StagedFile], shards_only: bool, rebuilt: Container[str] = ()
) -> Discovery:
    """Finds shards by names and indexes; unless `shards_only`, also by their content.

    An index that is to be `rebuilt` counts only where it still fits the disk.
    """
    search, shards = Search(files, shards_only, rebuilt), Spool[Shard]()
    stated = [Shard(file, file, file.spec) for file in _stated(files) if file.spec]
    for kind in FORMATS.values():
        shards.extend(shard for shard in stated if shard.format == kind.name)
        taken = Spool[str]()
        for shard in kind.find(search):
            shards.append(shard)
            taken.extend({shard.data.path, shard.table.path, *kind.companions(shard)})
        search.taken += [Keys(taken)] if taken else []
    return Discovery(shards, search.absent, search.gaps, search.dropped)


def first_findings(findings: Iterable[str], noun: str) -> list[str]:
    """The first of them and a count of the rest, since a receipt holds every warning."""
    rest = iter(findings)
    named = list(islice(rest, MOST_NAMED))
    more = sum(1 for _ in rest)
    return named + [f"{counted(more, f'more {noun}')} of this kind."] * bool(more)


def _stated(files: Mapping[str, StagedFile]) -> Iterable[StagedFile]:
    return files.stated() if isinstance(files, StagedFiles) else files.values()
