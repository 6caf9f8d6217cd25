"""What the code of each format is given, and what it gives back."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stagein.errors import DataError
from stagein.model import ShardSpec

if TYPE_CHECKING:
    import pyarrow as pa

MAX_INDEX_BYTES = 256 << 20


class StagedFile(NamedTuple):
    path: str  # relative to the destination
    location: Path  # where it lies now
    size: int
    sha256: str
    spec: ShardSpec | None
    notes: Path | None  # the folder that `check_shard` was given for it


class Shard(NamedTuple):
    data: StagedFile  # holds the samples
    table: StagedFile  # says where they lie: the same file, an MDS .meta or document lengths
    spec: ShardSpec

    @property
    def format(self) -> str:
        return self.spec.format


class Scan(NamedTuple):
    """What one reading of a shard found."""

    samples: int
    facts: dict[str, Any]  # JSON for the format's own index; "findings" are warnings
    rows: "pa.Table | None" = None  # some of the catalog's columns; None if they are streamed


Scanned = list[tuple[Shard, Scan]]


class Absence(NamedTuple):
    """A shard that should be here, and is not."""

    paths: Sequence[str]  # a user who leaves out one of these has chosen to go without it
    finding: str


class Misfit(DataError):
    """A file is whole, but no loader can use it as a shard. It may never have been meant as one."""


def damaged(path: str, cause: str, kind: type[DataError] = DataError) -> DataError:
    return kind(f"{path} {cause}. Replace it with a good copy, or correct what describes it.")
