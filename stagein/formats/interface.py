"""The interface of a shard format.

The simplest format gives `name`, `endings`, `claims` and `scan`. The other methods have defaults
that suit a shard of one file, which has no index and adds no rows to the catalog of samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING

from stagein.formats.names import natural_order
from stagein.formats.search import Search
from stagein.formats.shard import Scan, Scanned, Shard, StagedFile
from stagein.model import ShardSpec
from stagein.runtime.processes import Processes
from stagein.spool import Spool, sorted_spool

if TYPE_CHECKING:
    import pyarrow as pa

Files = Mapping[str, StagedFile]


class Index:
    """A loader's index that a source has. This base class lists no shard."""

    def __init__(self) -> None:
        self.shards: list[list[str]] = []  # the paths of each shard's files, from the top
        self.counts: dict[str, object] = {}  # stated counts of samples that no scan checks
        self.expected: list[str] = []  # shards that must be here, and that `find` does not miss

    def can_list(self, shard: Shard, scan: Scan) -> bool:
        """Whether an index of this kind could hold a shard that lies below its folder."""
        return False

    def fit(self, files: Container[str], is_due: Callable[[list[str]], bool]) -> bytes | None:
        """The index of those of its shards that are among `files`; None if there is none.

        A shard that is not among them stays listed if it `is_due`, so that its absence is noticed.
        """
        return None


class Comparison:
    """Finds what no shard shows alone. This base class finds nothing."""

    def add(self, shard: Shard, scan: Scan) -> None:
        """Sees each sound shard, in the catalog's order."""

    def findings(self) -> list[str]:
        return []


class Format(ABC):
    name: str  # as the catalog of shards and a `ShardSpec` give it
    endings: tuple[str, ...]  # of the files from which `find` starts
    common_endings: tuple[str, ...] = ()  # of files that are its own only by the word of those
    companion_endings: tuple[str, ...] = ()  # to cut from a name, where the extension is too little
    index_names: tuple[str, ...] = ()  # of the indexes that `read_index` reads

    # By names alone, before anything is fetched.

    def may_own(self, path: str) -> bool:
        """Whether a file of this name may be needed to find or to scan a shard."""
        return path.endswith(self.endings + self.common_endings)

    def is_divided(self, path: str, paths: Container[str]) -> bool:
        """Whether --split takes it for a shard, which goes to one share with those of its stem."""
        return self.may_own(path)

    # Finding shards.

    def claims(self, file: StagedFile, shards_only: bool) -> bool:
        """Whether a file with a fitting name starts as a shard does, even if it is damaged."""
        return True

    def find(self, search: Search) -> Iterable[Shard]:
        """Its shards among files that no manifest describes, in the order of their samples."""
        named = Spool(file.path for file in search.named(self.may_own))
        for path in sorted_spool(search.claimed(named, self.claims), natural_order):
            yield Shard(file := search.files[path], file, ShardSpec(self.name))

    def stated_shard(
        self, file: StagedFile, spec: ShardSpec, files: Files, warnings: list[str]
    ) -> Shard | None:
        """The shard of a file that a manifest describes; None if another file stands for it."""
        return Shard(file, file, spec)

    def companions(self, shard: Shard) -> list[str]:
        """Other files that belong to the shard if they are here. No later format takes them."""
        return []

    # Checking and cataloguing them.

    def check_files(self, shard: Shard, files: Files) -> None:  # noqa: B027 (it is optional)
        """Raises DataError if a found shard's files are not as its index says."""

    @abstractmethod
    def scan(self, shard: Shard, processes: Processes | None) -> Scan:
        """Counts the samples. Raises DataError, with the file and the cause, for any damage."""

    def rows(self, shard: Shard, scan: Scan) -> Iterable["pa.Table"]:
        """Some columns of the catalog of samples, with a row for each sample or for none."""
        return [] if scan.rows is None else [scan.rows]

    def first_indexes(self, scanned: Scanned, warnings: list[str]) -> list[int]:
        """Where a manifest numbers the samples, the number of each shard's first one."""
        return []

    def comparison(self) -> Comparison:
        return Comparison()

    # The loaders' indexes.

    def indexes(
        self, scanned: Scanned, files: Files, warnings: list[str], rebuilt: Iterable[str] = ()
    ) -> dict[str, bytes]:
        """What its loader needs to open these shards, by path. Those `rebuilt` are out of date."""
        return {}

    def stated_indexes(self, scanned: Scanned, files: Files) -> dict[str, bytes]:
        """The indexes that are written otherwise when a manifest has stated the shards."""
        return {}

    def read_index(self, path: str, content: bytes) -> Index:
        """Reads a file with one of `index_names`, which may be about something else."""
        return Index()
