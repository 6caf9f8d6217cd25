"""The files in which the formats look for their shards, and what they find lacking."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from stagein.formats.names import series_of
from stagein.formats.shard import Absence, StagedFile
from stagein.spool import Spool


@dataclass
class Search:
    """A name alone costs no memory here, since millions of files may have a shard's name."""

    files: Mapping[str, StagedFile]
    shards_only: bool  # the user says that the folder holds shards
    rebuilt: Container[str]  # indexes that count only where they still fit the disk
    taken: list[Container[str]] = field(default_factory=list)  # each earlier format's files
    absent: list[Absence] = field(default_factory=list)  # shards that an index names in vain
    gaps: Spool[Absence] = field(default_factory=Spool)  # in the numbers of shards with no index
    dropped: list[str] = field(default_factory=list)  # findings of an index that is rebuilt

    def named(self, is_wanted: Callable[[str], object]) -> Iterator[StagedFile]:
        """The files with a wanted path that no manifest describes and no format has taken."""
        paths: Iterator[str] = filter(is_wanted, self.files)
        for taken in self.taken:
            paths = filterfalse(taken.__contains__, paths)
        return (file for path in paths if not (file := self.files[path]).spec)

    def claimed(
        self, paths: Sequence[str], claims: Callable[[StagedFile, bool], bool]
    ) -> Iterator[str]:
        """Files of a numbered series go together, since a damaged one may look like nothing."""
        known: set[str] = set()
        for path in paths:
            if series_of(path) not in known and claims(self.files[path], self.shards_only):
                known.add(series_of(path))
        return (path for path in paths if known and series_of(path) in known)
